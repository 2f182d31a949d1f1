from typing import Any

from ....configs import Address
from ...planning.archive import MODEL, Archive
from ...planning.detection.contract import Contract, Conventions
from ...planning.plan import Files, Packages, Recipe, Report
from ..container import entry, hub
from ..container.variables import refuse
from . import settings

# No other container reads these variables, so any of them identifies a TEI model.
_OWN_VARIABLES = (
    "AUTO_TRUNCATE", "DEFAULT_PROMPT", "DEFAULT_PROMPT_NAME", "DENSE_PATH", "MAX_BATCH_REQUESTS",
    "MAX_BATCH_TOKENS", "POOLING",
)  # fmt: skip
_LIMITS = ("MAX_CLIENT_BATCH_SIZE", "MAX_CONCURRENT_REQUESTS", "PAYLOAD_LIMIT")
_REFUSED = {
    "API_KEY": "is not read. Remove it, and give callers one of rehost's keys.",
    "AIP_PREDICT_ROUTE": "is for Vertex AI, whose routes rehost does not give. Remove it.",
}


class TeiContract(Contract):
    name = "tei"
    order = 880
    conventions = Conventions(
        markers=("config.json",),
        public_variables=(
            *(name for name in _OWN_VARIABLES if name != "DEFAULT_PROMPT"),
            *_LIMITS,
            *("DTYPE", "SERVED_MODEL_NAME", "TASK"),
        ),
        read_addresses=(hub.addresses,),
    )

    def detect(self, archive: Archive) -> str | None:
        variable = next((name for name in _OWN_VARIABLES if name in archive.env), None)
        has_model = archive.env.get("HF_MODEL_ID") or "model_type" in hub.config(archive.root)
        if variable and has_model and not _is_for_the_toolkit(archive):
            return f"{variable} is set"
        return None

    def advice(self, archive: Archive) -> str | None:
        """Suggest TEI for an embedding model: Hugging Face's toolkit would answer differently."""
        options, names = archive.options, hub.config(archive.root).get("architectures")
        is_bare = isinstance(names, list) and all(str(name).endswith("Model") for name in names)
        if options.image or options.contract or not (archive.root / "1_Pooling").is_dir():
            return None
        if not is_bare or _is_for_the_toolkit(archive) or self.detect(archive):
            return None
        return "If TEI served this embedding model, set its `image`, or `contract: tei`."

    def recipe(self, archive: Archive) -> Recipe:
        env, name = archive.env, archive.env.get("HF_MODEL_ID")
        refuse(env, _REFUSED)
        is_unpinned = archive.from_hub and not Address(archive.options.source).revision
        if (is_unpinned or hub.is_repository(archive, name)) and "HF_MODEL_REVISION" not in env:
            refuse(env, {"REVISION": "is not read. Rename it HF_MODEL_REVISION."})
        found = settings.of(archive, hub.local(archive, name))
        # One worker is enough, because its batches use all the cores.
        given: dict[str, Any] = {
            "workers": 1,
            "max_body_mb": settings.positive(env, "PAYLOAD_LIMIT", 2000000) / 2**20,
        }
        if "MAX_CONCURRENT_REQUESTS" in env:
            given["max_queue"] = settings.positive(env, "MAX_CONCURRENT_REQUESTS", 1)
        if "MAX_BATCH_REQUESTS" in env:
            given["batch"] = {"max_size": settings.positive(env, "MAX_BATCH_REQUESTS", 1)}
        warnings = [
            f"This release of TEI does not read {unread}, so neither does rehost."
            for unread in sorted(env.keys() - found.release.reads(env).keys())
        ]
        if script := archive.script or entry.peek(archive):
            warnings.append(f"TEI runs no script, so {script.name} is not used.")
        return Recipe(
            loader="tei.handler",
            fixed_paths={entry.MODEL_DIR: f"{MODEL}/."},
            settings=given | hub.pinned(archive, name),
            variables={"USE_TORCH": "1"},
            files=Files(read_only=True),
            packages=Packages(
                needed=["torch", "transformers"],
                why_servers="TEI is not a Python program",
            ),
            report=Report(task=found.kind, warnings=warnings),
        )


def _is_for_the_toolkit(archive: Archive) -> bool:
    has_code = archive.script or any((archive.root / name).is_file() for name in hub.SCRIPTS)
    return bool(archive.env.get("HF_TASK") or has_code or entry.peek(archive))


CONTRACT = TeiContract()
