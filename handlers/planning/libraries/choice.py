"""Chooses a model's library versions: by its requirements, image, files, and then the server.

A version named by the requirements, the image or the files is never replaced by another.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ....configs import ConfigError, LoadError, ModelArgs
from ....sources import layout
from ....sources.environments import requirements
from ..archive import Archive
from ..detection import outline
from ..plan import Libraries, Recipe
from . import images, provenance
from .images import Image
from .package_names import package_for

_NOT_MODELS = (".h", ".jpeg", ".jpg", ".png", ".py", ".pyc", ".pyi", ".so", ".txt")
_MAX_FILES = 5000  # Beyond these, the worker still detects a model saved by another release.
_SKLEARN = "scikit-learn"
_OLDEST_SKLEARN = "0.22.2.post1"  # 0.22 is the first with wheels for Python 3.8.
_READS_NUMPY_2 = (1, 26, 1)


def choose(
    args: ModelArgs, image: Image | None, archive: Archive, recipe: Recipe
) -> tuple[Libraries, list[str]]:
    """Returns the libraries and any warnings. Raises `LoadError` if no choice is safe."""
    if reason := recipe.packages.why_servers:
        if args.libraries == "image":
            raise ConfigError(f"args.libraries cannot be `image`, since {reason}. Remove it.")
        return Libraries(reason), []
    files = [] if archive.from_hub else _candidates(archive.root)
    saved = {path: found for path in files if (found := provenance.read(path)).is_model}
    pickled = sorted({name for each in saved.values() for name in each.submodules})
    lines = requirement_lines(args, archive, recipe)
    pins = requirements.pins(lines)
    if not args.python:
        _require_wheels(pins.get(_SKLEARN), "The requirements pin")
    written_for = {**(image.libraries if image else {}), **pins}
    if args.libraries == "server":
        return Libraries("`libraries` is server", pickled, written_for=written_for), []
    if args.libraries == "image" and not (image and image.python):
        raise ConfigError(
            "args.libraries: `image` needs the key `image`, with a tag that rehost knows, such as "
            "pytorch-inference:1.13.1-cpu-py39."
        )
    # If the script names some of the saved files, only those decide the versions.
    script = archive.located(recipe.script)
    code = script.read_text(errors="replace") if script else ""
    named = {
        path: each
        for path, each in saved.items()
        if re.search(rf"(?<![\w.-]){re.escape(path.name)}", code)
    }
    if image and image.python:
        if _SKLEARN not in pins:
            _require_wheels(image.libraries.get(_SKLEARN), f"The image {image.name} has")
        if "numpy" not in requirements.named(lines):
            _require_readable_arrays(named, image)
        found = replace(_of_image(image, recipe, script), pickled=pickled, written_for=written_for)
        return found, _mismatches(named or saved, image, pins)
    if image and (image.known_tags or (script and not lines and not args.python)):
        raise _unknown_image(image)
    return replace(_of_files(named, saved, lines), pickled=pickled, written_for=written_for), []


def requirement_lines(args: ModelArgs, archive: Archive, recipe: Recipe) -> list[str]:
    """Expands `auto` to the archive's requirements, except for packages that the list names."""
    places = {fixed: archive.located(place) for fixed, place in recipe.fixed_paths.items()}
    fixed_paths = {fixed: place for fixed, place in places.items() if place}
    given = [args.requirements] if isinstance(args.requirements, str) else args.requirements
    lines = [line for line in given if line not in ("auto", "skip")]
    lines += recipe.packages.overrides
    recorded = recipe.packages.recorded if "auto" in given else []
    own = list(requirements.expand(recorded, archive.root, fixed_paths))
    if "auto" in given and (path := archive.located(recipe.packages.requirements_file)):
        if archive.origin and path.is_relative_to(archive.root) and b"../" in path.read_bytes():
            path = archive.origin / path.relative_to(archive.root)  # It names files outside.
        own += requirements.read(path, fixed_paths)
    replaced = requirements.named(lines)
    lines += [
        line
        for line in own
        if replaced.isdisjoint([*requirements.named([line]), *requirements.pins([line])])
    ]
    if "auto" in given and recipe.packages.project:
        lines.append(str(archive.located(recipe.packages.project)))
    return requirements.with_variables(lines, archive.env, archive.root, fixed_paths)


