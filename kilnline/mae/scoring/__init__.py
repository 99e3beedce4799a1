"""Reconstruction scores, baselines and pictures."""
