"""Rollouts beside the true frames and the baselines, for the evaluate stage and for `score`."""
