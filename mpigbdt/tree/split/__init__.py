"""Find the best split of each node among the numeric, categorical and sparse columns."""
