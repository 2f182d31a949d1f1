"""`rehost status`."""

import json
from typing import Any

from . import output
from .client import Client, require_reached

_COLUMNS = {
    "Model": "modelName",
    "State": "status",
    "Replicas": "replicas",
    "Device": "device",
    "Batching": "batching",
}


def run(url: str, as_json: bool) -> int:
    models = _models(url.rstrip("/"))
    if as_json:
        output.as_json({"models": models})
    elif models:
        output.table([*_COLUMNS, "Last error"], map(_row, models))
    else:
        output.say("No model is loaded.")
    return int(any(model["status"] == "failed" for model in models))


def _models(url: str) -> list[dict[str, Any]]:
    client, models, token = Client(30), [], "0"
    while token:
        reply = client.send(f"{url}/models?live=true&next_page_token={token}")
        require_reached(reply, url)
        try:
            page = json.loads(reply.body)
            models += page["models"]
        except (ValueError, KeyError, TypeError):
            raise output.Unable(
                f"{url}/models answered {reply.status}, and not with a list of models. Give the "
                "address of rehost's ingress as --url."
            ) from None
        token = page.get("nextPageToken")
    return models


def _row(model: dict[str, Any]) -> list[object]:
    waiting = model.get("waitingFor") and f"waiting for {model['waitingFor']}"
    return [*map(model.get, _COLUMNS.values()), model.get("lastError") or waiting]
