"""Parses cortex.yaml. Only this module knows how its keys changed from 0.8 to Nucleus."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, cast

import yaml

from .. import yamls
from ..errors import ConfigError, IsEndpoint, suggest
from . import capacity, releases
from .api import SINGLE_MODEL, Api, ModelSource, Style
from .section import Section

_SERVED_KINDS = (None, "api", "RealtimeAPI", "SyncAPI", "BatchAPI", "AsyncAPI")
_SPLITTERS = ("TrafficSplitter", "APISplitter")
_ASYNC_TIMEOUT_S = 3600  # Cortex had no timeout for an AsyncAPI.


class _GoLoader(yamls.Loader):
    """Types scalars as Cortex's Go parser did: 1e-3 is a number, and a date or 1:30 is text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+|[-+]\.\d+", value):
            return "tag:yaml.org,2002:float"
        return "tag:yaml.org,2002:str" if tag.endswith("timestamp") or ":" in value else tag


def api_names(path: Path, is_surely_cortex: bool = False) -> list[str]:
    """Return the names of the file's APIs, or an empty list if the file is not Cortex's."""
    try:
        return list(_entries(path)[0])
    except ConfigError:
        if is_surely_cortex:
            raise
        return []


def read(path: Path, name: str | None, release: str | None) -> Api:
    entries, prefix = _entries(path)
    if name is None and len(entries) != 1:
        raise ConfigError(
            f"{path.name} has {len(entries)} APIs. Set `api` to one. {suggest('', entries)}"
        )
    name = name or next(iter(entries))
    if name not in entries:
        raise ConfigError(f"args.api: {path.name} has no API {name!r}. {suggest(name, entries)}")
    return _api(Section(entries[name], path.name), name, prefix, release)


