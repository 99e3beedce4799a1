"""Byte-level BPE and packed token files."""
