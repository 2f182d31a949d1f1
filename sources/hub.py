"""Models on the Hugging Face Hub, kept in the Hub client's own cache."""

import glob
import logging
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from .errors import Outage, SourceError
from .layout import files

log = logging.getLogger("rehost")

_OTHER_RUNTIMES = (".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite", ".gguf", ".mlmodel")
_OTHER_RUNTIME_FOLDERS = ("onnx/", "openvino/", "coreml/")


def fetch(address: str, env: Mapping[str, str]) -> Path:
    repository, _, revision = address.removeprefix("hf://").partition("@")
    revision = revision or env.get("HF_MODEL_REVISION") or env.get("HF_REVISION") or None
    token = env.get("HF_API_TOKEN") or env.get("HF_TOKEN") or env.get("HF_HUB_TOKEN")
    try:
        # Not `list_repo_files`, which waits for ever on a network that drops its packets.
        timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
        info = hub.model_info(repository, revision=revision, token=token, timeout=timeout)
        names = wanted([file.rfilename for file in info.siblings or ()])
        log.info("Fetching %d files of %s", len(names), address)
        patterns = [glob.escape(name) for name in names]
        return Path(
            hub.snapshot_download(
                repository, revision=revision, token=token, allow_patterns=patterns
            )
        )
    except hub_errors.HFValidationError as error:
        raise SourceError(f"{address} is not of the form hf://owner/name: {error}") from None
    except Exception as error:  # The client's HTTP library, and so its errors, vary by release.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise SourceError(
                f"The Hub refused {address} ({status}). Check the name and revision; a private "
                "or gated model needs HF_API_TOKEN in `env`."
            ) from None
        if folder := _cached(repository, revision):
            log.info("The Hub is out of reach, so %s comes from the local cache.", address)
            return folder
        if isinstance(error, hub_errors.OfflineModeIsEnabled):
            raise SourceError(
                f"{address} is not in the local cache, and HF_HUB_OFFLINE forbids a download."
            ) from None
        raise Outage(f"{address} cannot be fetched: {error}.") from None


def wanted(names: list[str]) -> list[str]:
    """Leaves out second copies of the weights, unless the repository's own code may read them."""
    if {"handler.py", "code/inference.py"} & set(names):
        return names
    has_safetensors = {PurePosixPath(n).parent for n in names if n.endswith(".safetensors")}

    def is_copy(name: str) -> bool:
        if name.endswith(_OTHER_RUNTIMES) or name.startswith(_OTHER_RUNTIME_FOLDERS):
            return True
        pickled = name.endswith((".bin", ".bin.index.json", ".ckpt", ".pt", ".pth"))
        return pickled and PurePosixPath(name).parent in has_safetensors

    return [name for name in names if not is_copy(name)]


def _cached(repository: str, revision: str | None) -> Path | None:
    for marker in ("config.json", "model_index.json", "handler.py"):
        found = hub.try_to_load_from_cache(repository, marker, revision=revision)
        # An interrupted download leaves the small files without the weights.
        if isinstance(found, str) and any(
            path.suffix in (".safetensors", ".bin", ".py") for path in files(Path(found).parent)
        ):
            return Path(found).parent
    return None
