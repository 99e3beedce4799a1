"""Errors, typed settings, atomic outputs and format versions."""
