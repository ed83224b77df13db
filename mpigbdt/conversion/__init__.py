"""Converts the parameters of LightGBM and XGBoost to a config."""
