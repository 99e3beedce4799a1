"""A project folder: its params, its linked inputs and its running stage."""
