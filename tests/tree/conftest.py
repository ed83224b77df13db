import pytest


@pytest.fixture(autouse=True)
def full_precision(unrounded_trees):
    """Compare the numbers of every tree in this directory with their oracles before rounding."""
