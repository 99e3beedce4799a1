"""The kicks codec: what one body touches, and how its motion changes in one frame."""
