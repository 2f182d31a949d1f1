"""The server's own plan for each model, and what would go wrong with it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..configs import ModelArgs
from ..handlers import planning, usercode
from ..handlers.errors import reason
from ..handlers.planning import Plan
from ..sources.requirements import without_credentials
from . import naming, output, scanning

_AT_ONCE = 4


@dataclass
class Finding:
    args: ModelArgs
    name: str = ""
    route_prefix: str | None = None
    plan: Plan | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # each stops the model from serving
    warnings: list[str] = field(default_factory=list)


def examine(models: Sequence[ModelArgs]) -> list[Finding]:
    scanning.register_stand_ins()
    groups = output.with_progress("Reading", _examine_parts, models, _AT_ONCE)
    findings = [finding for group in groups for finding in group]
    usual = naming.from_addresses([finding.args.source for finding in findings])
    wanted = [f.name or f.args.api or name for f, name in zip(findings, usual, strict=True)]
    routes = {"/": "the ingress"}
    for finding, name in zip(findings, naming.distinct(wanted), strict=True):
        finding.name = name
        if (route := finding.route_prefix) and routes.setdefault(route, name) != name:
            finding.route_prefix = None
            finding.warnings.append(
                f"{routes[route]} has {route}, so this has no route of its own."
            )
    return findings


def _examine_parts(args: ModelArgs) -> list[Finding]:
    try:
        parts = planning.parts(args)
    except Exception as error:
        return [Finding(args, problems=[reason(error)])]
    findings = [Finding(part) for part in parts]
    for finding in findings:
        try:
            _examine(finding)
        except Exception as error:  # One unreadable archive must not end the check of the others.
            finding.problems.append(reason(error))
    return findings


def _examine(finding: Finding) -> None:
    plan = finding.plan = planning.plan(finding.args)
    archive, pins = plan.archive, plan.pins
    script = plan.contract.script(archive)
    inside = script and script.is_relative_to(archive.root)
    finding.name, finding.route_prefix = plan.facts.get("name", ""), plan.facts.get("route_prefix")
    finding.warnings += plan.facts.get("warnings", [])
    finding.facts = {
        "contract": plan.contract.name,
        "reason": plan.reason,
        "script": script and str(script.relative_to(archive.root if inside else script.parent)),
        "hooks": plan.facts.get("hooks", []),
        "task": plan.facts.get("task"),
        "unmet_pins": list(map(without_credentials, pins.unmet)),
        "ignored_pins": list(map(without_credentials, pins.overruled)),
        "missing_packages": [],
        "fixed_paths": [],
        "gpus": plan.args.gpus_per_replica,
    }
    if unmet := ", ".join(finding.facts["unmet_pins"]):
        finding.warnings.append(
            f"Loading will install {unmet} for this model. To use what is installed instead, set "
            "`requirements: skip`."
        )
    if ignored := ", ".join(finding.facts["ignored_pins"]):
        finding.warnings.append(
            f"Ray or rehost needs the installed version, so {ignored} is ignored."
        )
    if script and script.suffix == ".py":
        needs = scanning.scan(archive, script)
        _judge_imports(finding, plan, needs.missing)
        _judge_paths(finding, plan, sorted(needs.paths))
        if needs.gpu and not plan.args.gpus_per_replica:
            finding.facts["gpus"] = 1
            finding.warnings.append(f"It needs `gpus: 1`, since {needs.gpu} uses a GPU unasked.")
    if not pins.unmet:  # They may bring it.
        plan.require_runtime()


def _judge_imports(finding: Finding, plan: Plan, missing: dict[str, bool]) -> None:
    pinned = " ".join(plan.pins.unmet).lower().replace("_", "-")
    runtime, _ = plan.contract.runtime(plan.archive) or ("", "")
    for module, certain in sorted(missing.items()):
        package = usercode.package_for(module)
        if package.lower() in pinned or module == runtime:
            continue
        finding.facts["missing_packages"].append(package)
        fix = f"Add {package} to the model's `requirements`, or install it beside rehost."
        # A pin may bring the module under another name.
        if certain and not pinned:
            finding.problems.append(f"The code imports {module}, which is not installed. {fix}")
        else:
            finding.warnings.append(f"The code may import {module}, which is not installed. {fix}")


def _judge_paths(finding: Finding, plan: Plan, paths: list[str]) -> None:
    rewritten = [plan.contract.fixed_path, *["/tmp"] * plan.contract.private_tmp]
    finding.facts["fixed_paths"] = paths
    for path in paths:
        if any(Path(path).is_relative_to(each) for each in rewritten):
            continue
        if Path(path).is_relative_to("/tmp"):
            finding.warnings.append(f"The code names {path}, which all models on a node share.")
        elif not os.path.exists(path):
            finding.warnings.append(
                f"The code names {path}, which is not on this machine. If serving uses it, create "
                "or mount it on every node."
            )
