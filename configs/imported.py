"""The result of importing another server's models and endpoints."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Imported:
    name: str
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # each model's `args`, by name
    endpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        return "unsupported" if self.unsupported else "needs" if self.needs else "ready"

    def unused_name(self, name: str) -> str:
        """Make `name` unique, since a container and a variant may have the same name."""
        while name in self.models or name in self.endpoints:
            name += "_"
        return name


@dataclass
class Inventory:
    """Everything that was found in one SageMaker account or TorchServe model store."""

    entries: list[Imported]
    # The ingress's `args`, other than `endpoints`.
    ingress: dict[str, Any] = field(default_factory=dict)
    port: int | None = None
    notes: list[str] = field(default_factory=list)
