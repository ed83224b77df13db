"""The ensemble: its file, predictions, explanations and exports."""
