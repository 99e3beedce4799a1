"""Both ends of the OpenEnv protocol."""
