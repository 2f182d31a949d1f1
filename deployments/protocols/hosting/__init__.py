"""The HTTP side of SageMaker's hosting API, and of the AWS services that its clients call."""
