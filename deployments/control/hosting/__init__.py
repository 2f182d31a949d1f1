"""SageMaker's hosting API, as changes of the records that the reconciler carries out."""
