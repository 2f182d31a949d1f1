"""A folder with an MLmodel file, answered by its own MLflow's scoring code."""
