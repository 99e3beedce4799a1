"""The builtin scenes, simulated with pymunk."""
