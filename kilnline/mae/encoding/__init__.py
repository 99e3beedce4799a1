"""Band statistics, which stand in for a tokenizer."""
