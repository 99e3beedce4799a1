"""Rows of prompts, and a function of the user's that rewards a reply to one."""
