"""Models for DJL Serving's LMI images."""

import json

from . import tgi, write

TAGS = {
    21: "0.21.0-deepspeed0.8.3-cu117",
    23: "0.23.0-deepspeed0.9.5-cu118",
    26: "0.26.0-deepspeed0.12.6-cu121",
    27: "0.27.0-deepspeed0.12.6-cu121",
    28: "0.28.0-lmi10.0.0-cu124",
    29: "0.29.0-lmi11.0.0-cu124",
    31: "0.31.0-lmi13.0.0-cu124",
    33: "0.33.0-lmi15.0.0-cu128",
    34: "0.34.0-lmi16.0.0-cu128",
    36: "0.36.0-lmi22.0.0-cu129",
}
SCRIPT = """
from djl_python import Input, Output

factor = None

def handle(inputs: Input):
    global factor
    if inputs.is_empty():
        factor = float(inputs.get_property("factor"))
        return None
    output = Output().add_property("content-type", "application/json")
    for index, each in enumerate(inputs.get_batches()):
        output.add([factor * value for value in each.get_as_json()["inputs"]], batch_index=index)
    return output
"""


def image(release):
    return release and f"763104351884.dkr.ecr.us-east-1.amazonaws.com/djl-inference:{TAGS[release]}"


def model(folder):
    """A tiny Llama under rolling batch."""
    return write(tgi.model(folder), {"serving.properties": "option.rolling_batch=vllm\n"})


def script_model(folder):
    """Doubles each number of `inputs`, in batches."""
    properties = "engine=Python\nbatch_size=8\noption.factor=2\n"
    return write(folder, {"model.py": SCRIPT, "serving.properties": properties})


def lines(answer):
    assert (answer.status, answer.content_type) == (200, "application/jsonlines"), answer.text
    return [json.loads(line) for line in answer.text.splitlines()]
