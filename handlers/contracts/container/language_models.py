"""The checks that TGI and LMI share. They run in the server, before an engine is loaded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from ....configs import ConfigError, LoadError
from ...planning.archive import Archive
from ...runtimes.generation.settings import ENGINE_VARIABLE, refuse_quantized, uses_vllm
from . import hub

# Substrings of image, handler and backend names that mean a vendor-specific runtime.
_ACCELERATORS = {
    "tensorrt": "TensorRT-LLM",
    "trtllm": "TensorRT-LLM",
    "neuron": "Neuron",
    "tnx": "Neuron",
}
_TOKENIZER_FILE = re.compile(r"tokenizer|vocab|tekken|\.(model|spm|tiktoken)$")


def accelerator_in(name: str) -> str | None:
    return next((label for marker, label in _ACCELERATORS.items() if marker in name), None)


def refuse_accelerator_image(archive: Archive, example: str) -> None:
    if accelerator := accelerator_in((archive.options.image or "").rpartition(":")[2]):
        raise LoadError(
            f"The image is for {accelerator}, which rehost cannot run. Serve the model as "
            f"transformers saves it, with an `image` such as {example}."
        )


def refuse_unservable(folder: Path, env: Mapping[str, str], way_out_for_images: str) -> None:
    config = hub.config(folder)
    if "vision_config" in config:
        raise LoadError(
            f"{config['model_type']} reads images, which rehost's engine does not. "
            f"{way_out_for_images}"
        )
    refuse_quantized(config, env)
    # Without these files, transformers 5 makes a tokenizer that has no vocabulary.
    if not any(_TOKENIZER_FILE.search(path.name) for path in folder.iterdir()):
        raise LoadError("The model has no tokenizer. Save it beside the weights.")


def device_warnings(archive: Archive, server: str) -> list[str]:
    gpus = archive.options.every_key["gpus"] or 0
    if not gpus and (archive.options.image or archive.env.get("SM_NUM_GPUS")):
        return [f"{server} ran on a GPU. Without `gpus`, this runs on the CPU."]
    if gpus > 1 and not uses_vllm(archive.env):
        return [
            f"The model uses one of its {gpus:g} GPUs. Set `gpus: 1`, or if it needs them all, "
            f"{ENGINE_VARIABLE}=vllm in `env`."
        ]
    return []


def memory_share(value: str | None, name: str) -> float | None:
    """Parse the setting `name` as a fraction of GPU memory.

    Return None for 1, because vLLM cannot take all of a GPU's memory.
    """
    try:
        share = float(value or 1)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise ConfigError(f"{name} must be a number above 0, and at most 1.")
    return share if share < 1 else None
