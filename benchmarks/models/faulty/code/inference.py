"""Echoes a JSON object, after doing what it says. Each process notes the requests that it began."""

import json
import os
import time
from pathlib import Path


def model_fn(model_dir):
    global journal
    if os.environ.get("FAIL_LOAD"):
        raise RuntimeError("asked not to load")
    folder = os.environ.get("JOURNALS")
    journal = folder and open(f"{folder}/{os.getpid()}", "ab", buffering=0)  # noqa: SIM115


def input_fn(body, content_type):
    if content_type != "application/json":
        return body
    order = json.loads(body)
    if journal:
        journal.write(b"%d\n" % order.get("n", -1))
    return order


def predict_fn(order, model):
    if not isinstance(order, dict):
        return order
    if "report_to" in order:
        Path(order["report_to"]).write_text(str(os.getpid()))
    time.sleep(order.get("sleep", 0))
    if "raise" in order:
        raise RuntimeError(f"asked to fail by {order['n']};")
    return order


def output_fn(result, accept):
    return json.dumps(result) if isinstance(result, dict) else result
