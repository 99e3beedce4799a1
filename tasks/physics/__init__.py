"""Stages of the physics branch."""
