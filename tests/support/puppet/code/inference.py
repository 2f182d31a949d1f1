"""A model that does what each request tells it to."""

import json
import os
import signal
import time


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def model_fn(model_dir):
    if gate := os.environ.get("LOAD_GATE"):
        wait_for(gate)
    if reason := os.environ.get("FAIL_LOAD"):
        raise RuntimeError(reason.replace("_", " "))  # The value itself is kept from replies.
    return []


def chunks(order):
    yield "first"
    while order["stream"] == "long" and not os.path.exists(order["gate"]):
        time.sleep(0.5)
        yield "."
    if "gate" in order:
        wait_for(order["gate"])
    if order["stream"] == "broken":
        raise RuntimeError("no more")
    yield "second"


def transform_fn(seen, body, content_type, accept, context):
    if content_type != "application/json":
        return body
    order = json.loads(body)
    if "stream" in order:
        return chunks(order)
    if "note" in order:
        seen.append(order["note"])
    if "touch" in order:
        open(order["touch"], "w").close()
    if "gate" in order:
        wait_for(order["gate"])
    time.sleep(order.get("sleep", 0))
    if "raise" in order:
        print("about to fail with", os.environ.get("TOKEN"))
        raise RuntimeError(order["raise"].replace("TOKEN", os.environ.get("TOKEN", "")))
    if "crash" in order:
        os.kill(os.getpid(), signal.SIGKILL)
    if attributes := context.get_request_header(0, "X-Amzn-SageMaker-Custom-Attributes"):
        context.set_response_header(0, "X-Amzn-SageMaker-Custom-Attributes", attributes[::-1])
    facts = {
        "pid": os.getpid,
        "seen": lambda: seen,
        "accept": lambda: accept,
        "gpu": lambda: [context.system_properties["gpu_id"], os.environ["CUDA_VISIBLE_DEVICES"]],
        "headers": lambda: context.get_all_request_header(0),
    }
    if ask := order.get("ask"):
        return json.dumps(facts[ask]() if ask in facts else os.environ.get(ask))
    return json.dumps(order)
