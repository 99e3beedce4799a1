"""What the codecs that write plain text share: windows, the BPE and constrained decoding."""
