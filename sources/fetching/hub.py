"""Models on the Hugging Face Hub, kept in the Hub client's own cache."""

from __future__ import annotations

import glob
import json
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from ...configs import Address
from .. import cache
from ..compat import removesuffix
from ..errors import Outage, SourceError
from ..layout import files

log = logging.getLogger("rehost")

PICKLES_VARIABLE = "REHOST_HUB_PICKLES"  # asks for .bin weights in place of safetensors

_TOKEN_VARIABLES = ("HF_API_TOKEN", "HF_TOKEN", "HF_HUB_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_COMMIT = re.compile("[0-9a-f]{40}")
_PICKLED = (".bin", ".bin.index.json", ".ckpt", ".pt", ".pth")
_OTHER_RUNTIMES = (".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite", ".gguf", ".mlmodel")
_OTHER_RUNTIME_FOLDERS = ("onnx/", "openvino/", "coreml/")


def fetch(address: str, env: Mapping[str, str], scripts: Collection[str]) -> Path:
    parsed = Address(address)
    repository = parsed.repository
    revision = parsed.revision or env.get("HF_MODEL_REVISION") or env.get("HF_REVISION") or None
    token = next(filter(None, map(env.get, _TOKEN_VARIABLES)), None)
    pickles = bool(env.get(PICKLES_VARIABLE))
    client = hub.HfApi(endpoint=env.get("HF_ENDPOINT"), token=token)
    if (
        revision
        and _COMMIT.fullmatch(revision)
        and (folder := _cached(repository, revision, scripts, pickles, is_listed=True))
    ):
        return folder
    try:
        # Only this call has a timeout. The others hang on a network that drops packets.
        client.model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        commit = _commit(client, repository, revision)
        names = wanted(client.list_repo_files(repository, revision=commit), scripts, pickles)
        log.info("Fetching %d files of %s", len(names), address)
        _listing(repository, commit, pickles).write_text("\n".join(names))
        patterns = [glob.escape(name) for name in names]
        return Path(client.snapshot_download(repository, revision=commit, allow_patterns=patterns))
    except (AttributeError, NameError):  # A bug must not be reported as an outage.
        raise
    except hub_errors.HFValidationError as error:
        raise SourceError(f"{address} is not of the form hf://owner/name: {error}") from None
    except Exception as error:  # The client's HTTP library, and so its errors, vary by release.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise SourceError(
                f"The Hub refused {address} ({status}). Check the name and revision; a private "
                "or gated model needs HF_API_TOKEN in `env`."
            ) from None
        if folder := _cached(repository, revision, scripts, pickles):
            log.info("The Hub is out of reach, so %s comes from the local cache.", address)
            return folder
        if isinstance(error, hub_errors.OfflineModeIsEnabled):
            raise SourceError(
                f"{address} is not in the local cache, and HF_HUB_OFFLINE forbids a download."
            ) from None
        raise Outage(f"{address} cannot be fetched: {error}.") from None


def wanted(names: list[str], scripts: Collection[str] = (), pickles: bool = False) -> list[str]:
    """Return the files to download, without the copies of the weights in other formats.

    A repository that has one of `scripts` is downloaded whole, since the script may read any file.
    """
    if set(scripts) & set(names):
        return names
    kept, second = (".safetensors", ".safetensors.index.json"), _PICKLED
    if pickles:
        kept, second = (".bin",), kept
    has_kept = {_weights_name(name) for name in names if name.endswith(kept)}

    def is_copy(name: str) -> bool:
        if name.endswith(_OTHER_RUNTIMES) or name.startswith(_OTHER_RUNTIME_FOLDERS):
            return True
        return name.endswith(second) and _weights_name(name) in has_kept

    return [name for name in names if not is_copy(name)]


def _commit(client: hub.HfApi, repository: str, revision: str | None) -> str:
    """Find the revision's commit by downloading one file.

    A mirror's `model_info` may name a commit that the mirror does not have.
    """
    name = min(wanted(client.list_repo_files(repository, revision=revision)), default="config.json")
    path = client.hf_hub_download(repository, name, revision=revision)
    return Path(removesuffix(path, name)).name


def _weights_name(name: str) -> PurePosixPath:
    """A name that all formats and shards of one set of weights share."""
    path = PurePosixPath(name)
    stem = re.sub(r"-\d+-of-\d+|\.\w+(\.index\.json)?$", "", path.name)
    return path.with_name(re.sub("^pytorch_model", "model", stem) or path.name)


def _listing(repository: str, commit: str, pickles: bool) -> Path:
    """The file that lists what a download of that commit had to fetch."""
    return cache.folder("hub") / cache.digest(f"{repository}@{commit}" + " pickles" * pickles)


def _cached(
    repository: str,
    revision: str | None,
    scripts: Collection[str],
    pickles: bool,
    is_listed: bool = False,
) -> Path | None:
    """Return a complete copy from the Hub client's cache, or None.

    With `is_listed`, accept only a copy that rehost downloaded, which has a `_listing` file.
    """
    for marker in ("config.json", "model_index.json", *scripts):
        found = hub.try_to_load_from_cache(repository, marker, revision=revision)
        if not isinstance(found, str):
            continue
        folder = Path(removesuffix(found, marker))
        if (listing := _listing(repository, folder.name, pickles)).exists():
            is_whole = all((folder / name).exists() for name in listing.read_text().splitlines())
        else:
            is_whole = not is_listed and _looks_whole(folder)
        return folder if is_whole else None
    return None


def _looks_whole(folder: Path) -> bool:
    """Whether a copy that another program fetched seems complete."""
    paths = list(files(folder))
    indexes = [path for path in paths if path.name.endswith(".index.json")]
    has_shards = [
        all(
            path.with_name(name).exists()
            for name in json.loads(path.read_bytes()).get("weight_map", {}).values()
        )
        for path in indexes
    ]
    has_weights = any(path.suffix in (".safetensors", ".bin", ".py") for path in paths)
    return (
        has_weights
        and (any(has_shards) or not indexes)
        and not any(folder.parents[1].glob("blobs/*.incomplete"))
    )
