"""Fast paths for scikit-learn's estimators and other tabular models."""
