"""The server's own plan for each model, and what would go wrong with it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...configs import IngressArgs, LoadError, ModelArgs
from ...configs.endpoint import Endpoint
from ...configs.errors import IsEndpoint, Unsupported, suggest
from ...handlers.errors import reason
from ...handlers.planning import collection, discovery, planner
from ...handlers.planning.planner import Fetched
from ...sources.workspace import mounts
from ...sources.workspace.fixed_paths import REPLACE_TMP_VARIABLE, TMP
from .. import output
from . import naming, needs, scanning
from .finding import Finding

_AT_ONCE = 4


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
        if finding.model and finding.model.plan.recipe.report.is_asynchronous:
            finding.endpoint = asynchronous_endpoint(name)
            output_path = finding.endpoint["async"]["output"]
            finding.warnings.append(
                f"Its requests and results are kept in {output_path}. On a cluster, set the "
                "endpoint's `async.output` to an S3 prefix."
            )
    judge_endpoints(findings)
    return findings


def asynchronous_endpoint(name: str) -> dict[str, Any]:
    return {"model": name, "async": {"output": str(Path("async-results", name).absolute())}}


def judge_endpoints(findings: Sequence[Finding]) -> None:
    names = {finding.name for finding in findings}
    for finding in findings:
        references = Endpoint.parse(finding.endpoint).references if finding.endpoint else []
        for name in references:
            if name not in names or (name == finding.name and not finding.is_model):
                others = suggest(name, names - {finding.name})
                finding.problems.append(f"It names the model {name!r}, which is not here. {others}")


def of_endpoints(args: Any, models: Sequence[Finding]) -> list[Finding]:
    """Check the endpoints in an ingress's `args`, and return their findings.

    An endpoint that shares a model's name is added to that model's finding instead.
    """
    try:
        endpoints = IngressArgs.parse(args).endpoints
    except LoadError as error:
        return [Finding(ModelArgs(source="?"), "ingress", is_model=False, problems=[str(error)])]
    by_name = {finding.name: finding for finding in models}
    for name, endpoint in endpoints.items():
        bare = Finding(ModelArgs(source="an endpoint"), name, is_model=False)
        by_name.setdefault(name, bare).endpoint = endpoint.model_dump(by_alias=True)
    judge_endpoints(list(by_name.values()))
    return [finding for finding in by_name.values() if not finding.is_model]


def examine_named(models: Sequence[tuple[str, Any]]) -> list[Finding]:
    """Check a Serve config's models, keeping their names and settings."""
    scanning.register_stand_ins()
    return output.with_progress("Reading", _examine_named, models, _AT_ONCE)


def _examine_parts(args: ModelArgs) -> list[Finding]:
    if args.multi_model:
        return [_examined(Finding(args))]
    warnings = []
    try:
        if script := discovery.code_beside(args):
            args = args.with_defaults({"script": script})
            warnings.append(
                f"The archive has no script, so that of its training job is used: {script}."
            )
        parts = planner.parts(args)
    except Exception as error:
        return [Finding(args, problems=[reason(error)])]
    return [_examined(Finding(part, warnings=list(warnings))) for part in parts]


def _examine_named(entry: tuple[str, Any]) -> Finding:
    name, given = entry
    try:
        args = ModelArgs.parse(given).anchored(Path.cwd())
    except LoadError as error:
        return Finding(ModelArgs(source="?"), name, problems=[str(error)])
    planner.hide_secrets(args)
    finding = replace(_examined(Finding(args, name)), name=name, route_prefix=None)
    if not args.multi_model and (script := discovery.code_beside(args)):
        finding.warnings.append(
            f"The archive has no script. For its training job's, set `script: {script}`."
        )
    return finding


def _examined(finding: Finding) -> Finding:
    try:
        _examine(finding)
    except IsEndpoint as found:
        if finding.name:  # A Serve config lists this endpoint as a model.
            finding.problems.append(str(found))
        else:
            finding.name, finding.endpoint, finding.is_model = (
                found.name,
                dict(found.settings),
                False,
            )
            finding.route_prefix = finding.endpoint.pop("route_prefix")
            finding.facts = {"reason": "it only routes to other models"}
    except Exception as error:  # One unreadable archive must not end the check of the others.
        finding.is_unsupported = isinstance(error, Unsupported)
        finding.problems.append(reason(error))
    return finding


def _examine(finding: Finding) -> None:
    args = finding.args
    if args.multi_model:
        if not (sample := collection.first(args)):
            finding.warnings.append("It holds no archive yet.")
            return
        finding.warnings.append(f"Of its archives, only {sample} was checked.")
        args = collection.member(args, sample)
    model = finding.model = planner.plan(args)
    plan, recipe = model.plan, model.plan.recipe
    if not finding.args.multi_model:
        finding.name, finding.route_prefix = recipe.report.name or "", recipe.report.route_prefix
    finding.warnings += plan.warnings
    finding.problems += recipe.report.problems
    finding.facts = {
        "contract": plan.contract,
        "reason": plan.reason,
        "script": _shown_script(model),
        "hooks": list(recipe.report.hooks),
        "task": recipe.report.task,
        "missing_packages": [],
        "fixed_paths": [],
        "gpus": model.args.gpus_per_replica,
    }
    forecast = needs.judge_packages(finding, model)
    if scripts := [each for each in model.scripts if each.suffix == ".py"]:
        scanned = scanning.scan(model.archive, scripts, forecast.python)
        needs.judge_imports(finding, model, scanned, forecast)
        _judge_paths(finding, model, sorted(scanned.paths))
        if scanned.gpu and not model.args.gpus_per_replica:
            finding.facts["gpus"] = 1
            finding.warnings.append(
                f"It needs `gpus: 1`: {scanned.gpu} calls CUDA without checking that it is "
                "available."
            )
    finding.facts["workers"] = _workers(model, finding.facts["gpus"])


def _shown_script(model: Fetched) -> str | None:
    script, root = model.script, model.archive.root
    return script and str(
        script.relative_to(root if script.is_relative_to(root) else script.parent)
    )


def _workers(model: Fetched, gpus: float) -> int | str:
    recipe = model.plan.recipe
    is_chosen = "workers" in model.plan.given or "workers" in recipe.settings
    if gpus and not is_chosen:
        return 1
    return "auto" if recipe.report.worker_per_core and not is_chosen else model.args.workers


def _judge_paths(finding: Finding, model: Fetched, paths: list[str]) -> None:
    finding.facts["fixed_paths"] = paths
    for path in map(Path, paths):
        if (
            not any(map(path.is_relative_to, [TMP, *model.plan.recipe.fixed_paths]))
            and not path.exists()
        ):
            finding.warnings.append(
                f"The code names {path}, which is not on this machine. If serving uses it, create "
                "or mount it on every node."
            )
    in_tmp = [path for path in paths if Path(path).is_relative_to(TMP)]
    is_replaced = {**os.environ, **model.archive.env}.get(REPLACE_TMP_VARIABLE) == "1"
    if in_tmp and not is_replaced and (blocker := mounts.why_unavailable()):
        finding.problems.append(
            f"The code names {in_tmp[0]}, and this node cannot give a model its own /tmp: "
            f"{blocker}. If each such text is a path, set {REPLACE_TMP_VARIABLE}=1 in `env`."
        )
