"""Whole jobs, from a config and files to a result."""
