"""Restores what transformers 5 removed or changed, where an exact equivalent exists."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from functools import wraps
from pathlib import Path
from typing import Any

from ....configs import LoadError
from . import for_tokenizers

# Both are false where the model's image has version 5, whose own behaviour then stands.
loads_float32 = follows_4 = True

WAY_OUT = "Set `image` to the endpoint's image, or `requirements: [auto, transformers<5]`."
# The options of `encode_plus`, in the order in which scripts may give them without names.
_OPTIONS = (
    "add_special_tokens", "padding", "truncation", "max_length", "stride", "is_split_into_words",
    "pad_to_multiple_of",
)  # fmt: skip


def repair_models(module: Any) -> None:
    if not _is_version_5():
        return
    base = module.PreTrainedModel
    load, finish = base.from_pretrained.__func__, base.post_init

    @wraps(load)
    def from_pretrained(cls: Any, *arguments: Any, **options: Any) -> Any:
        # Version 4 loaded any checkpoint as float32, and 5 keeps the type that it was saved in.
        is_unstated = options.get("dtype") is None and options.get("torch_dtype") is None
        if loads_float32 and is_unstated and not is_quantized(arguments, options):
            options["dtype"] = sys.modules["torch"].get_default_dtype()
        if follows_4 and cls.can_generate() and not options.get("generation_config"):
            _refuse_two_generation_settings(arguments)
        return load(cls, *arguments, **options)

    def post_init(self: Any) -> None:
        is_stock = type(self).__module__.startswith("transformers.")
        if follows_4 and is_stock and (problems := unread_settings(vars(self.config))):
            raise LoadError(problems[0])
        finish(self)

    base.from_pretrained, base.post_init = classmethod(from_pretrained), post_init


def unread_settings(config: Mapping[str, Any]) -> list[str]:
    """The settings of config.json that shaped a model in version 4, and that 5 passes over."""
    names = [name for name in ("pruned_heads", "tie_encoder_decoder") if config.get(name)]
    if str(config.get("position_embedding_type")).startswith("relative_key"):
        names.append("position_embedding_type")
    return [f"config.json sets {name}, which transformers 5 ignores. {WAY_OUT}" for name in names]


def _refuse_two_generation_settings(arguments: tuple[Any, ...]) -> None:
    """Some releases of version 4 preferred config.json to a file that was derived from it."""
    config, derived = _saved(arguments, "config.json"), _saved(arguments, "generation_config.json")
    if not derived.get("_from_model_config"):
        return
    defaults = sys.modules["transformers"].GenerationConfig._get_default_generation_params()
    for name in sorted(defaults.keys() - {"use_cache"}):
        if config.get(name) not in (None, defaults[name], derived.get(name)):
            raise LoadError(
                f"config.json and generation_config.json disagree on {name}, and which counts "
                "depends on the release of transformers. Set `image` to the endpoint's image, or "
                "make the files agree."
            )


def repair_tokenizers(module: Any) -> None:
    if not _is_version_5():
        return
    base = module.PreTrainedTokenizerBase
    for_tokenizers.repair(base, lambda: follows_4)
    base.__call__, base.encode = _with_old_options(base.__call__), _with_old_options(base.encode)
    base.encode_plus, base.batch_encode_plus = _encode_plus, _batch_encode_plus
    base.additional_special_tokens_ids = property(lambda self: self.extra_special_tokens_ids)
    base.additional_special_tokens = property(
        lambda self: self.extra_special_tokens,
        lambda self, tokens: setattr(self, "extra_special_tokens", tokens),
    )


def repair_image_processors(module: Any) -> None:
    """Version 5 resizes with torchvision if it can, which gives other pixels than Pillow."""
    base = module.ImageProcessingMixin
    if not _is_version_5() or hasattr(base.from_dict, "__wrapped__"):
        return
    stock = base.from_dict.__func__

    @wraps(stock)
    def from_dict(cls: Any, saved: dict[str, Any], *values: Any, **options: Any) -> Any:
        # Version 4 took torchvision only if the script or the saved file asked for a fast one.
        is_fast = str(saved.get("image_processor_type")).endswith("Fast")
        is_slow = not (options.pop("_is_scripts_choice", False) or is_fast)
        if follows_4 and is_slow and cls.__module__.startswith("transformers."):
            cls = getattr(sys.modules["transformers"], f"{cls.__name__}Pil", cls)
        return stock(cls, saved, *values, **options)

    base.from_dict = classmethod(from_dict)


def repair_auto_image_processor(module: Any) -> None:
    """Pass a script's `use_fast` or `backend` choice on to `repair_image_processors`.

    `AutoImageProcessor` would not forward that choice by itself.
    """
    auto = module.AutoImageProcessor
    if not _is_version_5() or hasattr(auto.from_pretrained, "tells_choice"):
        return
    stock = auto.from_pretrained.__func__

    def from_pretrained(cls: Any, *values: Any, **options: Any) -> Any:
        if options.get("use_fast") or options.get("backend"):
            options["_is_scripts_choice"] = True
        return stock(cls, *values, **options)

    vars(from_pretrained)["tells_choice"] = True
    auto.from_pretrained = classmethod(from_pretrained)


def _with_old_options(method: Any) -> Any:
    """Translate old tokenizer options. Version 5 silently ignores `pad_to_max_length`."""

    @wraps(method)
    def translating(*arguments: Any, **options: Any) -> Any:
        pads, cuts = (
            options.pop("pad_to_max_length", False),
            options.pop("truncation_strategy", None),
        )
        is_unpadded, has_limit = (
            options.get("padding", False) is False,
            options.get("max_length") is not None,
        )
        if (pads or cuts) and options.get("truncation") is None:
            options["truncation"] = "longest_first" if has_limit and is_unpadded else cuts
        if pads and is_unpadded:
            options["padding"] = "max_length" if has_limit else "longest"
        return method(*arguments, **options)

    return translating


def _encode_plus(self: Any, text: Any, text_pair: Any = None, *values: Any, **options: Any) -> Any:
    options.update(zip(_OPTIONS, values))
    if not (isinstance(text, str) or options.get("is_split_into_words")):
        raise TypeError(f"encode_plus of a list has no equivalent in transformers 5. {WAY_OUT}")
    return self(text, text_pair, **options)


def _batch_encode_plus(
    self: Any, batch_text_or_text_pairs: Any, *values: Any, **options: Any
) -> Any:
    options.update(zip(_OPTIONS, values))
    return self(list(batch_text_or_text_pairs), **options)


def is_quantized(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether the model is quantized. Version 4 also let the quantizer choose the dtype."""
    if options.get("quantization_config") or getattr(
        options.get("config"), "quantization_config", None
    ):
        return True
    return "quantization_config" in _saved(arguments, "config.json")


def _saved(arguments: tuple[Any, ...], name: str) -> dict[str, Any]:
    """A JSON file of the folder that these arguments of `from_pretrained` name, if they do."""
    is_path = arguments and isinstance(arguments[0], (str, os.PathLike))
    path = Path(arguments[0], name) if is_path else None
    return json.loads(path.read_bytes()) if path and path.is_file() else {}


def _is_version_5() -> bool:
    return sys.modules["transformers"].__version__.startswith("5.")
