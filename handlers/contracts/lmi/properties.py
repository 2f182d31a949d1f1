"""Reads serving.properties, and the environment variables that supply the keys it leaves out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ....configs import LoadError
from ....sources import layout
from ....sources.compat import removeprefix
from ...planning.archive import Archive
from ...worker.placement import LoadInputs
from ..container import hub
from ..container.variables import is_multi_model

FILE, SCRIPT, OPTION = "serving.properties", "model.py", "option."
# LMI's releases run from 0.19 to 0.36. This package identifies each by its minor version.
NEWEST = 36
EXAMPLE = "djl-inference:0.31.0-lmi13.0.0-cu124"
SET_IMAGE = "Or set the model's `image` to the endpoint's."

# These variables apply only if neither the file nor an OPTION_ variable sets the key. Where two set
# the same key, the first listed wins.
VARIABLES = {
    "HF_MODEL_ID": "option.model_id",
    "DJL_ENTRY_POINT": "option.entryPoint",
    "TENSOR_PARALLEL_DEGREE": "option.tensor_parallel_degree",
    "PIPELINE_PARALLEL_DEGREE": "option.pipeline_parallel_degree",
    "PREDICT_TIMEOUT": "option.predict_timeout",
    "MODEL_LOADING_TIMEOUT": "option.model_loading_timeout",
    "PYTHON_EXECUTABLE": "option.pythonExecutable",
    "HF_TRUST_REMOTE_CODE": "option.trust_remote_code",
    "SERVING_BATCH_SIZE": "default_batch_size",
    "SERVING_MAX_BATCH_DELAY": "max_batch_delay",
    "SERVING_JOB_QUEUE_SIZE": "job_queue_size",
    "SERVING_MAX_REQUEST_SIZE": "max_request_size",
    "SERVING_MIN_WORKERS": "minWorkers",
    "SERVING_MAX_WORKERS": "maxWorkers",
    # These are TGI's variables, which the LMI image's start script translates.
    "HF_MODEL_QUANTIZE": "option.quantize",
    "HF_MODEL_TRUST_REMOTE_CODE": "option.trust_remote_code",
    "SM_NUM_GPUS": "option.tensor_parallel_degree",
    "MAX_CONCURRENT_REQUESTS": "job_queue_size",
    "MAX_BATCH_PREFILL_TOKENS": "option.max_rolling_batch_prefill_tokens",
    "MAX_BATCH_SIZE": "option.max_rolling_batch_size",
    "CUDA_MEMORY_FRACTION": "option.gpu_memory_utilization",
}
# When HF_MODEL_ID is a Hub name, LMI writes these variables into a properties file, so they take
# precedence over the OPTION_ variables.
FOR_THE_HUB = {
    "HF_MODEL_ID": "option.model_id",
    "HF_REVISION": "option.revision",
    "HF_TASK": "option.task",
}
_SPELLINGS = {"option.entrypoint": "option.entryPoint", "option.engine": "engine"}


@dataclass(frozen=True)
class Properties:
    folder: Path  # the folder that scripts receive as `model_dir`
    release: int | None  # None if `image` does not name a known release
    values: Mapping[str, str]
    names: Mapping[str, str]  # the key or variable by which the user set each value

    @property
    def options(self) -> dict[str, str]:
        """Return the properties as a handler gets them, without the `option.` prefix.

        If a key is set both with and without the prefix, the prefixed value wins.
        """
        keys = sorted(self.values, key=lambda key: key.startswith(OPTION))
        return {removeprefix(key, OPTION): self.values[key] for key in keys}

    @property
    def model_id(self) -> str | None:
        name = self.option("s3url") or self.option("model_id")
        if name and name.startswith("s3://"):
            return name.rstrip("*")
        # LMI's handlers start in the model's folder, and so find a relative path there.
        is_beside = name and not name.startswith("/") and (self.folder / name).is_dir()
        return str(self.folder / name) if name and is_beside else name

    @property
    def variables(self) -> dict[str, str]:
        return listed_variables(self.option("env") or "")

    def option(self, name: str) -> str | None:
        return self.values.get(OPTION + name) or self.values.get(name) or None

    def name(self, name: str) -> str:
        return self.names.get(OPTION + name) or self.names.get(name) or OPTION + name

    def is_on(self, name: str) -> bool:
        return (self.option(name) or "").lower() in ("true", "1", "yes", "on")

    def count(self, name: str) -> int | None:
        if not (value := self.option(name)):
            return None
        if not re.fullmatch("[0-9]{1,12}", value):
            raise LoadError(f"{self.name(name)} must be a whole number.")
        return int(value)

    def is_before(self, release: int) -> bool:
        return (self.release or NEWEST) < release


def read(archive: Archive) -> Properties:
    folder, values, names = model_folder(archive), {}, {}
    for name, key, value in [*_in_file(archive, folder), *in_variables(archive.env, archive)]:
        if key not in values:
            values[key], names[key] = value.strip(), name
    if archive.from_hub:  # `source` replaces the model_id option.
        values.pop("option.model_id", None)
    release = archive.image_version[1] if archive.image_version else None
    return Properties(folder, release if release and release <= NEWEST else None, values, names)


def for_fetching(archive: Archive, found: Properties) -> Archive:
    """Return `archive` with its variables set so that `container.hub` fetches LMI's revision."""
    revision = found.option("revision") or ""
    changed = {"HF_MODEL_REVISION": revision, "HF_REVISION": "", "SAGEMAKER_MULTI_MODEL": ""}
    return replace(archive, env={**archive.env, **changed})


