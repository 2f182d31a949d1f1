"""What a contract tells the loader. Only `load` may run the model's code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..configs import ModelArgs
from ..sources import layout
from ..sources.workspace import Workspace
from .interface import Handler
from .jobs import Jobs
from .metrics import Metrics


@dataclass(frozen=True)
class Archive:
    """A fetched model."""

    args: ModelArgs
    env: Mapping[str, str]
    root: Path
    script: Path | None = None  # a file or folder of code kept outside the archive
    named_file: str | None = None  # the file in `root` that `source` names, if it names one
    origin: Path | None = None  # what `root` is a private copy of, once it is one

    @property
    def from_hub(self) -> bool:
        return self.args.source.startswith("hf://")

    @property
    def max_bytes(self) -> int:
        return int(self.args.max_unpacked_gb * 1e9)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """The files at the top level with one of these endings."""
        return [p for p in layout.entries(self.root) if p.name.endswith(suffixes) and p.is_file()]


@dataclass(frozen=True)
class Placement:
    """Where a copy of a model runs."""

    name: str
    threads: int
    gpu: bool = False  # an assigned GPU is always device 0, since no other is visible
    metrics: Metrics = field(default_factory=Metrics)
    jobs: Jobs | None = None  # for a model that takes long jobs
    job: dict[str, Any] | None = None  # the `Job.spec`, in one of a job's workers

    @property
    def device(self) -> str:
        return "cuda:0" if self.gpu else "cpu"


class Contract(ABC):
    name: str
    fixed_path: str  # where the original server put the model, which scripts hard-code
    replaced_packages: tuple[str, ...] = ()  # left out of the model's requirements
    private_tmp = False  # `/tmp` in the model's code means a folder of its own

    @abstractmethod
    def detect(self, archive: Archive) -> str | None:
        """Why the archive follows this contract, or None."""

    @abstractmethod
    def script(self, archive: Archive) -> Path | None:
        """The file that `load` will import. Raises `LoadError` rather than overlook one."""

    @abstractmethod
    def load(self, archive: Archive, placement: Placement, workspace: Workspace) -> Handler:
        """Builds the handler. The archive is now a private copy, and the working directory."""

    def check(self, archive: Archive) -> dict[str, Any]:
        """Facts that reading the archive gives. Raises `LoadError` for what cannot be served.

        The server acts on `warnings` and `runs_jobs`, and the command on `name` and `route_prefix`.
        """
        return {}

    def configure(self, archive: Archive) -> ModelArgs:
        """The model's settings, with the archive's own filling what the user left unset."""
        return archive.args

    def runtime(self, archive: Archive) -> tuple[str, str] | None:
        """An optional module that the model needs, and the command that installs it."""
        return None

    def parts(self, archive: Archive) -> list[dict[str, Any]]:
        """If the archive holds several models, the settings that pick each."""
        return []

    def leaves_out(self, archive: Archive) -> Callable[[str], bool]:
        """Tells by a file's relative path whether it stays out of the private copy."""
        return lambda relative: False

    def requirements_file(self, archive: Archive) -> Path | None:
        return None

    def prepare_imports(self) -> None:  # noqa: B027
        """Registers stand-ins and repairs. Runs for every contract: any script may need them."""
