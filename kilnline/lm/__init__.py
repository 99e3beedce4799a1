"""Causal language models and their training objective."""
