"""A table in memory, and the binned dataset that trees are grown on."""
