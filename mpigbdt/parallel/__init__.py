"""Ranks and threads. The only package that names mpi4py."""
