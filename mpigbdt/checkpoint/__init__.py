"""Saving the state of a job, and resuming from it."""
