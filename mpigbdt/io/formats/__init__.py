"""Readers that convert files to chunks of cells, with one module for each format."""
