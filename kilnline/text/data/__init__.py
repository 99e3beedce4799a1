"""The stored corpus."""
