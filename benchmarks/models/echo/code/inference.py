import json


def model_fn(model_dir):
    return None


def transform_fn(model, body, content_type, accept):
    return json.dumps(json.loads(body))
