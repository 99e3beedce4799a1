"""Using an exported model on new images."""
