"""Carries out a transform that the hosting API has accepted, from its `args` to its outcome."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....configs import ConfigError, LoadError, ModelArgs
from ....configs.transform import Transform, in_request_terms
from ....handlers import RequestError, secrets
from ....handlers.errors import reason, summary
from ....handlers.planning import planner, variables
from ....handlers.planning.plan import Plan
from ....sources import places
from . import files, running, stages
from .files import Guard, InputFile
from .job import Summary, complete
from .locking import OutputInUse
from .outputs import Outputs
from .workers import HostedRun
from .writing import ScoringResult

log = logging.getLogger("rehost")

_LOCK_RETRY_S = 1
_LOGGED_FAILURES = 1000


@dataclass(frozen=True)
class JobSpec:
    job_id: str
    settings: Transform
    stages: Sequence[tuple[Mapping[str, Any], str | None]] = field(repr=False)  # args and version
    env: Mapping[str, str] = field(repr=False)
    instances: int
    workers_per_instance: int
    require_allowed: Guard


class Interrupted(Exception):
    """The job was told to stop."""


def carry_out(spec: JobSpec, hosted_run: HostedRun) -> str | None:
    """Run the job.

    Return why it failed, with secrets hidden, or None. Raises `Interrupted` if the job is stopped.
    """
    try:
        return _report(_completed(spec, hosted_run))
    except Interrupted:
        log.info("This run was ended by a stop or a restart. Finished files keep their outputs.")
        raise
    except ConfigError as error:
        failure = in_request_terms(str(error))
    except RequestError as error:
        failure = error.message
    except LoadError as error:
        failure = reason(error)
    except Exception as error:
        log.exception("The job has met an unexpected error.")
        failure = summary(error)
    log.error("The job has failed. %s", failure)
    return secrets.for_caller(failure)


def _completed(spec: JobSpec, hosted_run: HostedRun) -> Summary:
    settings, env = spec.settings, variables.hidden(spec.env)
    given = [(ModelArgs.parse(stages.with_variables(a, env)), v) for a, v in spec.stages]
    for args, _ in given:
        planner.hide_secrets(args)
    # The server may have other `allow_sources` than when it accepted the job.
    for address in (settings.input, settings.output, *(args.source for args, _ in given)):
        spec.require_allowed(address)
    inputs = files.listed(settings, spec.require_allowed)
    log.info("Files in the input: %d.", len(inputs))
    plans = [_plan(args, version) for args, version in given]
    # A worker takes all the GPUs of one instance, so run one worker per instance.
    has_gpus = any(ModelArgs.parse(plan.settings).gpus_per_replica for plan in plans)
    workers = spec.instances * (1 if has_gpus else spec.workers_per_instance)

    def score(todo: Sequence[InputFile], outputs: Outputs) -> ScoringResult:
        return running.run(plans, settings, todo, outputs, workers, lambda _: None, hosted_run)

    # As on SageMaker, a new job scores every file. The job's id is in the digest, so only a restart
    # of the same job skips finished files.
    digest = stages.digest(plans, settings, spec.job_id)
    place, has_warned = places.at(settings.output), False
    while True:
        hosted_run.check()
        try:
            return complete(inputs, place, digest, score)
        except OutputInUse:  # The holder may be this job's previous driver, which is about to end.
            if not has_warned:
                log.warning("The job is waiting for another that writes to %s.", place.root)
            has_warned = True
            time.sleep(_LOCK_RETRY_S)


def _plan(args: ModelArgs, version: str | None) -> Plan:
    plan = planner.plan(args, version).plan
    if plan.recipe.runs_jobs:
        raise LoadError(f"{args.source} runs jobs of its own, and answers no requests.")
    return plan


def _report(done: Summary) -> str | None:
    failures = [name + failure for name, failure in done.failures.items()]
    for failure in failures[:_LOGGED_FAILURES]:
        log.error("%s", failure)
    log.info(
        "Files written: %d, from %d records. Done before: %d. Failed: %d. Not tried: %d.",
        *(len(done.records), sum(done.records.values()), done.skipped, len(failures), done.untried),
    )
    if not failures:
        return None
    count = len(failures) + done.untried
    start = f"{count} files got no output, and the job's log says why. " if count > 1 else ""
    return secrets.for_caller(start + failures[0])
