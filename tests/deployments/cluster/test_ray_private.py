"""Fails, naming the member, if a new Ray has changed what ray_private.py reads. No cluster starts.

The members are taken from that file's text, so a new use is checked with no change here.
"""

import ast
import inspect
import pkgutil
import re
from contextlib import suppress

import pytest
import ray
from support import REPOSITORY

TREE = ast.parse((REPOSITORY / "deployments/cluster/ray_private.py").read_text())
CLIENT = "ray.serve._private.client.ServeControllerClient"
CONTROLLER = "ray.serve._private.controller.ServeController"
# What the file's variables, attributes and calls hold, by their last name.
HOLDS = {
    "_get_global_client": CLIENT,
    "serve_start": CLIENT,
    "_controller": CONTROLLER,
    "http_config": "ray.serve.config.HTTPOptions",
    "global_worker": "ray._private.worker.Worker",
    "core_worker": "ray._raylet.CoreWorker",
    "get_job_config": "ray.core.generated.common_pb2.JobConfig",
    "LongPollClient": "ray.serve._private.long_poll.LongPollClient",
    "_connect_and_get_accessor": "ray._raylet.GlobalStateAccessor",
}
# Members that the file reaches through a callback or a key, where its text does not name the class.
UNNAMED = {
    "ray.serve._private.common.DeploymentTargetInfo": ["running_replicas"],
    "ray.serve._private.common.RunningReplicaInfo": ["replica_metadata", "replica_id"],
    "ray.serve._private.common.DeploymentID": ["name", "app_name"],
    "ray.serve.schema.ServeInstanceDetails": ["applications"],
    "ray.serve._private.common.ReplicaID": ["unique_id", "deployment_id"],
    "ray.core.generated.common_pb2.Address": ["worker_id", "node_id"],
    "ray.core.generated.gcs_pb2.ActorTableData": [
        "name",
        "pid",
        "job_id",
        "address",
        "start_time",
        "state",
        "DEAD",
    ],
}
IMPORTED = {"ray": "ray"} | {
    alias.asname or alias.name: f"{node.module}.{alias.name}"
    for node in ast.walk(TREE)
    if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "ray"
    for alias in node.names
}


def path_of(node, variables):
    """The dotted path, within Ray, of what this expression names."""
    match node:
        case ast.Name(name):
            return variables.get(name) or IMPORTED.get(name)
        case ast.Attribute(owner, "remote"):  # It passes its arguments to the actor's method.
            return path_of(owner, variables)
        case ast.Attribute(owner, name) if found := type_of(owner, variables):
            return f"{found}.{name}"


def type_of(node, variables):
    is_call = isinstance(node, ast.Call)
    path = path_of(node.func if is_call else node, variables)
    return path and HOLDS.get(path.rpartition(".")[2], None if is_call else path)


def uses():
    """Each member's path, with a call of it or None."""
    yield from ((path, None) for path in IMPORTED.values())
    yield from ((f"{owner}.{name}", None) for owner, names in UNNAMED.items() for name in names)
    for statement in TREE.body:
        variables = {}
        for node in ast.walk(statement):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    variables[name] = type_of(value, variables)
        for node in ast.walk(statement):
            call = node if isinstance(node, ast.Call) else None
            if path := path_of(call.func if call else node, variables):
                yield path, call


def problem(path, call):
    try:
        member = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None if is_field(*path.rsplit(".", 1)) else f"{path} is gone"
    try:
        with suppress(ValueError):  # Compiled code may not tell its signature.
            if call:
                is_method = path.rpartition(".")[0] in HOLDS.values() and not inspect.ismethod(
                    member
                )
                arguments = [None] * (len(call.args) + is_method)
                named = {each.arg: None for each in call.keywords if each.arg}
                inspect.signature(member).bind(*arguments, **named)
    except TypeError as error:
        return f"{path} cannot be called as in line {call.lineno}: {error}"


def is_field(owner, name):
    """Whether instances have it, though their class does not."""
    with suppress(ImportError, AttributeError, TypeError):
        found = pkgutil.resolve_name(owner)
        if hasattr(found, "DESCRIPTOR"):
            return name in found.DESCRIPTOR.fields_by_name
        source = "".join(map(inspect.getsource, found.__mro__[:-1]))
        # Ray sets some members of its Worker from outside the class.
        outside = f"{found.__name__.lower()}.{name} =" in inspect.getsource(
            inspect.getmodule(found)
        )
        return outside or re.search(rf"(?m)(^    |self\.){name}(:| =)", source)


def problems():
    return sorted({found for use in uses() if (found := problem(*use))})


def test_ray_has_every_member_that_is_read():
    assert problems() == [], f"Adapt deployments/cluster/ray_private.py to Ray {ray.__version__}."


def test_no_private_member_escapes_the_check():
    names = {node.attr for node in ast.walk(TREE) if isinstance(node, ast.Attribute)}
    checked = {path.rpartition(".")[2] for path, _ in uses()}
    missed = {name for name in names - checked if name.startswith("_")}
    assert missed == set(), "Add the owners of these to HOLDS."


@pytest.mark.parametrize(
    "path", [f"{CONTROLLER}._all_running_replicas", "ray.experimental.internal_kv._internal_kv_put"]
)
def test_a_changed_member_is_named(path, monkeypatch):
    monkeypatch.setattr(path, lambda: None)
    assert any(each.startswith(f"{path} cannot be called") for each in problems())
    monkeypatch.delattr(path)
    assert f"{path} is gone" in problems()
