"""Held-out scores beside the baselines."""
