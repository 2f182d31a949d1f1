"""Turns a plan's libraries into the set of packages to install on this node."""

import platform
import sys
from collections.abc import Collection, Iterable, Mapping

from ...sources.environments import installed, pythons, requirements
from ...sources.environments.building import Wanted
from ...sources.environments.installed import Installed, name_of
from ...sources.environments.installer import index_settings
from .archive import OLDEST_TRANSFORMERS
from .libraries import choice, images
from .planner import Fetched

_WORKER_PACKAGES = ("numpy", "greenlet", "orjson", "threadpoolctl", "python-mimeparse")
# One library under several names, the smallest first.
_BUILDS = {
    "mxnet": ("mxnet", "mxnet-cu102", "mxnet-cu110", "mxnet-cu112", "mxnet-cu117"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "opencv-python-headless": ("opencv-python-headless", "opencv-python", "opencv-contrib-python"),
    "tensorflow": ("tensorflow-cpu", "tensorflow"),
    "xgboost": ("xgboost-cpu", "xgboost"),
}
_LIBRARY_OF = {build: library for library, builds in _BUILDS.items() for build in builds}
# The builds that can use a GPU, with the extras that bring CUDA's libraries.
_GPU_BUILDS = {
    "mxnet": "mxnet-cu112",
    "onnxruntime": "onnxruntime-gpu[cuda,cudnn]",
    "tensorflow": "tensorflow[and-cuda]",
    "xgboost": "xgboost",
}
_FOR_SCRIPTS = ("pandas", "scikit-learn")  # XGBoost loads slower where they are installed.
_NEWEST_MINOR = 14


def of(model: Fetched) -> Wanted:
    args, recipe, chosen = model.args, model.plan.recipe, model.plan.libraries
    server = Installed(pythons.servers())
    lines = choice.requirement_lines(args, model.archive, recipe)
    releases = dict(chosen.releases)
    versions = chosen.written_for if chosen.python else {}
    limits, held = _pins(versions), list(chosen.held)
    if not chosen.python and args.libraries != "server":
        limits = _companions({**releases, **requirements.pins(lines)}, server)
        held = sorted(requirements.named(limits) - {*(() if recipe.script else _FOR_SCRIPTS)})
    # The version of an image or a pin replaces the one that the contract asks for.
    packages = [
        name if (name := line.partition("==")[0]) in chosen.written_for else line
        for line in [*_WORKER_PACKAGES, *recipe.packages.needed, *releases]
    ]
    if _needs_onnx_runtime(model, packages + held + lines):
        held.append("onnxruntime")  # It is not pinned, so it conflicts with no other pin.
    if args.libraries == "server" and not args.python:
        present = set(map(library_of, server))
        packages = [line for line in packages if requirements.named([line]) <= present]
    builds = _builds(model, {**versions, **releases}, requirements.named(lines), server)
    return Wanted(
        pythons=(args.python or chosen.python,) if args.python or chosen.python else _pythons(),
        packages=_as_built(packages, builds),
        preinstalled=_as_built(held, builds),
        preinstalled_limits=tuple(limits),
        constraints=tuple(_pins(releases)),
        requirements=tuple(lines),
        left_out=tuple(recipe.packages.replaced),
        torch_backend=(chosen.cuda or "auto") if args.gpus_per_replica else "cpu",
        indexes=index_settings(model.archive.env),
    )


def library_of(name: str) -> str:
    return _LIBRARY_OF.get(name, name)


def _needs_onnx_runtime(model: Fetched, lines: list[str]) -> bool:
    """Whether a CPU's fast paths may run, on a Python that does not have the server's packages."""
    args, chosen = model.args, model.plan.libraries
    if not args.accelerate or args.gpus_per_replica or not (chosen.python or args.python):
        return False
    names = requirements.named(lines) & {"sentence-transformers", "transformers"}
    version = images.numbers(chosen.written_for.get("transformers", "99"))
    return bool(names) and version >= OLDEST_TRANSFORMERS


def _companions(releases: Mapping[str, str], server: Installed) -> list[str]:
    """Return the companion packages of releases that the server lacks, as its own may not fit."""
    releases = {library_of(name): version for name, version in releases.items()}
    return [
        line
        for library, version in releases.items()
        if not any(map(server.has, installed.parsed(_pins({library: version}))))
        for line in images.companions(library, version)
        if not requirements.named([line]) & releases.keys()
    ]


def _builds(
    model: Fetched, versions: Mapping[str, str], listed: Collection[str], server: Installed
) -> dict[str, str]:
    """Choose the package to install for each library that has several builds."""
    found = {}
    for_gpu = (
        _GPU_BUILDS if model.args.gpus_per_replica and model.args.libraries != "server" else {}
    )
    others = {*listed, *requirements.named(model.plan.recipe.packages.needed)} - _LIBRARY_OF.keys()
    for library, builds in _BUILDS.items():
        usable = builds[1:] if library in for_gpu else builds
        if library == "xgboost" and images.numbers(versions.get(library, "99")) < (2, 1, 1):
            usable = (library,)  # Earlier releases have no CPU-only build.
        if library == "tensorflow" and any(name.startswith("tensorflow-") for name in others):
            usable = (library,)  # Its add-ons depend on this name.
        present = [name for name in builds if name in listed] or [n for n in usable if n in server]
        smallest = usable[0] if platform.machine() == "x86_64" else library
        found[library] = present[0] if present else for_gpu.get(library, smallest)
    return found


def _as_built(lines: Iterable[str], builds: Mapping[str, str]) -> tuple[str, ...]:
    asked = installed.parsed(lines)
    return tuple(sorted({builds.get(name_of(r), r.name) + str(r.specifier) for r in asked}))


def _pins(versions: Mapping[str, str]) -> list[str]:
    return [
        f"{build}=={version}"
        for library, version in versions.items()
        for build in _BUILDS.get(library, (library,))
    ]


def _pythons() -> tuple[str | None, ...]:
    """The server's, then older ones, then newer ones. The first that has the wheels is used."""
    own = sys.version_info.minor
    others = [*range(own - 1, pythons.OLDEST[1] - 1, -1), *range(own + 1, _NEWEST_MINOR + 1)]
    return (None, *(f"3.{minor}" for minor in others))
