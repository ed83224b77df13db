"""Model selection: defaults, trials, derived features, the round search, tuning and their scheduler."""
