"""The settings of the stages before training, and what they store."""
