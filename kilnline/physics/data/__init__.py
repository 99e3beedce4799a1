"""Scenes as arrays, and their store."""