def _of_image(image: Image, recipe: Recipe, script: Path | None) -> Libraries:
    needed = requirements.named(recipe.packages.needed) & image.libraries.keys()
    is_bare = image.is_lean and not recipe.script and recipe.loader.startswith(f"{image.contract}.")
    if is_bare and not needed:
        return Libraries(f"a model without a script takes nothing from {image.name}")
    imported = set(map(package_for, outline.imported_through(script)))
    for_training = [line for line in image.for_training if requirements.named([line]) & imported]
    return Libraries(
        f"they are those of {image.name}",
        python=image.python,
        held=() if is_bare else [*image.libraries, *image.has, *for_training],
        cuda=image.cuda,
    )


def _of_files(
    named: Mapping[Path, provenance.Provenance],
    saved: Mapping[Path, provenance.Provenance],
    lines: list[str],
) -> Libraries:
    pins = requirements.pins(lines)
    # A pin with an environment marker, or in a constraints file, also applies, on any Python.
    stated, releases, reasons = requirements.pins(requirements.unconditional(lines)), {}, []
    for library in sorted({name for each in saved.values() for name in each.versions} - {*pins}):
        if library in stated:
            releases[library] = stated[library]
            continue
        path = _deciding_file(library, named, saved)
        releases[library] = saved[path].versions[library]
        reasons.append(f"{path.name} was saved by {library} {releases[library]}")
        if library == _SKLEARN:
            _require_wheels(releases[library], f"{path.name} was saved by")
    reason = "; ".join(reasons) or "no image or saved model names others than the server's"
    return Libraries(reason, releases=releases, checks_release=_SKLEARN not in stated)


def _unknown_image(image: Image) -> ConfigError:
    if image.known_tags:
        way_out = (
            f"Name one of the versions {', '.join(image.known_tags)}; or replace `image` by "
            f"`contract: {image.contract}`, and pin its packages in `requirements`"
        )
    else:
        way_out = "List its packages in `requirements`"
    return ConfigError(
        f"args.image: rehost does not know what {image.name} holds. {way_out}; or set "
        "`libraries: server` to use the server's, whose answers may differ."
    )


def _candidates(root: Path) -> list[Path]:
    """The files that may be saved models, the shallowest first."""
    found = [path for path in layout.files(root) if path.suffix not in _NOT_MODELS]
    return sorted(found, key=lambda path: len(path.parts))[:_MAX_FILES]


def _deciding_file(
    library: str,
    named: Mapping[Path, provenance.Provenance],
    saved: Mapping[Path, provenance.Provenance],
) -> Path:
    def versions(files: Mapping[Path, provenance.Provenance]) -> dict[Path, str]:
        return {p: each.versions[library] for p, each in files.items() if library in each.versions}

    found = versions(named) or versions(saved)
    if library != _SKLEARN:  # XGBoost reads what its earlier releases saved.
        return max(found, key=lambda path: images.numbers(found[path]))
    # This cannot give a wrong answer, since the worker refuses an estimator of another release.
    largest = max(found, key=lambda path: path.stat().st_size)
    if len({images.numbers(version)[:2] for version in versions(named).values()}) > 1:
        savers = " and ".join(f"{path.name} by {version}" for path, version in found.items())
        raise LoadError(
            f"The script reads files that different releases of scikit-learn saved: {savers}. Set "
            "`image` to the endpoint's, or pin the release that it ran, as in "
            f"`requirements: [auto, scikit-learn=={found[largest]}]`."
        )
    return largest


def _require_wheels(version: str | None, subject: str) -> None:
    if version and images.numbers(version) < (0, 22):
        raise LoadError(
            f"{subject} scikit-learn {version}, which has no wheel for Python 3.8 or later. To run "
            f"on the nearest that has, set `requirements: [auto, scikit-learn=={_OLDEST_SKLEARN}]`"
            ", and compare its answers with `rehost replay`."
        )


def _require_readable_arrays(named: Mapping[Path, provenance.Provenance], image: Image) -> None:
    version = image.libraries.get("numpy", "2")
    for path, each in named.items():
        is_from_2 = any(re.match(r"numpy\._core\b", name) for name in each.submodules)
        if is_from_2 and images.numbers(version) < _READS_NUMPY_2:
            raise LoadError(
                f"{path.name} was saved by numpy 2, which the image's numpy {version} cannot read. "
                "Set `requirements: [auto, numpy==1.26.4]`, which reads the file and works with "
                "the image's other packages."
            )


def _mismatches(
    saved: Mapping[Path, provenance.Provenance], image: Image, pins: Mapping[str, str]
) -> list[str]:
    """Warns of files that another release saved. The endpoint ran the image's release too."""
    return [
        f"{path.name} was saved by {library} {version}, and the image has {held}, which is used."
        for path, each in saved.items()
        for library, version in each.versions.items()
        if library not in pins
        and (held := image.libraries.get(library))
        and images.numbers(version)[:2] != images.numbers(held)[:2]
    ][:3]
