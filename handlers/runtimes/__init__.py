"""Model runtimes that several contracts share."""

# TensorFlow up to 2.22 admits numpy 2.6, and then fails to import.
TENSORFLOW_PACKAGES = ["tensorflow", "numpy<2.6"]
