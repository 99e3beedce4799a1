"""A physics model from its initial weights to its export, and what is known of its training."""
