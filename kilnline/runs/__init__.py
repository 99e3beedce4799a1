"""Runs of the pipeline: in the workspace or a snapshot of it, kept by name, alone or as sweeps."""
