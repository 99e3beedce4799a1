"""Stages of the text branch."""
