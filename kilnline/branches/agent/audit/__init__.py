"""The audit task: its cases, rules and prompts."""
