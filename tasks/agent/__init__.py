"""Stages of the agent branch."""
