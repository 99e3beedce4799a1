"""Where scenes come from: the simulator, files or the Hub."""
