"""From a model's settings to a plan for serving it, without running any of its code."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import sources
from ..configs import LoadError, ModelArgs
from ..configs.sagemaker import outside_script
from ..sources import layout, requirements
from . import registry, usercode
from .contract import Archive, Contract


@dataclass(frozen=True)
class Plan:
    archive: Archive
    contract: Contract
    reason: str
    facts: dict[str, Any]
    pins: requirements.Pins

    @property
    def args(self) -> ModelArgs:
        return self.archive.args

    def require_runtime(self) -> None:
        if runtime := self.contract.runtime(self.archive):
            usercode.require(runtime[0], f"This {self.contract.name} model", runtime[1])


def parts(args: ModelArgs) -> list[ModelArgs]:
    """The settings of each model in a source, which seldom holds more than one."""
    archive = _fetch(args)
    picks = registry.detect(archive)[0].parts(archive)
    return [args.with_defaults(pick) for pick in picks] or [args]


def plan(args: ModelArgs) -> Plan:
    if args.contract:
        registry.named(args.contract)  # A typo should not wait for a download.
    archive = _fetch(args)
    contract, reason = registry.detect(archive)
    facts = contract.check(archive)
    configured = contract.configure(archive)
    archive = replace(archive, args=configured, env=configured.variables())
    pins = requirements.sort(_requirement_lines(archive, contract), contract.replaced_packages)
    return Plan(archive, contract, reason, facts, pins)


def _fetch(args: ModelArgs) -> Archive:
    env = args.variables()
    max_bytes = int(args.max_unpacked_gb * 1e9)
    source = sources.fetch(args.source, env, max_bytes)
    if address := args.script or outside_script(env):
        script = sources.fetch(address, env, max_bytes)
        script = layout.unwrap(script) if script.is_dir() else script
    else:
        script = None
    if source.is_dir():
        # A script from outside was written for the archive as it is, top folder and all.
        return Archive(args, env, source if script else layout.unwrap(source), script)
    if source.suffix not in (".yaml", ".yml"):
        raise LoadError(
            f"{args.source} is a single file. `source` takes the folder that holds the model, "
            "or a .tar.gz, .zip or .mar archive of it."
        )
    return Archive(args, env, source.parent, script, source.name)


def _requirement_lines(archive: Archive, contract: Contract) -> list[str]:
    choice = archive.args.requirements
    if isinstance(choice, list):
        return choice
    path: Path | None = contract.requirements_file(archive) if choice == "auto" else None
    return list(requirements.read(path)) if path else []
