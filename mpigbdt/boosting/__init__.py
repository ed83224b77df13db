"""One fit: the boosting loop and its callbacks."""
