"""Import the models of LightGBM and XGBoost, as docs/importing.md describes."""
