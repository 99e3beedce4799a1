"""Policies and REINFORCE."""
