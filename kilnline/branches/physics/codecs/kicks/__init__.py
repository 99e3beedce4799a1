"""The default codec: what one body touches, and how its motion changes in one frame."""
