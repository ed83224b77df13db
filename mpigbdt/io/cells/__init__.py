"""Parsing of cell values into numbers, dates and category codes."""
