"""Data stages in shards, each of which is made once, here or on a cluster."""
