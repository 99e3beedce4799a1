"""The network, its files and its training objective."""
