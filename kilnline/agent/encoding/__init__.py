"""Cases as prompts, and prompts and actions as tokens."""
