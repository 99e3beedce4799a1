"""A project's own codec, written as two functions or as a class."""
