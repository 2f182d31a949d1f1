"""Reads the models to import, checks them, reports on them and writes their config."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...configs import IngressArgs, LoadError, ModelArgs
from ...configs.imported import Imported, Inventory
from ...handlers.planning import variables
from .. import output
from ..check import findings, serve_config, trial
from ..check.finding import Finding
from . import sagemaker, torchserve


def run(
    names: Sequence[str],
    region: str | None,
    profile: str | None,
    libraries: str | None,
    load: bool,
    write: Path | None,
    force: bool,
    as_json: bool,
) -> int:
    serve_config.require_writable(write, force)
    is_store = torchserve.is_meant(names)
    inventory = torchserve.read(names) if is_store else sagemaker.read(names, region, profile)
    if profile:  # Read the archives with the same profile as the account.
        os.environ["AWS_PROFILE"] = profile
    for args in (args for entry in inventory.entries for args in entry.models.values()):
        if libraries:
            args["libraries"] = libraries
        if "env" in args:
            args["env"] = variables.hidden(args["env"])
    checked = _check(inventory.entries, load)
    for entry in inventory.entries:
        _judge(entry, checked)
    served = [entry for entry in inventory.entries if entry.models and not entry.unsupported]
    if as_json:
        output.as_json(
            {"endpoints": list(map(_as_data, inventory.entries)), "notes": inventory.notes}
        )
    else:
        _print(inventory)
    if write and served:
        serve_config.write(write, _config(inventory, served, checked), force)
    elif write:
        output.note(f"{write} was not written, since nothing can be served.")
    return int(any(entry.result != "ready" for entry in inventory.entries))


def _check(entries: Sequence[Imported], load: bool) -> dict[str, Finding]:
    for entry in entries:
        try:
            IngressArgs.parse({"endpoints": entry.endpoints})
            for args in entry.models.values():
                ModelArgs.parse(args)
        except LoadError as error:  # An invalid entry in the config could stop the others too.
            entry.unsupported.append(str(error))
    named = [pair for entry in entries if not entry.unsupported for pair in entry.models.items()]
    found = findings.examine_named(named)
    if load:
        trial.load_each(found)
    return {finding.name: finding for finding in found}


def _judge(entry: Imported, checked: dict[str, Finding]) -> None:
    for name in entry.models:
        if not (finding := checked.get(name)):
            continue
        label = f"{name}: " if name != entry.name else ""
        faults = entry.unsupported if finding.is_unsupported else entry.needs
        faults += [label + problem for problem in finding.problems]
        entry.notes += [label + warning for warning in finding.warnings]


def _config(inventory: Inventory, served: Sequence[Imported], checked: dict[str, Finding]) -> Any:
    endpoints = {name: each for entry in served for name, each in entry.endpoints.items()}
    ingress = inventory.ingress | ({"endpoints": endpoints} if endpoints else {})
    models = [
        replace(checked[name], args=ModelArgs.parse(args))
        for entry in served
        for name, args in entry.models.items()
    ]
    config = serve_config.build(models, ingress)
    if inventory.port:
        config["http_options"]["port"] = inventory.port
    return config


def _as_data(entry: Imported) -> dict[str, Any]:
    return {
        "name": entry.name,
        "result": entry.result,
        "models": list(entry.models),
        "reasons": entry.unsupported or entry.needs,
        "notes": entry.notes,
    }


def _print(inventory: Inventory) -> None:
    for entry in inventory.entries:
        if entry.notes and not entry.unsupported:
            output.say("\n  ".join([entry.name, *entry.notes]) + "\n")
    for note in inventory.notes:
        output.say(f"{note}\n")
    output.table(
        ["Endpoint", "Models", "Result", "What or why"],
        [
            [e.name, len(e.models), e.result, " ".join(e.unsupported or e.needs)]
            for e in inventory.entries
        ],
    )
    ready = sum(entry.result == "ready" for entry in inventory.entries)
    output.say(f"\n{ready} of {output.count(len(inventory.entries), 'endpoint')} ready.")