def _entries(path: Path) -> tuple[dict[str, dict[str, Any]], str]:
    """The APIs by name, and the URL prefix of their deployment."""
    try:
        content = yaml.load(path.read_bytes(), _GoLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{path.name} cannot be read: {' '.join(str(error).split())}") from None
    if isinstance(content, dict) and {"type", "path"} <= content.keys():  # Nucleus
        return {"api": {"handler": content}}, ""
    listed = [
        each
        for each in (content if isinstance(content, list) else [content])
        if isinstance(each, dict)
    ]
    apis = [
        each
        for each in listed
        if "name" in each
        and (
            each.get("kind") in (*_SERVED_KINDS[1:], *_SPLITTERS, "TaskAPI")
            or {"predictor", "handler"} & each.keys()
        )
    ]
    if len({str(each["name"]) for each in apis}) < len(apis):
        raise ConfigError(f"{path.name} has two APIs of the same name.")
    prefix = next(
        (f"/{each.get('name')}" for each in listed if each.get("kind") == "deployment"), ""
    )
    return {str(each["name"]): each for each in apis}, prefix


def _api(entry: Section, name: str, prefix: str, release: str | None) -> Api:
    entry.skip("name")
    kind = entry.get("kind", str)
    if kind in _SPLITTERS:
        raise IsEndpoint(
            f"{name} is a {kind}, which belongs under the ingress's `endpoints`. `rehost check "
            "--write` puts it there.",
            name,
            _splitter(entry, name, prefix),
        )
    if kind not in _SERVED_KINDS:
        raise entry.error("kind", f"is {kind}, which rehost does not serve")
    code, style, runtime = _code_section(entry)
    if "protobuf_path" in code:
        raise code.error("protobuf_path", "asks for gRPC, which rehost does not serve")
    path = (
        code.get("request_handler", str)
        if style == "request_handler"
        else code.require("path", str)
    )
    if path and path.endswith(".pickle"):
        raise code.error(
            "path", "is a pickled class, which is tied to an old Python. Use the .py file"
        )

    compute, autoscaling = entry.section("compute"), entry.section("autoscaling")
    models, models_dir, cache_size, disk_cache_size = _models(code)
    if runtime != "python" and not (models or models_dir):
        raise code.error("models", f"is required for the {runtime} type")
    first = last = int(release.split(".")[1]) if release else 35 if style == "handler" else 11
    if not release and style == "predictor":
        first, last = _releases(entry, name, bool(models or models_dir) and kind != "BatchAPI")
    dialect = releases.Dialect.of(first, last)
    config = code.get("config", dict) or code.get("metadata", dict) or {}
    threads = code.count("threads_per_process") or autoscaling.count("threads_per_worker")
    if threads is None and dialect.flask_errors:
        threads = Section({"waitress_threads": 4, **config}, "config").count("waitress_threads")
    processes = (
        code.count("processes_per_replica")
        or code.count("processes")
        or autoscaling.count("workers_per_replica")
        or 1
    )
    settings = capacity.settings(compute, autoscaling, processes, threads or 1)
    settings["env"] = code.get("env", dict) or {}
    if kind == "AsyncAPI":
        settings["timeout_s"] = _ASYNC_TIMEOUT_S
    if limit := code.count("max_concurrency"):
        settings["max_queue"] = limit
    if batches := "server_side_batching" in code:
        if runtime == "onnx" or kind in ("BatchAPI", "AsyncAPI"):
            raise code.error("server_side_batching", "is not for ONNX, a BatchAPI or an AsyncAPI")
        settings["batch"] = capacity.batch(code.section("server_side_batching"))

    dependencies = code.section("dependencies")
    return Api(
        name=name,
        endpoint=_route(entry, name, prefix),
        is_batch=kind == "BatchAPI",
        is_async=kind == "AsyncAPI",
        runtime=cast(Any, runtime),
        style=style,
        release=f"0.{first}" if first == last else f"0.{first} to 0.{last}",
        dialect=dialect,
        code=path,
        config=config,
        python_path=code.get("python_path", str) or ".",
        log_level=code.get("log_level", str) or "info",
        requirements=dependencies.get("pip", str) or "requirements.txt",
        conda_file=dependencies.get("conda", str) or "conda-packages.txt",
        shell_file=dependencies.get("shell", str) or "dependencies.sh",
        image=code.get("image", str),
        models=models,
        models_dir=models_dir,
        cache_size=cache_size,
        disk_cache_size=disk_cache_size,
        threads=threads or 1,
        batches_requests=batches,
        tracker=_tracker(entry),
        settings=settings,
        ignored=tuple(entry.unread()),  # This must come last, after every known key is read.
    )


def _releases(entry: Section, name: str, has_live_models: bool) -> tuple[int, int]:
    first, last = releases.fitting(entry.values)
    if first > last:
        problem = f"mixes keys that ended with Cortex 0.{last} and keys that came with 0.{first}"
    elif difference := releases.difference(first, last, has_live_models):
        problem = f"fits Cortex 0.{first} to 0.{last}, which answer differently: {difference}"
    else:
        return first, last
    raise ConfigError(
        f"The API {name} {problem}. Set `cortex.release` to the one that it ran on, which "
        f'`cortex version` prints, such as "0.{last}".'
    )


def _route(entry: Section, name: str, prefix: str) -> str:
    endpoint = entry.get("endpoint", str) or entry.section("networking").get("endpoint", str)
    return "/" + (endpoint or f"{prefix}/{name}").strip("/")


def _splitter(entry: Section, name: str, prefix: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"route_prefix": _route(entry, name, prefix), "variants": {}}
    for each in entry.sections("apis"):
        target, weight = each.require("name", str), each.require("weight", int)
        if not each.get("shadow", bool):
            settings["variants"][target] = {"model": target, "weight": weight}
        elif "shadow" in settings:
            raise entry.error("apis", "may have one shadow")
        else:
            settings["shadow"] = {"model": target, "percent": weight}
    if sum(each["weight"] for each in settings["variants"].values()) != 100:
        raise entry.error("apis", "must have weights that add up to 100, without the shadow's")
    return settings


def _code_section(entry: Section) -> tuple[Section, Style, str]:
    for key in ("handler", "predictor"):
        if key in entry:
            code = entry.section(key)
            runtime = code.get("type", str)
            if runtime not in (None, "python", "onnx", "tensorflow"):
                raise code.error("type", "must be python, onnx or tensorflow")
            return code, key if runtime or key == "handler" else "functions", runtime or "python"
    for runtime in ("tensorflow", "onnx"):
        if runtime in entry:
            return entry.section(runtime), "request_handler", runtime
    if "model" not in entry:
        raise entry.error(
            "",
            "has no predictor or handler. From 0.36 Cortex runs containers, which rehost does not",
        )
    is_onnx = entry.require("model", str).endswith(".onnx")
    return (
        entry,
        "request_handler",
        entry.get("model_format", str) or ("onnx" if is_onnx else "tensorflow"),
    )


def _models(
    code: Section,
) -> tuple[tuple[ModelSource, ...], ModelSource | None, int | None, int | None]:
    shared_key = code.get("signature_key", str) or code.get("tf_signature_key", str)
    if path := code.get("model", str) or code.get("model_path", str):
        return (ModelSource(SINGLE_MODEL, path, shared_key),), None, None, None
    if code.holds("models", list):
        return _named(code.sections("models"), shared_key), None, None, None
    if "models" not in code and "multi_model_reloading" not in code:
        return (), None, None, None
    section = code.section("models" if "models" in code else "multi_model_reloading")
    shared_key = section.get("signature_key", str) or shared_key
    if sum(key in section for key in ("path", "paths", "dir")) != 1:
        raise section.error("", "needs exactly one of path, paths and dir")
    memory, disk = section.count("cache_size"), section.count("disk_cache_size")
    if (memory is None) != (disk is None) or (memory or 0) > (disk or 0):
        raise section.error(
            "", "needs both cache_size and disk_cache_size, the first no larger, or neither"
        )
    if path := section.get("path", str):
        return (ModelSource(SINGLE_MODEL, path, shared_key),), None, memory, disk
    folder = section.get("dir", str)
    return (
        _named(section.sections("paths"), shared_key),
        ModelSource("", folder, shared_key) if folder else None,
        memory,
        disk,
    )


def _named(entries: list[Section], shared_key: str | None) -> tuple[ModelSource, ...]:
    return tuple(
        ModelSource(
            each.require("name", str),
            each.get("model_path", str) or each.get("model", str) or each.require("path", str),
            each.get("signature_key", str) or shared_key,
        )
        for each in entries
    )


def _tracker(entry: Section) -> tuple[str, str | None] | None:
    if not (key := next((key for key in ("tracker", "monitoring") if key in entry), None)):
        return None
    section = entry.section(key)
    model_type = section.require("model_type", str)
    if model_type not in ("classification", "regression"):
        raise section.error("model_type", "must be classification or regression")
    return model_type, section.get("key", str)