def weights(given: LoadInputs, found: Properties, runs_code: bool) -> Path:
    """In a worker, return the folder of `option.model_id`, or the model's folder if it is unset."""
    if not found.model_id:
        return found.folder
    fetching = replace(given, archive=for_fetching(given.archive, found))
    return hub.model_dir(fetching, found.model_id, runs_code)


def model_folder(archive: Archive) -> Path:
    """Return the archive's root, or its only subfolder that holds a model."""
    top = archive.root
    if archive.from_hub:
        return top
    for name in (FILE, SCRIPT):
        if (top / name).is_file() or (top / "config.json").is_file():
            return top
        found = [path for path in layout.entries(top) if (path / name).is_file()]
        if len(found) > 1:
            raise LoadError(
                f"Both {found[0].name}/ and {found[1].name}/ hold a {name}. Give each folder as "
                "the `source` of a model of its own."
            )
        if found:
            return found[0]
    return top


def in_variables(
    env: Mapping[str, str], archive: Archive | None = None
) -> Iterator[tuple[str, str, str]]:
    """Yield each variable's name, property key and value, in order of precedence."""
    model = env.get("HF_MODEL_ID", "")
    is_on_hub = (archive and archive.from_hub) or (model and not re.match("[/.]|s3://", model))
    keys = list(FOR_THE_HUB.items()) if is_on_hub else []
    for name in env:
        if name.startswith("OPTION_"):
            key = OPTION + removeprefix(name, "OPTION_")
            key = key.lower() if name.isupper() else key
            keys.append((name, _SPELLINGS.get(key, key)))
    keys += VARIABLES.items()
    # On a multi-model endpoint, these variables describe an extra model rather than the archives.
    if is_multi_model(env):
        keys = [pair for pair in keys if pair[0] not in FOR_THE_HUB]
    return ((name, key, env[name]) for name, key in keys if env.get(name))


def listed_variables(text: str) -> dict[str, str]:
    """`option.env` has the form A=1,B=2."""
    pairs = (each.partition("=") for each in text.split(","))
    return {name.strip(): value.strip() for name, sign, value in pairs if sign and name.strip()}


def _in_file(archive: Archive, folder: Path) -> list[tuple[str, str, str]]:
    # LMI never reads settings or code from a Hub repository.
    if not (folder / FILE).is_file() or archive.from_hub:
        return []
    import javaproperties

    try:
        found = javaproperties.loads((folder / FILE).read_text("utf-8-sig"))
    except ValueError as error:
        raise LoadError(f"{FILE} cannot be read: {error}. Save it as UTF-8.") from None
    return [(key, key, value) for key, value in found.items()]
