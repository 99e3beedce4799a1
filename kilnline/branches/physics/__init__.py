"""The physics branch: a language model that predicts how bodies move."""
