"""Memory-mapped chips, and the windows cut from them."""
