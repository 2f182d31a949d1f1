"""Refuses families of models that rehost does not serve, before a contract misreads them."""

from ....configs.errors import ConfigError
from ..archive import Archive
from . import registry

_COMMAND = "To run its own server, install that on the nodes and set `command`."
# For the files that identify each family: its name, and what the user can do.
_FAMILIES = {
    ("model-settings.json",): ("a model for MLServer", _COMMAND),
    ("bento.yaml", "bentoml.yml"): ("a BentoML service", _COMMAND),
    ("bundle.json",): ("a Spark ML bundle", _COMMAND),
    ("model_algo[-_]1-*.params", "image-classification-symbol.json"): (
        "a built-in algorithm's network, such as Image Classification's or DeepAR's",
        "If a script of yours reads its files, give that as `script`.",
    ),
}


def is_at_top(archive: Archive) -> bool:
    patterns = (pattern for patterns in _FAMILIES for pattern in patterns if "/" not in pattern)
    return any(any(archive.root.glob(pattern)) for pattern in patterns)


def refuse_unknown(archive: Archive) -> None:
    """Checks an archive whose settings name no contract. One with a script is not refused."""
    signs = (
        (path, family, way_out)
        for patterns, (family, way_out) in _FAMILIES.items()
        for pattern in patterns
        for path in archive.root.glob(pattern)
    )
    if archive.from_hub or not (sign := next(signs, None)):
        return
    find_script = registry.conventions().find_script
    if registry.detected(archive, in_any_image=True) or (find_script and find_script(archive)):
        return
    path, family, way_out = sign
    raise ConfigError(
        f"{path.relative_to(archive.root)} shows that this is {family}, which rehost does not "
        f"serve. {way_out}"
    )
