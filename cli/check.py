"""`rehost check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ..configs import LoadError
from . import discovery, findings, output, serve_config, trial
from .findings import Finding


def run(
    sources: Sequence[str],
    env: Sequence[str],
    script: str | None,
    load: bool,
    write: Path | None,
    force: bool,
    as_json: bool,
) -> int:
    if write and write.exists() and not force:
        raise output.Unable(f"{write} exists. Choose another name, or add --force to replace it.")
    found = findings.examine(discovery.models(sources, env, script))
    if load:
        # One at a time: models that each fit in memory may not fit together.
        output.with_progress("Loading", _try_loading, [f for f in found if not f.problems], 1)
    passed = [finding for finding in found if not finding.problems]
    if as_json:
        output.as_json({"models": list(map(_as_data, found))})
    else:
        _print(found)
        output.say(f"\n{len(passed)} of {output.count(len(found), 'model')} passed.")
    if write and passed:
        _write(write, passed, force)
    elif write:
        output.note(f"{write} was not written, since no model passed.")
    return int(len(passed) < len(found))


def _try_loading(finding: Finding) -> None:
    assert finding.plan
    try:
        finding.facts["loaded"] = trial.load(finding.args, finding.plan)
    except LoadError as error:
        finding.problems.append(str(error))


def _write(path: Path, passed: list[Finding], force: bool) -> None:
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            yaml.safe_dump(serve_config.build(passed), file, sort_keys=False, width=1000)
    except OSError as error:
        raise output.Unable(f"{path} cannot be written: {error.strerror}.") from None
    output.note(f"Wrote {path}. Start it with: rehost serve {path}")


def _as_data(finding: Finding) -> dict[str, Any]:
    return {
        "name": finding.name,
        "source": finding.args.source,
        "ok": not finding.problems,
        "route_prefix": finding.route_prefix,
        **finding.facts,
        "problems": finding.problems,
        "warnings": finding.warnings,
    }


def _print(found: list[Finding]) -> None:
    output.table(["Model", "Result", "Contract", "Because", "Script", "Hooks"], map(_row, found))
    for finding in found:
        lines = [f"problem: {text}" for text in finding.problems]
        lines += [f"warning: {text}" for text in finding.warnings]
        if paths := finding.facts.get("fixed_paths"):
            lines.append(f"fixed paths: {', '.join(paths)}")
        if gpus := finding.facts.get("gpus"):
            lines.append(f"GPUs a replica: {gpus:g}")
        if loaded := finding.facts.get("loaded"):
            lines.append(f"loaded in {loaded['loadSeconds']} s; {loaded['batching']}")
        if lines:
            output.say("\n  ".join([f"\n{finding.name} ({finding.args.source})", *lines]))


def _row(finding: Finding) -> list[object]:
    facts = finding.facts
    hooks = ", ".join(facts.get("hooks", [])) or (facts.get("task") and f"({facts['task']})")
    result = "failed" if finding.problems else "ok"
    return [finding.name, result, *map(facts.get, ("contract", "reason", "script")), hooks]
