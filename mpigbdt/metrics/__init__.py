"""The metrics, which are weighted and computed exactly over the rows of all ranks."""
