"""TorchServe's inference and management APIs. Their errors have rehost's usual format."""
