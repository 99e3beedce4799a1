"""Scenes as text: what a body touches, and how its motion then changes."""
