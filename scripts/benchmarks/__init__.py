"""The benchmark that scripts/benchmark runs."""
