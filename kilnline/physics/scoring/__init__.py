"""Rollouts, baselines and their errors."""
