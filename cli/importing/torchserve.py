"""Turns a TorchServe model store and its config.properties into models."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import javaproperties

from ...configs import Address, LoadError, ModelArgs
from ...configs.imported import Imported, Inventory
from ...handlers.errors import reason
from ...handlers.planning import planner
from .. import output
from ..check import naming

_FILE = "config.properties"
_DEFAULT_PORT, _DEFAULT_TIMEOUT_S, _DEFAULT_DELAY_MS = 8080, 120, 100
_ENVELOPES = {"kfserving": "kserve"}
_ARCHIVES = (".mar", ".model", ".tar.gz")

# These keys affect no response. Any other key that is not translated is refused.
_NO_EFFECT = re.compile(
    r"""(management|metrics)_address|(\w+_)?metrics?(_\w+)?|(\w+_)?grpc_\w+|cors_allowed_\w+
    |keystore(_pass|_type)?|(certificate|private_key)_file|allowed_urls|use_env_allowed_urls
    |disable_token_authorization|token_expiration_min|blacklist_env_vars|max_response_size
    |(default_startup|unregister_model)_timeout|number_of_netty_threads|netty_client_threads
    |use_native_io|io_ratio|prefer_direct_buffer|vmargs|debug|async_logging|cpp_log_config
    |cpu_launcher_(enable|args)|initial_(worker|distribution)_port|model_server_home|python|version
    |tsConfigFile|NUM_WORKERS|snapshot_store|workflow_store|ts_open_inference_protocol
    |limit_max_image_pixels|install_py_dep_per_model""",
    re.VERBOSE,
)
_VERSION_KEYS = {
    *("defaultVersion", "marName", "minWorkers", "batchSize", "maxBatchDelay", "responseTimeout"),
    *("name", "version", "maxWorkers", "startupTimeout"),  # The last two affect no response.
}
_USUAL = {("runtimeType", "python"), ("runtimeType", "python3"), ("parallelLevel", "1")}


def is_meant(names: Sequence[str]) -> bool:
    """Return whether the arguments are paths. An endpoint's name has neither a slash nor a dot."""
    return any(re.search("[/.]", name) or any(Path(name).glob("*.mar")) for name in names)


def read(names: Sequence[str]) -> Inventory:
    store, file = _located(list(map(Path, names)))
    settings = _Properties(file)
    named_store = settings.take("model_store")
    # `model_store` is often a path inside the old container, so look beside the file too.
    beside = (
        [file.parent / each for each in (named_store, Path(named_store).name, ".") if file and each]
        if file
        else []
    )
    store = store or next((each for each in beside if any(each.glob("*.mar"))), None)
    if store is None:
        raise output.Unable(f"The model store of {file} is not here. Give its folder too.")
    shared, listed = _shared(settings), settings.take("load_models")
    configured, snapshot = settings.data("models"), settings.data("model_snapshot")
    if snapshot:  # With a snapshot, TorchServe loads only its models, under its names.
        versions = _versions(snapshot.get("models", {}))
        versions.sort(key=lambda each: not each.get("defaultVersion"))
        wanted = [
            (each["name"], str(store.absolute() / each.get("marName", ""))) for each in versions
        ]
    else:
        versions = _versions(configured)
        wanted = _wanted(store.absolute(), listed, versions)
    entries: dict[str, Imported] = {}
    for name, source in wanted:
        _add(entries, name, source, shared, versions, bool(snapshot))
    if not entries:
        raise output.Unable(
            f"{file} names no model." if snapshot else f"{store} holds no .mar file."
        )
    if snapshot or _means_all(listed):
        defaults = {each["name"] for each in versions if each.get("defaultVersion")}
        for entry in (e for e in entries.values() if len(e.models) > 1 and e.name not in defaults):
            entry.unsupported.append(
                "Nothing says which version is its default. List them in load_models, that first."
            )
    port = re.search(r":(\d+)$", address := settings.take("inference_address"))
    inventory = Inventory(list(entries.values()), port=int(port[1]) if port else _DEFAULT_PORT)
    if address.startswith("https"):
        inventory.notes.append("rehost serves plain HTTP. Put TLS in front of it.")
    if settings.take("enable_model_api").lower() == "true":
        inventory.ingress = {"allow_sources": [str(store.absolute())], "default_args": shared}
    unknown = [
        k
        for k, v in settings.items()
        if v.strip() not in ("", "false") and not _NO_EFFECT.fullmatch(k)
    ]
    unknown += snapshot.keys() - {"name", "modelCount", "created", "models"}
    if unknown:
        raise output.Unable(
            f"{file}: rehost does not support {', '.join(sorted(unknown))}, which may change the "
            "answers. If no model depends on a key, remove it."
        )
    if settings:
        inventory.notes.append(f"Not carried from {file}: {', '.join(sorted(settings))}.")
    return inventory


