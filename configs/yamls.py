"""Reads YAML so that text stays as it was typed: 1.10, 010 and NO, not 1.1, 8 and false."""

from __future__ import annotations

from typing import Any

import yaml

_RETYPED = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("bool", "int", "float", "timestamp"))
# The keys of `args` that hold text which YAML may take for something else.
_TEXTS = ("env", "command", "model", "pipeline", "targets")


class Loader(yaml.SafeLoader):
    """Loads a Serve config or a Cortex project's file."""

    def construct_document(self, node: Any) -> Any:
        return super().construct_document(_as_typed(node) if _entry(node, "applications") else node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        # This is a Cortex predictor. Keep only its own `env` as text, and not one inside `config`.
        if _entry(node, "path"):
            node.value = [(k, _as_typed(v, True) if k.value == "env" else v) for k, v in node.value]
        return super().construct_mapping(node, deep)


def _entry(node: Any, name: str) -> Any:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for key, value in pairs if key.value == name), None)


def _as_typed(node: Any, is_text: bool = False) -> Any:
    """Return a copy of the node in which the values under `_TEXTS` are tagged as strings.

    It is a copy because an alias may use the same node as a number elsewhere.
    """
    if isinstance(node, yaml.ScalarNode):
        tag = "tag:yaml.org,2002:str" if is_text and node.tag in _RETYPED else node.tag
        return yaml.ScalarNode(tag, node.value, node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_as_typed(each, is_text) for each in node.value])
    if (builder := _entry(node, "import_path")) and not str(builder.value).startswith("rehost."):
        return node
    pairs, seen = [], {}
    for key, value in node.value:
        if key.value != "<<" and seen.setdefault(str(key.value), value).value != value.value:
            problem = f"the key `{key.value}` is repeated, so its first value would be lost"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        pairs.append((_as_typed(key, True), _as_typed(value, is_text or key.value in _TEXTS)))
    return yaml.MappingNode(node.tag, pairs)
