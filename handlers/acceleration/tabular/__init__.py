"""Fast paths for scikit-learn's estimators and other models of rows."""