class _Properties(dict[str, str]):
    """The keys of config.properties.

    Reading removes a key, so those that remain were not translated.
    """

    def __init__(self, file: Path | None) -> None:
        self._file = file
        try:
            super().__init__(javaproperties.loads(file.read_text("utf-8-sig")) if file else {})
        except (OSError, ValueError) as error:
            raise output.Unable(f"{file} cannot be read as UTF-8 properties: {error}") from None

    def take(self, key: str) -> str:
        if variable := re.search(r"\$\$[^$]+\$\$", value := self.pop(key, "").strip()):
            raise output.Unable(f"{self._file}: write the value of {variable[0]} in {key}.")
        return value

    def number(self, key: str) -> int:
        if not re.fullmatch("[0-9]*", value := self.take(key)):
            raise output.Unable(f"{self._file}: {key} must be a whole number, not {value!r}.")
        return int(value or 0)

    def data(self, key: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.take(key) or "{}"))
        except (ValueError, TypeError) as error:
            raise output.Unable(
                f"{self._file}: {key} is not a JSON object ({error}). End each of its lines but "
                "the last with a backslash."
            ) from None


def _located(paths: Sequence[Path]) -> tuple[Path | None, Path | None]:
    stores, files = [p for p in paths if p.is_dir()], [p for p in paths if p.is_file()]
    if len(stores) > 1 or len(files) > 1 or len(stores + files) < len(paths):
        raise output.Unable("Give a model store's folder, its config.properties, or both.")
    nearby = [folder / _FILE for store in stores for folder in (store, store.absolute().parent)]
    file = next((each for each in [*files, *nearby] if each.is_file()), None)
    holds_no_models = stores and file == stores[0] / _FILE and not any(stores[0].glob("*.mar"))
    return stores[0] if stores and not holds_no_models else None, file


def _shared(settings: _Properties) -> dict[str, Any]:
    envelope = settings.take("service_envelope")
    found = {
        "workers": settings.number("default_workers_per_model"),
        "timeout_s": settings.number("default_response_timeout") or _DEFAULT_TIMEOUT_S,
        "max_queue": settings.number("job_queue_size"),
        "max_body_mb": math.ceil(settings.number("max_request_size") / 2**20),
        "envelope": _ENVELOPES.get(envelope, envelope),
        "raw_body": settings.take("decode_input_request") not in ("", "true"),
        "gpus": min(settings.number("number_of_gpu"), 1),
    }
    return {key: value for key, value in found.items() if value}


def _versions(by_name: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of each version, with its name and version among them."""
    try:
        return [
            {**own, "name": name, "version": version}
            for name, versions in by_name.items()
            for version, own in versions.items()
        ]
    except (AttributeError, TypeError):
        raise output.Unable('`models` must be as in {"NAME": {"1.0": {"marName": ...}}}.') from None


def _means_all(listed: str) -> bool:
    return listed.lower() in ("", "all", "standalone")


def _wanted(store: Path, listed: str, versions: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """Each archive, with the name that it is given, if any. The default versions come first."""
    if _means_all(listed):
        defaults = {each.get("marName") for each in versions if each.get("defaultVersion")}
        found = sorted(store.glob("[!.]*"), key=lambda path: (path.name not in defaults, path))
        return [
            ("", str(p)) for p in found if p.name.endswith(_ARCHIVES) or (p / "MAR-INF").is_dir()
        ]
    pairs = [each.strip().rpartition("=")[::2] for each in listed.split(",") if each.strip()]
    return [(name, str(store / url) if Address(url).is_local else url) for name, url in pairs]


def _add(
    entries: dict[str, Imported],
    name: str,
    source: str,
    shared: dict[str, Any],
    versions: list[dict[str, Any]],
    is_snapshot: bool,
) -> None:
    try:
        recipe = planner.plan(ModelArgs(source=source)).plan.recipe
    except LoadError as error:
        name = name or Path(source).stem
        entries.setdefault(name, Imported(name)).needs.append(reason(error))
        return
    own_name, version = recipe.registered_as or ("", "")
    name, version = name or own_name or Path(source).stem, version or "1.0"
    key, value = ("marName", Path(source).name) if is_snapshot else ("version", version)
    own = next((e for e in versions if (e["name"], e.get(key)) == (name, value)), {})
    entry = entries.setdefault(name, Imported(name))
    for key, value in own.items():
        if value and key not in _VERSION_KEYS and (key, str(value).lower()) not in _USUAL:
            entry.unsupported.append(f"rehost does not support its {key}, {value}.")
    stated = {"workers": own.get("minWorkers"), "timeout_s": own.get("responseTimeout")}
    if (size := own.get("batchSize", 1)) not in (0, 1) or (
        is_snapshot and recipe.settings.get("batch")
    ):
        wait_ms = own.get("maxBatchDelay", _DEFAULT_DELAY_MS)
        stated["batch"] = {"max_size": size, "max_wait_ms": wait_ms}
    stated = {key: value for key, value in stated.items() if value}
    # As in TorchServe, the archive's own config beats the server's, and a snapshot beats both.
    args = {key: value for key, value in (shared | stated).items() if not recipe.settings.get(key)}
    args |= stated if is_snapshot else {}
    (application,) = naming.distinct([f"{name}.{version}" if entry.models else name])
    if application in entry.models:
        entry.needs.append(f"{source} is version {version} once more, and is left out.")
    else:
        entry.models[application] = {"source": source, **args}
