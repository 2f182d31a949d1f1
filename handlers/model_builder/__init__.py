"""Archives from the SageMaker SDK's ModelBuilder, served without the SDK."""

from pathlib import Path
from typing import Any

from ...configs import LoadError
from ...sources.workspace import Workspace
from ..contract import Archive, Placement
from ..interface import Handler
from ..sagemaker.contract import ContainerContract
from . import integrity

_TRITON = "model_repository/model/serve.pkl"


class ModelBuilderContract(ContainerContract):
    name = "model-builder"
    # The SDK adds itself with no upper bound, which gives a release that cannot read its pickle.
    replaced_packages = (
        *ContainerContract.replaced_packages,
        *("sagemaker", "sagemaker-core", "sagemaker-mlops", "sagemaker-serve", "sagemaker-train"),
    )

    def detect(self, archive: Archive) -> str | None:
        found = [name for name in (integrity.PICKLE, _TRITON) if (archive.root / name).is_file()]
        return f"the archive has {found[0]}" if found and not archive.from_hub else None

    def script(self, archive: Archive) -> Path | None:
        return None  # Its inference.py is the SDK's, and only unpickles serve.pkl.

    def check(self, archive: Archive) -> dict[str, Any]:
        if (archive.root / _TRITON).is_file():
            raise LoadError("This archive was built for Triton, which rehost does not replace.")
        if archive.script:
            raise LoadError("A ModelBuilder archive's code is in serve.pkl. Remove `script`.")
        integrity.verified_pickle(archive)
        warning = integrity.python_warning(archive)
        return {"warnings": [warning]} if warning else {}

    def load(self, archive: Archive, placement: Placement, workspace: Workspace) -> Handler:
        from .handler import BuilderHandler

        self.enter_container(archive, placement)
        return BuilderHandler(archive, workspace)


CONTRACT = ModelBuilderContract()
