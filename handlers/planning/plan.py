"""How a model is to be served, as plain data. It is made once, and a worker gets it as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """What a contract makes of an archive. Its files are named as `Archive.portable` gives."""

    loader: str  # the module below `contracts` whose `load` builds the handler
    fixed_paths: Mapping[str, str]  # folders of the original server, which scripts hard-code
    script: str | None = None
    left_out: Sequence[str] = ()  # files that the model does not get, as lines of a .gitignore
    only_reads: bool = False  # none of the user's code runs, so it may share the cache's files
    keeps_tmp_content: bool = True  # whether what its code names in the machine's /tmp is there

    settings: Mapping[str, Any] = field(default_factory=dict)  # for the keys that are unset
    variables: Mapping[str, str] = field(default_factory=dict)  # for those that are unset
    worker_a_core: bool = False  # whether the original server ran that many
    registered_as: Sequence[str] = ()  # the name and version that its old server gave it
    states_parameters: bool = False  # whether its code may choose a batch transform's settings
    runs_jobs: bool = False  # its resources are then for each job's workers

    requirements_file: str | None = None
    project: str | None = None  # a folder to install with the requirements, as `pip install .` does
    replaced_packages: Sequence[str] = ()  # left out of the requirements: rehost does their job
    packages: Sequence[str] = ()  # what the contract needs, and is installed if missing
    preload: Sequence[str] = ()  # what its default hooks import; see `Plan.preload`

    # For the operator.
    name: str | None = None
    route_prefix: str | None = None
    is_asynchronous: bool = False  # its callers get an id at `route_prefix`, and ask again
    task: str | None = None
    hooks: Sequence[str] = ()
    problems: Sequence[str] = ()  # why loading will fail, which then says so itself
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Libraries:
    """What a model's image and files say of its packages. A version may end in `.*`."""

    reason: str
    pickled: Sequence[str] = ()  # the modules that its pickles name, in full
    releases: Mapping[str, str] = field(default_factory=dict)  # that saved its files, to run on
    checks_release: bool = False  # whether an estimator that another release saved is refused

    written_for: Mapping[str, str] = field(
        default_factory=dict
    )  # its image's versions, and its pins
    python: str | None = None  # the image's, if the model runs on the image's libraries
    held: Sequence[str] = ()  # the image's packages to install, beside the contract's
    cuda: str | None = None  # the image's build of torch for a GPU


@dataclass(frozen=True)
class Plan:
    given: Mapping[str, Any]  # the model's `args`
    settings: Mapping[str, Any]  # the same with every key, the unset ones filled from the archive
    version: str  # of the source, and after a plus sign of the outside script
    contract: str
    reason: str
    recipe: Recipe
    libraries: Libraries
    image_version: Sequence[int] = ()  # see `Archive.image_version`
    warnings: Sequence[str] = ()
    # Imported before workers are forked, so that they share it: "module" or "module:name".
    preload: Sequence[str] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Plan:
        parts = {"recipe": Recipe(**data["recipe"]), "libraries": Libraries(**data["libraries"])}
        return cls(**{**data, **parts})
