"""Folders and files that run without this project."""
