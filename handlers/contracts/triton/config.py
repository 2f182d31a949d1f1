"""The rules for a model's config. A worker applies them again once the config is complete."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Dict

from ....configs import LoadError

Config = Dict[str, Any]  # as `schema.parse` gives it
Tensor = Dict[str, Any]  # an entry of its `input` or `output`

REAL_TRITON = "install Triton on the nodes, and start it with `command`"

_TENSOR = {"name": "", "data_type": "TYPE_INVALID"}
_DEFAULTS = {
    "input": {
        **_TENSOR,
        "format": "FORMAT_NONE",
        "dims": [],
        "is_shape_tensor": False,
        "allow_ragged_batch": False,
        "optional": False,
        "is_non_linear_format_io": False,
    },
    "output": {
        **_TENSOR,
        "dims": [],
        "label_filename": "",
        "is_shape_tensor": False,
        "is_non_linear_format_io": False,
    },
}
_BATCHING = {
    "preferred_batch_size": [],
    "max_queue_delay_microseconds": 0,
    "preserve_ordering": False,
    "priority_levels": 0,
    "default_priority_level": 0,
    "priority_queue_policy": {},
}


@contextmanager
def naming(model: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise type(error)(f"Model {model}: {error}") from None


def fill_defaults(config: Config) -> None:
    """Fill in the defaults of tensors and settings that auto-completion has added."""
    for side, defaults in _DEFAULTS.items():
        config[side] = [
            {**defaults, **each, "dims": list(each["dims"])}
            if defaults.keys() - each.keys()
            else each
            for each in config[side]
        ]
    if "dynamic_batching" in config:
        batching = config["dynamic_batching"] = {**_BATCHING, **config["dynamic_batching"]}
        if config["max_batch_size"] and not batching["preferred_batch_size"]:
            batching["preferred_batch_size"] = [config["max_batch_size"]]


def by_name(config: Config, side: str) -> dict[str, Tensor]:
    return {each["name"]: each for each in config[side]}


def joins_requests(config: Config) -> bool:
    return "dynamic_batching" in config and config["max_batch_size"] > 1


def is_complete(config: Config) -> bool:
    return bool(config["input"] and config["output"])


def steps(config: Config) -> list[dict[str, Any]]:
    return config.get("ensemble_scheduling", {}).get("step", [])


def full_shape(config: Config, dims: Sequence[int]) -> list[int]:
    return [-1, *dims] if config["max_batch_size"] else list(dims)


def inner_dims(tensor: Tensor) -> list[int]:
    """The tensor's dims as the model's file or script knows them."""
    return tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]


def fits(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(shape, other))


def refuse_unsupported(config: Config) -> None:
    tensors = [*config["input"], *config["output"]]
    groups = config.get("optimization", {}).get("execution_accelerators", {}).values()
    remove = "If the model's answers do not depend on it, remove it"
    for is_used, feature, advice in [
        ("sequence_batching" in config, "sequence_batching", remove),
        (
            config.get("model_transaction_policy", {}).get("decoupled"),
            "a decoupled model_transaction_policy",
            "If the model sends one response to each request, remove it",
        ),
        (any(config.get("model_operations", {}).values()), "model_operations", remove),
        (
            any(config.get("model_repository_agents", {}).values()),
            "model_repository_agents",
            remove,
        ),
        (config["cc_model_filenames"], "cc_model_filenames", "Use default_model_filename instead"),
        (
            config["runtime"] not in ("", f"libtriton_{config['backend']}.so"),
            f"the runtime {config['runtime']}",
            "Load the model from a model.py with the python backend",
        ),
        (
            any(_lowers_precision(each) for group in groups for each in group),
            "execution_accelerators with a lower precision",
            "To run the model in its file's own precision, remove them",
        ),
        (
            any(each["data_type"] == "TYPE_BF16" for each in tensors),
            "TYPE_BF16",
            "Give the model FP32 inputs and outputs",
        ),
        *(
            (any(each[key] for each in tensors), f"TensorRT's {key}", remove)
            for key in ("is_shape_tensor", "is_non_linear_format_io")
        ),
    ]:
        if is_used:
            raise LoadError(f"rehost does not support {feature}. {advice}; or {REAL_TRITON}.")


def check_tensors(config: Config, may_grow: bool = False) -> None:
    """With `may_grow`, the model's script may still add tensors, and their types and dims."""
    if config["max_batch_size"] < 0:
        raise LoadError("max_batch_size cannot be below 0.")
    for side in _DEFAULTS:
        names = [each["name"] for each in config[side]]
        if "" in names or len(set(names)) < len(names):
            raise LoadError(f"Each {side} in config.pbtxt needs a name of its own.")
        for each in config[side]:
            subject, dims, inner = f"The {side} {each['name']}", each["dims"], inner_dims(each)
            if each["data_type"] == "TYPE_INVALID" or not dims:
                if may_grow:
                    continue
                raise LoadError(f"{subject} needs a data_type and dims in config.pbtxt.")
            if any(size < 1 and size != -1 for size in [*dims, *inner]):
                raise LoadError(f"{subject} may only have dims of 1 or more, or -1 for any.")
            if _fixed_sizes(dims) != _fixed_sizes(inner):
                raise LoadError(f"{subject} has dims {dims}, which cannot be reshaped to {inner}.")
    for each in (*config["batch_input"], *config["batch_output"]):
        if each["source_input"] not in ([name] for name in by_name(config, "input")):
            raise LoadError("Each batch_input and batch_output needs one input as source_input.")


def ordered_steps(config: Config) -> list[dict[str, Any]]:
    """An ensemble's steps, each after those that make its inputs."""
    ready, waiting, ordered = set(by_name(config, "input")), list(steps(config)), []
    while step := next((s for s in waiting if ready.issuperset(s["input_map"].values())), None):
        for name in step["output_map"].values():
            if name in ready:
                raise LoadError(f"The ensemble's tensor {name} has more than one source.")
            ready.add(name)
        waiting.remove(step)
        ordered.append(step)
    wanted = {name for step in waiting for name in step["input_map"].values()}
    if lacking := sorted((wanted or set(by_name(config, "output"))) - ready):
        raise LoadError(
            f"No step of the ensemble can make {', '.join(lacking)}. In input_map and output_map "
            "the key is the member's name for a tensor, and the value is the ensemble's."
        )
    return ordered


def check_step(step: Mapping[str, Any], member: Config) -> None:
    for side in _DEFAULTS:
        if unknown := sorted(step[f"{side}_map"].keys() - by_name(member, side)):
            raise LoadError(f"The step's model {member['name']} has no {side} {unknown[0]}.")
    for each in member["input"]:
        if not each["optional"] and each["name"] not in step["input_map"]:
            raise LoadError(f"The input_map for {member['name']} lacks its input {each['name']}.")


def _lowers_precision(accelerator: Mapping[str, Any]) -> bool:
    mode = accelerator["parameters"].get("precision_mode", "FP32")
    return mode.upper() != "FP32" or accelerator["name"] == "auto_mixed_precision"


def _fixed_sizes(dims: Sequence[int]) -> list[int]:
    """Return the number of elements before, between and after the variable (-1) axes."""
    ends = [index for index, size in enumerate([*dims, -1]) if size == -1]
    return [math.prod(dims[start + 1 : end]) for start, end in zip([-1, *ends], ends)]
