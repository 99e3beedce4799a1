"""Bits per byte, baselines and samples."""
