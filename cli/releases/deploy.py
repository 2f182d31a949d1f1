"""`rehost deploy`."""

from collections.abc import Sequence
from typing import Any

from .. import output
from ..check import arguments
from ..ingress import Ingress
from . import changing, entries, waiting


def run(
    target: Sequence[str],
    url: str,
    canary: float | None,
    no_auto_rollback: bool,
    dry_run: bool,
    prune: bool,
    as_json: bool,
    **options: Any,
) -> int:
    # Click's own message would quote the extra words, which may be a misplaced secret.
    if len(target) > 2:
        raise output.Unable("Give a NAME and one SOURCE, or one Serve config.")
    ingress, given, is_file = Ingress(url), arguments.settings(**options), len(target) == 1
    if is_file and canary is not None:
        raise output.Unable("--canary is for one model: `rehost deploy NAME SOURCE --canary 10`.")
    if no_auto_rollback and canary is None:
        raise output.Unable("--no-auto-rollback is for a canary. Give --canary too.")
    if prune and not is_file:
        raise output.Unable("--prune is for a Serve config. To take a name away, use `remove`.")
    if is_file:
        wanted = entries.of_file(target[0], given)
    else:
        wanted = entries.of_source(target[0], target[1], given)
    if prune and not wanted["models"]:
        raise output.Unable(
            f"{target[0]} has no model, so --prune would remove every one. Use `rehost remove`."
        )
    if is_splitter := not (is_file or wanted["models"]):
        _keep_settings(ingress, wanted["endpoints"])
    merge = not (is_file or is_splitter)
    body = {**wanted, "merge": merge, "canary": canary, "prune": prune, "dryRun": dry_run}
    body["autoRollback"] = not no_auto_rollback
    changes = changing.request(ingress, "POST", "/control/deploy", body)
    if dry_run and as_json:
        output.as_json({"dryRun": True, "changes": changes})
    elif dry_run:
        output.say("\n".join(map(_planned, changes)))
        output.note("This was a dry run, so nothing was changed.")
    else:
        if is_file:
            output.note("\n".join(map(_planned, changes)))
        return changing.finish(ingress, changes, as_json)
    return 0


def _keep_settings(ingress: Ingress, splitters: dict[str, Any]) -> None:
    """Copy the existing endpoint's `capture` and `async`, which a TrafficSplitter cannot set."""
    for each in ingress.get("/endpoints", "endpoints")["endpoints"]:
        if each["endpointName"] in splitters:
            kept = {key: each[key] for key in ("capture", "async") if key in each}
            splitters[each["endpointName"]] |= kept


def _planned(change: waiting.Change) -> str:
    keys = f" ({', '.join(change['keys'])})" if change["keys"] else ""
    return f"{change['action']:<9} {change['kind']} {change['name']}{keys}"
