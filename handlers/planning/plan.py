"""How a model is to be served, as plain data. It is made once, and a worker gets it as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Files:
    """How workers see the model's files."""

    left_out: list[str] = field(default_factory=list)  # as lines of a .gitignore
    read_only: bool = False  # none of the user's code runs, so workers may share the cache's files
    keeps_tmp_content: bool = True  # whether the files that its code names in /tmp stay visible


@dataclass
class Packages:
    """What is installed and imported for the model, besides the packages of its image."""

    needed: list[str] = field(default_factory=list)  # the contract's needs, installed if missing
    requirements_file: str | None = None
    # Requirements that the archive records elsewhere.
    recorded: list[str] = field(default_factory=list)
    # Pins that the original server installed over the archive's. They apply even without `auto`.
    overrides: list[str] = field(default_factory=list)
    project: str | None = None  # a folder to install with the requirements, as `pip install .` does
    replaced: list[str] = field(default_factory=list)  # requirements whose job rehost does itself
    preload: list[str] = field(default_factory=list)  # what the default hooks import
    # Why the model runs on the server's libraries whatever its image and its files say, if it does.
    why_servers: str | None = None


@dataclass
class Report:
    """What `rehost check` shows, and writes into a config."""

    name: str | None = None
    route_prefix: str | None = None
    is_asynchronous: bool = False  # its callers get an id at `route_prefix`, and poll with it
    worker_per_core: bool = False  # whether the original server ran one worker for each core
    task: str | None = None
    hooks: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why loading will fail
    warnings: list[str] = field(default_factory=list)


@dataclass
class Recipe:
    """How a contract serves an archive. The contract fills it in, and nothing changes it later.

    Its paths are in the form that `Archive.portable` gives.
    """

    loader: str  # the module below `contracts` whose `load` builds the handler
    fixed_paths: dict[str, str]  # folders of the original server, which scripts hard-code
    script: str | None = None
    other_scripts: Sequence[str] = ()  # further scripts that the loader imports, also checked
    settings: dict[str, Any] = field(default_factory=dict)  # defaults for the keys of `args`
    variables: dict[str, str] = field(default_factory=dict)  # defaults for the environment
    registered_as: Sequence[str] = ()  # the name and version that the original server gave it
    # The models that it serves by these names on Open Inference's routes, which start with /v2.
    inference_names: Sequence[str] = ()
    parsed: dict[str, Any] = field(default_factory=dict)  # what planning parsed, for the loader
    has_execution_parameters: bool = False  # its code may choose a batch transform's settings
    runs_jobs: bool = False  # if so, the model's resources apply to each job's workers
    files: Files = field(default_factory=Files)
    packages: Packages = field(default_factory=Packages)
    report: Report = field(default_factory=Report)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Recipe:
        groups = {"files": Files, "packages": Packages, "report": Report}
        return cls(**{**data, **{name: group(**data[name]) for name, group in groups.items()}})


@dataclass(frozen=True)
class Libraries:
    """What a model's image and files say of its packages. A version may end in `.*`."""

    reason: str
    pickled: Sequence[str] = ()  # the modules that its pickles name, in full
    # The library versions that saved the model's files, which it will run on.
    releases: Mapping[str, str] = field(default_factory=dict)
    checks_release: bool = False  # whether an estimator that another release saved is refused
    # The library versions that the model's image and pins name.
    written_for: Mapping[str, str] = field(default_factory=dict)
    python: str | None = None  # the image's, if the model runs on the image's libraries
    held: Sequence[str] = ()  # the image's packages to install, beside the contract's
    cuda: str | None = None  # the image's build of torch for a GPU


@dataclass(frozen=True)
class Plan:
    given: Mapping[str, Any]  # the model's `args`
    settings: Mapping[str, Any]  # `given`, with the unset keys filled in from the archive
    version: str  # the source's version, followed by "+" and that of any outside script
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
        recipe, libraries = Recipe.from_json(data["recipe"]), Libraries(**data["libraries"])
        return cls(**{**data, "recipe": recipe, "libraries": libraries})
