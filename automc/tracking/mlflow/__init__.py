"""A search's record in MLflow, and the UI that shows it."""
