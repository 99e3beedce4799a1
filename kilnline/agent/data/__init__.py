"""The audit environment, its OpenEnv client and the stored cases."""
