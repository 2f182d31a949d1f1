"""Converts records and resources to stored documents and back, keeping secrets separate."""

import json
from typing import Any, get_args

from pydantic import ValidationError

from ...configs import ModelArgs
from ...handlers.planning.detection import registry
from .records import Key, Kind, Record
from .resources import Resource, ResourceKey, ResourceKind

_FOLDERS: dict[Kind, str] = {"model": "models", "endpoint": "endpoints"}
# An empty marker document beside a record means that the Serve config does not control that name.
# The marker can be seen even when the record cannot be read.
_MARKED = "-changed"
_RESOURCE_FOLDERS: dict[str, ResourceKind] = {f"sagemaker-{k}s": k for k in get_args(ResourceKind)}


def key_of(key: Key) -> str:
    return f"{_FOLDERS[key[0]]}/{key[1]}"


def mark_of(key: Key) -> str:
    return f"{_FOLDERS[key[0]]}{_MARKED}/{key[1]}"


def parse_key(document_key: str) -> tuple[Key, bool] | None:
    """Return the key of a document's record, and whether the document is that record's marker."""
    folder, _, name = document_key.partition("/")
    for kind, own in _FOLDERS.items():
        if folder.removesuffix(_MARKED) == own:
            return (kind, name), folder != own
    return None


def to_document(record: Record, keeps_secrets: bool) -> dict[str, Any]:
    document, secrets = record.model_dump(mode="json"), {}
    for revision in document["revisions"]:
        if private := take_private(revision["entry"]):
            if keeps_secrets:
                secrets[revision["id"]] = json.dumps(private)
            else:
                revision["lacks_secrets"] = True
    return document | ({"secrets": secrets} if secrets else {})


def from_document(key: Key, document: dict[str, Any]) -> Record:
    """Parse a record. Raises `ValueError`, with none of the document's values in its message."""
    fields = {name: value for name, value in document.items() if name not in ("version", "secrets")}
    try:
        record = Record.model_validate(fields)
        for revision in record.revisions:
            _put_back(
                revision.entry, json.loads(document.get("secrets", {}).get(revision.id, "{}"))
            )
    except ValidationError as error:
        raise _without_values(error) from None
    except (AttributeError, TypeError, ValueError):
        raise ValueError("its secrets do not fit its revisions") from None
    if (record.kind, record.name) != key:
        raise ValueError(f"it describes the {record.kind} {record.name!r}")
    if record.serving_number is not None and not record.serving:
        raise ValueError(f"it lacks its serving revision, {record.serving_number}")
    return record


def key_of_resource(key: ResourceKey) -> str:
    return f"sagemaker-{key[0]}s/{key[1]}"


def parse_resource_key(document_key: str) -> ResourceKey | None:
    folder, _, name = document_key.partition("/")
    return (_RESOURCE_FOLDERS[folder], name) if folder in _RESOURCE_FOLDERS else None


def of_resource(resource: Resource) -> dict[str, Any]:
    document = resource.model_dump(mode="json")
    if resource.is_secret:
        document["secrets"] = {key: json.dumps(document.pop(key)) for key in ("request", "state")}
    return document


def to_resource(key: ResourceKey, document: dict[str, Any]) -> Resource:
    """Parse a resource. Raises `ValueError`, with none of the document's values in its message."""
    fields = dict(document)
    try:
        fields |= {name: json.loads(text) for name, text in fields.pop("secrets", {}).items()}
        resource = Resource.model_validate(fields)
    except ValidationError as error:
        raise _without_values(error) from None
    except (AttributeError, TypeError, ValueError):
        raise ValueError("its secrets are damaged") from None
    if (resource.kind, resource.name) != key:
        raise ValueError(f"it describes the {resource.kind} {resource.name!r}")
    return resource


def _without_values(error: ValidationError) -> ValueError:
    first = error.errors()[0]
    return ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")


def take_private(entry: dict[str, Any]) -> dict[str, Any]:
    """Remove whatever may hold a secret from a model's entry, and return the removed parts."""
    private = {key: entry.pop(key) for key in ("runtime_env", "deployments") if entry.get(key)}
    args, of_args = entry.get("args", {}), {}
    # An unknown key may be a misspelt `env`.
    for key in args.keys() - ModelArgs.model_fields.keys():
        of_args[key] = args.pop(key)
    if args.get("command"):
        of_args["command"] = args.pop("command")
    if "@" in str(args.get("requirements")):  # An index's address may have a password.
        of_args["requirements"] = args.pop("requirements")
    if isinstance(env := args.get("env"), dict):
        public = registry.conventions().public_variables
        names = [name for name in env if name not in public and not _is_secret_reference(env[name])]
        of_args |= {"env": {name: env.pop(name) for name in names}} if names else {}
    elif env:
        of_args["env"] = args.pop("env")
    return private | ({"args": of_args} if of_args else {})


def _is_secret_reference(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"from_env", "from_file"})


def _put_back(entry: dict[str, Any], private: dict[str, Any]) -> None:
    for key, value in private.items():
        if key in entry:
            _put_back(entry[key], value)
        else:
            entry[key] = value
