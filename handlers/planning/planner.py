"""From a model's settings to a plan for serving it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ...configs import ConfigError, LoadError, ModelArgs
from ...sources import HUB_COMMIT_VARIABLE
from .. import secrets
from . import fetching
from .archive import Archive, Options
from .detection import families, outline, registry
from .detection.contract import Contract
from .libraries import choice, images, preload
from .libraries.images import Image
from .plan import Plan, Recipe


@dataclass(frozen=True)
class Fetched:
    """A plan, with its settings validated and its files on this node."""

    plan: Plan
    args: ModelArgs
    archive: Archive

    @property
    def script(self) -> Path | None:
        return self.archive.located(self.plan.recipe.script)

    @property
    def scripts(self) -> list[Path]:
        return _scripts(self.archive, self.plan.recipe)

    def with_args(self, **changes: Any) -> Self:
        """A copy with other values for settings that only a replica reads."""
        return replace(self, args=self.args.model_copy(update=changes))


def plan(given: ModelArgs, version: str | None = None) -> Fetched:
    """Plans that version of the source and script, or else the latest.

    Raises `LoadError` if neither this node's cache nor the source has that version.
    """
    if given.contract:
        registry.named(given.contract)  # A typo should not wait for a download.
    args = with_fetch_settings(given)
    version, _, commit = (version or "").partition("@")
    if commit:
        args = args.with_defaults({"env": {HUB_COMMIT_VARIABLE: commit}})
    archive, version = fetching.archive(args, version)
    advice = registry.advice(archive)
    try:
        contract, reason, image = _contract(args, archive)
        if image and image.contract == contract.name:
            archive = replace(archive, image_version=tuple(image.version))
        recipe = contract.recipe(archive)
    except LoadError as error:
        if advice and not isinstance(error, ConfigError):
            raise LoadError(f"{advice} Without that: {error}") from None
        raise
    if advice and recipe.script and not recipe.report.hooks:
        raise LoadError(advice)
    if advice and not (recipe.script or args.contract or image):
        raise LoadError(
            f"{advice} To serve the model's file alone, set `contract: {contract.name}`."
        )
    args = args.with_defaults(recipe.settings)
    if commit := args.env.get(HUB_COMMIT_VARIABLE):
        version += f"@{commit}"
    registry.refuse_others_keys(contract, archive)
    if image and not args.gpus_per_replica:
        args = args.with_defaults({"workers": "auto"})
    for script in _scripts(archive, recipe):
        _check_syntax(script, args)
    chosen, warnings = choice.choose(args, image, archive, recipe)
    made = Plan(
        given=given.model_dump(exclude_unset=True),
        settings=args.model_dump(),
        version=version,
        contract=contract.name,
        reason=reason,
        recipe=recipe,
        libraries=chosen,
        image_version=archive.image_version,
        warnings=[*recipe.report.warnings, *warnings],
        preload=preload.libraries(recipe, archive, chosen.pickled, args.workers),
    )
    return _fetched(made, args, archive)


def fetch(made: Plan) -> Fetched:
    """Brings a plan's files to this node. Raises `LoadError` if its version cannot be had."""
    archive, _ = fetching.archive(with_fetch_settings(ModelArgs.parse(made.given)), made.version)
    return _fetched(made, ModelArgs.parse(made.settings), archive)


def parts(args: ModelArgs) -> list[ModelArgs]:
    """The settings of each model in a source, which seldom holds more than one."""
    archive, _ = fetching.archive(with_fetch_settings(args))
    try:
        contract, _, _ = _contract(args, archive)
    except LoadError:
        return [args]  # Planning it reports the error.
    return [args.with_defaults(pick) for pick in contract.parts(archive)] or [args]


def with_fetch_settings(args: ModelArgs) -> ModelArgs:
    read = registry.conventions().fetch_settings
    return args.with_defaults(read(args.variables())) if read else args


def private_values(args: ModelArgs) -> list[str]:
    return args.private_values(registry.conventions().public_variables)


def hide_secrets(args: ModelArgs) -> None:
    secrets.register(args.secrets(), private_values(args))


def _scripts(archive: Archive, recipe: Recipe) -> list[Path]:
    return list(filter(None, map(archive.located, [recipe.script, *recipe.other_scripts])))


def _fetched(made: Plan, args: ModelArgs, archive: Archive) -> Fetched:
    options, version = Options.of(made.settings), tuple(made.image_version)
    archive = replace(archive, options=options, env=args.variables(), image_version=version)
    return Fetched(made, args, archive)


def _contract(args: ModelArgs, archive: Archive) -> tuple[Contract, str, Image | None]:
    found = (registry.named(args.contract), "`contract` names it") if args.contract else None
    image = None
    if args.image:
        found = found or registry.detected(archive, in_any_image=True)
        image = images.read(args.image, contract_is_named=bool(found))
        found = found or (registry.named(str(image.contract)), f"the image is {image.name}")
    if not found:
        families.refuse_unknown(archive)
    contract, reason = found or registry.detect(archive)
    return contract, reason, image


def _check_syntax(script: Path | None, args: ModelArgs) -> None:
    try:
        if script:
            outline.parse(script)
    except LoadError as error:
        if not args.python:
            raise
        # The model's own Python may parse the script, but detection could not read it.
        if not args.contract:
            raise LoadError(
                f"{error}. If it is written for a newer Python than the server's, set `contract`."
            ) from None
