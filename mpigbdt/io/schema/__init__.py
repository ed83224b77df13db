"""Inference of the columns' kinds and roles, and of the targets."""
