"""`rehost transform`."""

import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..configs import IngressArgs, LoadError, transform
from ..configs.endpoint import Endpoint, is_model
from ..configs.errors import suggest
from ..configs.transform import Transform
from ..deployments.jobs.transform import files, running, stages
from ..deployments.jobs.transform.job import Summary, complete
from ..deployments.jobs.transform.outputs import Outputs
from ..deployments.jobs.transform.processing import Processing
from ..deployments.jobs.transform.writing import ScoringResult
from ..handlers import RequestError
from ..handlers.codecs import text
from ..handlers.planning.plan import Plan
from ..sources import places
from . import output
from .check import arguments, findings, given_config
from .check.finding import Finding

_SHOWN_FAILURES = 50


def run(
    sources: Sequence[str],
    job: Path | None,
    model: str | None,
    address: str | None,
    workers: int | None,
    force: bool,
    verbose: bool,
    **options: Any,
) -> int:
    given = _read_job(job) if job else {}
    job_env, job_model = given.pop("env", {}), given.pop("model", None)
    typed = {key: options.pop(key) for key in Transform.model_fields}
    settings = _settings(given | {key: value for key, value in typed.items() if value is not None})
    inputs, place = files.listed(settings), places.at(settings.output)
    plans = _plans(sources, model, job_model, arguments.settings(**options), job_env)
    logging.getLogger("rehost").addHandler(output.Warnings())

    def score(todo: Sequence[files.InputFile], outputs: Outputs) -> ScoringResult:
        with (
            running.connected(address, verbose),
            output.progress_in_bytes("Transforming", sum(f.size for f in todo)) as advance,
        ):
            return running.run(plans, settings, todo, outputs, workers, advance)

    started = time.monotonic()
    summary = complete(inputs, place, stages.digest(plans, settings), score, force)
    for name, failure in list(summary.failures.items())[:_SHOWN_FAILURES]:
        output.say(name + failure)
    output.say(" ".join(_sentences(summary, place.root, time.monotonic() - started)))
    return int(bool(summary.failures))


def _sentences(summary: Summary, folder: str, seconds: float) -> Iterator[str]:
    if summary.records or summary.failures:
        yield (
            f"Wrote {output.count(len(summary.records), 'file')} to {folder}, from "
            f"{output.count(sum(summary.records.values()), 'record')}, in {seconds:.0f} s."
        )
    if summary.skipped:
        yield f"Skipped {output.count(summary.skipped, 'file')} done before; --force redoes them."
    if summary.failures:
        yield f"{output.count(len(summary.failures), 'file')} failed, and got no output."
    if summary.untried:
        yield (
            "The model kept crashing or hanging, so the job stopped with "
            f"{output.count(summary.untried, 'more file')} to do. --verbose shows its log."
        )
    if summary.others:
        yield f"Left {output.count(summary.others, 'output')} of other jobs and files as they were."


def _read_job(path: Path) -> dict[str, Any]:
    try:
        request = dict(text.read_json(path.read_bytes()))
    except (OSError, RequestError, TypeError, ValueError) as error:
        raise output.Unable(f"{path} cannot be read as a JSON object: {error}") from None
    given, ignored = transform.from_request(request)
    if unused := [
        key for key in ignored if key in ("TransformResources", "MaxConcurrentTransforms")
    ]:
        output.note(f"Not used: {', '.join(unused)}. See --workers and --address.")
    return given


def _settings(given: Mapping[str, Any]) -> Transform:
    try:
        settings = Transform.parse(given)
    except LoadError as error:
        message = re.sub(r"args\.(\w+)", lambda key: f"--{key[1].replace('_', '-')}", str(error))
        raise output.Unable(message.removeprefix("args: ")) from None
    processing = Processing(settings)
    if processing.before.has_slice_with_end or processing.after.has_slice_with_end:
        output.note("A slice includes its end, as SageMaker's guide has it: $[1:4] is 4 columns.")
    return settings


def _plans(
    sources: Sequence[str],
    name: str | None,
    job_model: str | None,
    shared: Mapping[str, Any],
    env: Mapping[str, str],
) -> list[Plan]:
    """Return a plan for each stage of the pipeline, or for the single model."""
    if config := given_config.read(sources, shared):
        named = _stages_in(config, name or job_model)
        found = findings.examine_named(
            [(key, stages.with_variables(args, env)) for key, args in named]
        )
    else:
        found = findings.examine(arguments.models(sources, stages.with_variables(shared, env)))
        by_name = {finding.name: finding for finding in found}
        found = [by_name[_picked(name or (job_model if len(found) > 1 else None), by_name)]]
    return list(map(_plan, found))


def _stages_in(config: Mapping[str, Any], name: str | None) -> list[tuple[str, Any]]:
    models, endpoints = dict(given_config.models(config)), dict[str, Endpoint]()
    for _, args in given_config.applications(config, given_config.INGRESS_PATH):
        endpoints |= IngressArgs.parse(args).endpoints

    def models_of(name: str, owner: str) -> list[tuple[str, Any]]:
        if is_model(name, owner, endpoints):
            return [(name, models[_picked(name, models)])]
        endpoint = endpoints[name]
        if not endpoint.pipeline and len(endpoint.answering) > 1:
            raise output.Unable(
                f"{name} chooses among models. Name one of them: {', '.join(endpoint.answering)}."
            )
        return [stage for each in endpoint.answering for stage in models_of(each, name)]

    return models_of(_picked(name, models | endpoints), "")


def _picked(name: str | None, known: Mapping[str, object]) -> str:
    if name is None and len(known) == 1:
        return next(iter(known))
    if name is None or name not in known:
        problem = f"There is no model {name!r}." if name else "There are several models."
        raise output.Unable(f"{problem} Name one with --model. {suggest(name or '', known)}")
    return name


def _plan(finding: Finding) -> Plan:
    if finding.problems:
        raise output.Unable(f"{finding.name}: {' '.join(finding.problems)}")
    if finding.args.multi_model or not finding.model or finding.model.plan.recipe.runs_jobs:
        raise output.Unable(f"{finding.name} is not one model that answers requests.")
    for warning in finding.warnings:
        output.note(f"{finding.name}: {warning}")
    plan, gpus = finding.model.plan, finding.facts["gpus"]
    return replace(plan, settings={**plan.settings, "gpus": gpus})
