"""From an environment and a source of questions to the stored cases."""
