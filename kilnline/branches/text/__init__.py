"""The text branch: a language model on plain text."""
