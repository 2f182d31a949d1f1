"""Makes transformers 5 read a saved tokenizer as transformers 4 did.

Version 5 takes only the vocabulary from tokenizer.json, and rebuilds the rest from the class.
Version 4 loaded the whole file, and then let a few options of tokenizer_config.json override it.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

# These families made their post-processor from `add_bos_token`, whose default is given here.
_ADDS_BOS = {"CodeLlama": True, "Cohere": True, "Gemma": True, "GPTNeoX": False, "Llama": True}
# These families gave `token_type_ids` unasked, and no longer do.
_GAVE_TOKEN_TYPES = ("Albert", "Funnel", "Herbert", "PreTrained", "RemBert", "Splinter", "XLNet")
# In these families the mask token took the space before it, unless a file said otherwise.
_MASK_TOOK_SPACE = (
    "Albert", "Barthez", "BigBird", "Blenderbot", "Camembert", "FNet", "MBart", "MBart50", "MPNet",
    "Nllb", "RemBert", "Roberta", "XLMRoberta", "XLNet",
)  # fmt: skip


def repair(base: Any, is_wanted: Callable[[], bool]) -> None:
    """`base` is the class of all tokenizers, whose subclasses have yet to be imported."""

    def adopt(cls: Any) -> None:
        if cls.__name__ == "TokenizersBackend":
            _keep_the_file(cls, is_wanted)
        elif (
            cls.__module__.startswith("transformers.models.")
            and hasattr(cls, "update_post_processor")
            and "__init__" in vars(cls)
        ):
            cls.__init__ = _building_from_files(cls.__init__, is_wanted)

    base.__init_subclass__ = classmethod(adopt)


def _keep_the_file(backend: Any, is_wanted: Callable[[], bool]) -> None:
    convert, load = backend.convert_to_native_format.__func__, backend._from_pretrained.__func__

    def convert_to_native_format(cls: Any, **options: Any) -> Any:
        # RoFormer's pre-tokenizer is Python code, which no file holds.
        if not (is_wanted() and options.get("tokenizer_file")) or "RoFormer" in cls.__name__:
            return convert(cls, **options)
        # Pegasus's constructor fails without a vocabulary, though the file then replaces it.
        return {**convert(cls, **options), **options} if "Pegasus" in cls.__name__ else options

    def from_pretrained(cls: Any, files: dict[str, Any], *values: Any, **options: Any) -> Any:
        path = files.get("tokenizer_config_file")
        tokenizer = load(cls, files, *values, **options)
        if is_wanted():
            _apply(tokenizer, {**(json.loads(Path(path).read_bytes()) if path else {}), **options})
        return tokenizer

    backend.convert_to_native_format = classmethod(convert_to_native_format)
    backend._from_pretrained = classmethod(from_pretrained)


def _building_from_files(stock: Any, is_wanted: Callable[[], bool]) -> Any:
    @wraps(stock)
    def initialize(self: Any, *values: Any, **options: Any) -> None:
        if not is_wanted():
            return stock(self, *values, **options)
        if not values and "vocab" not in options:
            # Version 5 silently ignores `vocab_file`, and makes an empty vocabulary.
            options = self.convert_to_native_format(**options)
        stock(self, *values, **options)
        saved = options.get("tokenizer_object")
        if saved is None and options.get("tokenizer_file"):
            saved = sys.modules["tokenizers"].Tokenizer.from_file(str(options["tokenizer_file"]))
        if saved is not None:
            _restore(self, saved, options)
        else:
            _restore_defaults(self, options)

    return initialize


def _restore(tokenizer: Any, saved: Any, given: dict[str, Any]) -> None:
    """Restore the settings of tokenizer.json, except those that version 4 also overrode."""
    backend, chosen = tokenizer.backend_tokenizer, tokenizer.init_kwargs
    # A multilingual tokenizer made its post-processor from the language in version 4 as well.
    if not hasattr(tokenizer, "set_src_lang_special_tokens"):
        backend.post_processor = saved.post_processor
    if "tokenize_chinese_chars" in chosen and _kind(backend.normalizer) == "BertNormalizer":
        backend.normalizer.lowercase = chosen["do_lower_case"]
        backend.normalizer.strip_accents = chosen["strip_accents"]
        if _family(_kind(tokenizer)) not in ("LayoutLMv2", "MPNet", "Splinter"):
            backend.normalizer.handle_chinese_chars = chosen["tokenize_chinese_chars"]
    # Where a class now defaults to true, version 4 left the file's value alone.
    adds_space = given.get("add_prefix_space", chosen.get("add_prefix_space") and None)
    if adds_space is not None and _kind(backend.pre_tokenizer) == "ByteLevel":
        backend.pre_tokenizer.add_prefix_space = adds_space
    if "trim_offsets" in chosen and _kind(backend.post_processor) == "RobertaProcessing":
        backend.post_processor.add_prefix_space = bool(adds_space)
        backend.post_processor.trim_offsets = chosen["trim_offsets"]


def _restore_defaults(tokenizer: Any, given: dict[str, Any]) -> None:
    """For a tokenizer that was saved as a bare vocabulary, such as vocab.txt."""
    if "tokenize_chinese_chars" in tokenizer.init_kwargs:
        tokenizer.clean_up_tokenization_spaces = given.get("clean_up_tokenization_spaces", True)
    is_bare = isinstance(given.get("mask_token", ""), str) and tokenizer.mask_token
    if is_bare and _family(_kind(tokenizer)) in _MASK_TOOK_SPACE:
        mask = sys.modules["tokenizers"].AddedToken(tokenizer.mask_token, lstrip=True, special=True)
        tokenizer.add_tokens([mask])


def _apply(tokenizer: Any, stated: dict[str, Any]) -> None:
    """Apply the settings of tokenizer_config.json that version 5 ignores."""
    tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output = True
    if "backend" in stated:  # Version 5 saved it, and keeps all else in tokenizer.json.
        return
    # `AutoTokenizer` now uses the generic class for some tokenizers whose config names another.
    family = _family(_kind(tokenizer)) or _family(stated.get("tokenizer_class") or "PreTrained")
    if family == "Llama" and "padding_side" not in tokenizer.init_kwargs:
        tokenizer.padding_side = "left"
    if family in _ADDS_BOS:
        tokenizer.add_bos_token = stated.get("add_bos_token", _ADDS_BOS[family])
        tokenizer.add_eos_token = stated.get("add_eos_token", False)
    if family in _GAVE_TOKEN_TYPES and "model_input_names" not in stated:
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]


def _kind(value: Any) -> str:
    return type(value).__name__


def _family(class_name: str) -> str:
    return class_name.partition("Tokenizer")[0]
