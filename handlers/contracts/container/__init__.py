"""Code shared by the contracts for SageMaker's containers, such as script hooks and the context."""
