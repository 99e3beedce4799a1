"""Any environment whose observations and actions are text."""
