"""Decides how to call a script's hooks, by the same rules for source text and live functions."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from inspect import Parameter, Signature
from pathlib import Path

from ....configs import LoadError
from ...planning.detection import outline

ARGUMENTS = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "predict_batch_fn": ("items", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "body", "content_type", "accept"),
}


def context_place(name: str, signature: Signature, by_any_name: bool = False) -> str | bool:
    """Decide how a hook takes the context.

    Return the keyword to pass it by, True to pass it as the last positional argument, or False if
    the hook does not take it.
    """
    arguments = ARGUMENTS[name]
    is_only_extra = by_any_name and len(signature.parameters) == len(arguments) + 1
    for extra in list(signature.parameters.values())[len(arguments) :]:
        means_context = is_only_extra or extra.name.lower().rpartition("_")[2] in ("context", "ctx")
        is_named = extra.kind in (extra.POSITIONAL_OR_KEYWORD, extra.KEYWORD_ONLY)
        is_candidate = means_context and is_named and extra.default in (None, extra.empty)
        if is_candidate and _accepts(signature, arguments, [extra.name]):
            return extra.name
    if _accepts(signature, arguments):
        return False
    if _accepts(signature, (*arguments, "context")):
        return True
    raise LoadError(
        f"The script's {name}({', '.join(signature.parameters)}) cannot be called. It must take "
        f"({', '.join(arguments)}), and may add `context`."
    )


def not_plain(name: str) -> LoadError:
    return LoadError(f"The script's {name} must be a plain function, defined without `async`.")


def problems(script: Path | None) -> list[str]:
    """Return the errors in the hooks' signatures that the script's source makes certain."""
    found, tree = [], outline.parse_or_empty(script)
    for name in ARGUMENTS:
        try:
            if isinstance(node := definition(tree, name), ast.AsyncFunctionDef):
                raise not_plain(name)
            if node:
                context_place(name, _signature(node.args), by_any_name=True)
        except LoadError as error:
            found.append(str(error))
    return found


def definition(tree: ast.Module, name: str) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """The function of this name, unless a decorator or a later statement may replace it."""
    for node in reversed(tree.body):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            if node.name == name:
                return None if node.decorator_list else node
        elif any(word in ast.dump(node) for word in (f"'{name}'", "'*'")):
            return None
    return None


def _signature(args: ast.arguments) -> Signature:
    positional = [*args.posonlyargs, *args.args]
    required = len(positional) - len(args.defaults)
    found = [
        Parameter(
            each.arg,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if index < required else None,
        )
        for index, each in enumerate(positional)
    ]
    found += [Parameter(args.vararg.arg, Parameter.VAR_POSITIONAL)] if args.vararg else []
    found += [
        Parameter(each.arg, Parameter.KEYWORD_ONLY, default=None if default else Parameter.empty)
        for each, default in zip(args.kwonlyargs, args.kw_defaults)
    ]
    return Signature(found)


def _accepts(signature: Signature, values: Sequence[str], keywords: Sequence[str] = ()) -> bool:
    try:
        signature.bind(*values, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
