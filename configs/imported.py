"""What one name of the old server becomes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Imported:
    name: str
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # the `args` of each
    endpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        return "unsupported" if self.unsupported else "needs" if self.needs else "ready"


@dataclass
class Estate:
    entries: list[Imported]
    ingress: dict[str, Any] = field(default_factory=dict)  # its `args`, beside the endpoints
    port: int | None = None
    notes: list[str] = field(default_factory=list)
