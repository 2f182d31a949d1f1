"""Where each server takes a workload's request, and in what shape it answers."""

import base64
import json
from typing import Any

from .load import Call
from .workloads import Workload

_PATHS = {"LitServe": "/predict", "Ray Serve": "/", "gunicorn": "/invocations"}


def call(server: str, variant: str, workload: Workload, body: bytes) -> Call:
    if server == "MLServer":
        row = list(map(float, body.split(b",")))
        tensor = {"name": "rows", "shape": [1, len(row)], "datatype": "FP32", "data": row}
        return Call("/v2/models/model/infer", json.dumps({"inputs": [tensor]}).encode())
    if server == "Infinity":
        path = "/classify" if workload.task == "text-classification" else "/embeddings"
        return Call(path, json.dumps({"input": [json.loads(body)["inputs"]]}).encode())
    if server == "LitServe" and workload.content_type == "image/jpeg":
        return Call("/predict", json.dumps({"image": base64.b64encode(body).decode()}).encode())
    paths = _PATHS | {"rehost": f"/models/{variant}/invoke"}
    return Call(paths.get(server, "/predictions/model"), body, workload.content_type)


def answer(server: str, variant: str, workload: Workload, body: bytes) -> Any:
    found = json.loads(body)
    if server == "MLServer":
        values = found["outputs"][0]["data"]
        return values[0] if workload.name == "xgboost" else values
    if server == "Infinity" and workload.task == "text-classification":
        return found["data"][0][:1]
    if server == "Infinity":
        return {"vectors": [found["data"][0]["embedding"]]}
    return {"vectors": found} if (server, variant) == ("rehost", "tei") else found
