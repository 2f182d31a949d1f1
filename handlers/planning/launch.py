"""Everything that a replica tells its workers: the plan, and the details of this node."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .plan import Plan

# Names a folder for files that the workers of one replica make once and all map.
SHARED_FOLDER_VARIABLE = "REHOST_SHARED_FOLDER"
# Names the server's interpreter, whose libraries a worker may lack.
SERVER_PYTHON_VARIABLE = "REHOST_SERVER_PYTHON"


@dataclass(frozen=True)
class Launch:
    plan: Plan
    name: str
    threads: int  # for each worker's math libraries
    gpus: int
    job: dict[str, Any] | None
    on_servers_python: bool

    cache: str  # the replica's cache folder, which a model's own variables do not change
    snapshot: str  # holds the model's files, of which each worker makes its own copy
    origin: str  # the folder that they came from
    outside_script: str | None  # as a path in the snapshot
    named_file: str | None
    stepped_into: Sequence[str]

    env: Mapping[str, str] = field(repr=False)
    secrets: Sequence[str] = field(repr=False)
    private_values: Sequence[str] = field(repr=False)

    overlaid: Sequence[str] = ()  # the parts of the snapshot that have too many files to copy
    written: Sequence[str] = ()  # see `Workspace`
    first_gpu: int = 0  # the place of this worker's own GPU among the replica's

    @property
    def gpu(self) -> bool:
        return self.gpus > 0

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Launch:
        return cls(**{**data, "plan": Plan.from_json(data["plan"])})

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The environment that a worker starts with."""
        return {
            # By default an idle math thread spins for milliseconds, on a core that others need.
            "GOMP_SPINCOUNT": "10000",
            "OPENBLAS_THREAD_TIMEOUT": "20",  # a power of two, in cycles
            "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime reports home by default.
            "MLFLOW_DISABLE_TELEMETRY": "true",  # So does MLflow.
            "MLFLOW_MODEL_CATALOG_URI": "",  # A traced model would fetch prices from GitHub.
            "USE_HUB_KERNELS": "NO",  # On a GPU, transformers would run code from the Hub.
            # TF32 keeps three digits, and which kernels use it depends on the size of the batch.
            "NVIDIA_TF32_OVERRIDE": "0",
            **self.plan.recipe.variables,
            **inherited,
            # Ray ties this to `num_cpus`, which is 0 for a model that may use every core.
            "OMP_NUM_THREADS": str(self.threads),
            **self.env,
            SERVER_PYTHON_VARIABLE: sys.executable,
            # Ray assigns devices. A variable copied from the old endpoint must not undo that.
            "CUDA_VISIBLE_DEVICES": inherited.get("CUDA_VISIBLE_DEVICES", "0") if self.gpu else "",
        }
