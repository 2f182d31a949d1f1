"""Echoes a JSON object, after doing what it says."""

import json
import os
import time


def model_fn(model_dir):
    return None


def transform_fn(model, body, content_type, accept):
    if content_type != "application/json":
        return body
    order = json.loads(body)
    time.sleep(order.get("sleep", 0))
    if "crash" in order:
        os._exit(1)
    if "raise" in order:
        raise RuntimeError(f"asked to fail by {order['n']};")
    return json.dumps(order), "application/json"
