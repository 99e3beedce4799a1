"""Compares two versions of the pipeline: what went in, and what is inside what came out."""
