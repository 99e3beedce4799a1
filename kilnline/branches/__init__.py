"""The kinds of branch. Each owns its settings, stages, checks, costs and report terms."""
