"""Settings: their schema, and the one rule by which their values are merged."""
