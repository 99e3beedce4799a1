"""Benchmarks: ours and a peer, measured side by side in one run."""
