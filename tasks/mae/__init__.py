"""Stages of the mae branch."""
