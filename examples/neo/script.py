"""A Neo script, which gives the model beside it a JSON interface."""

import json

import numpy as np


def neo_preprocess(payload, content_type):
    if content_type != "application/json":
        raise RuntimeError("ClientError: send application/json")
    return np.array([[payload["years"], payload["claims"]]], np.float32)


def neo_postprocess(result):
    return json.dumps({"risk": result.item()}), "application/json"
