"""Checks what a stand-in does with each variable and member that its original has."""

import json

import pytest
from rehost.configs import LoadError

from . import local, write

SET, REFUSED, UNUSED = "sets", "is refused", "has no bearing"
_REPORTS = """
import importlib, json
def report(wanted):
    found = {}
    for name, members in wanted.items():
        module = importlib.import_module(name)
        for member in members:
            try:
                getattr(module, member)
            except AttributeError as error:
                found[f"{name}.{member}"] = str(error)
    return found
def model_fn(model_dir): pass
def transform_fn(model, body, content_type, accept): return report(json.loads(body))
"""


def check_variable(load, folder, files, name, row, **args):
    """A row is (SET, value, settings), (REFUSED, value) or (UNUSED, value, why)."""
    verdict, value, *rest = row
    source = write(folder, files)
    if verdict == REFUSED:
        with pytest.raises(LoadError, match=name):
            local.planned(source, env={name: value}, **args)
    elif verdict == SET:
        settings = local.planned(source, env={name: value}, **args).plan.settings
        flat = settings | settings["batch"]
        assert {key: flat[key] for key in rest[0]} == rest[0]
    else:
        usual = load(source, **args)([1, 2]).json
        assert load(source, env={name: value}, **args)([1, 2]).json == usual


def unsupported(script, wanted):
    """Which of {module: members} a script cannot use. Each must be refused by its name."""
    found = script(_REPORTS, contract="sagemaker")(json.dumps(wanted)).json
    for name, message in found.items():
        assert f"rehost does not support {name}." in message
    return set(found)


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}
