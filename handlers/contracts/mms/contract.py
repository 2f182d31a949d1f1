import re
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract, Conventions
from ...planning.plan import Recipe
from ..container import entry, variables
from ..container.recipes import FORM_PACKAGES, container_recipe
from . import ENVELOPE, RAW_BODY, faults, manifest

_SERVER_PACKAGES = {"ts": "torchserve", "mms": "multi-model-server"}
_TOOLKITS_OWN = re.compile(r"(.*/)?sagemaker_\w*(inference|container|toolkit)[./]")
_BUILT_IN_NEEDS = {
    "image_classifier": ["captum", "torchvision"],
    "image_segmenter": ["captum", "torchvision"],
    "object_detector": ["captum", "torchvision"],
    "text_classifier": ["captum", "torchtext"],
}
# Keys of model-config.yaml that change how often, or in how many processes, handle() is called.
_REFUSED = ("asyncCommunication", "continuousBatching", "parallelType", "sequenceBatching")


class MmsContract(Contract):
    name = "mms"
    order = 500
    keys = (ENVELOPE, RAW_BODY)
    overrides_image = True
    conventions = Conventions(markers=("MAR-INF/",), model_archives=(".mar",))

    def detect(self, archive: Archive) -> str | None:
        if (archive.root / manifest.PATH).is_file():
            return f"the archive has {manifest.PATH}"
        if archive.from_hub:
            return None
        # Ignore a toolkit's own handler service, which only runs the script's hooks.
        if (named := archive.env.get("SAGEMAKER_HANDLER")) and not _TOOLKITS_OWN.match(named):
            return "SAGEMAKER_HANDLER is set"
        script = entry.peek(archive)
        if script and not manifest.defines_handle(script):
            return None
        found = manifest.candidates(archive)
        return f"{found[0].name} has a handle(data, context)" if found else None

    def recipe(self, archive: Archive) -> Recipe:
        variables.refuse_for_servers(archive.env)
        point = manifest.entry_point(archive)
        recipe = container_recipe(archive, "mms.handler", point.file)
        described = manifest.read(archive)["model"]
        if name := described.get("requirementsFile"):
            if not (file := archive.root / Path(name).name).is_file():
                raise LoadError(f"The manifest's requirementsFile {name} is missing. Add it.")
            recipe.packages.requirements_file = archive.portable(file)
        imported = {*outline.of(point.file).imports, point.module.partition(".")[0]}
        servers = [package for module, package in _SERVER_PACKAGES.items() if module in imported]
        own, endpoints = _settings(archive), recipe.settings
        if ENVELOPE.of(archive) or "envelope" in own:
            servers = list({*servers, "torchserve"})
        if not point.file:
            servers += _BUILT_IN_NEEDS.get(point.module.rpartition(".")[2], [])
        if any(_TOOLKITS_OWN.match(f"{name}.") for name in imported):
            own.setdefault("raw_body", True)  # The toolkits turn the server's decoding off.
        batch = own.get("batch", {}) | endpoints.get("batch", {})
        recipe.settings = {**own, **endpoints, "batch": batch}
        recipe.registered_as = [str(described.get(k) or "") for k in ("modelName", "modelVersion")]
        recipe.packages.needed = ["pyyaml", *FORM_PACKAGES, *servers]
        recipe.report.hooks = [f"{point.module}:{point.function or 'handle'}"]
        recipe.report.problems += faults.of(archive, point)
        return recipe


def _settings(archive: Archive) -> dict[str, Any]:
    config = manifest.yaml_config(archive)
    if refused := [key for key in _REFUSED if config.get(key)]:
        raise LoadError(
            f"The model's config sets {refused[0]}, which rehost does not support. The handler "
            "must answer each request in one call of handle()."
        )
    batch = {"max_size": config.get("batchSize"), "max_wait_ms": config.get("maxBatchDelay")}
    found = {
        "batch": {key: value for key, value in batch.items() if value is not None},
        "timeout_s": config.get("responseTimeout"),
        "load_timeout_s": config.get("startupTimeout"),
        "workers": config.get("minWorkers"),
        "envelope": archive.env.get("TS_SERVICE_ENVELOPE", "").replace("kfserving", "kserve"),
    }
    found = {key: value for key, value in found.items() if value}
    for name in ("TS_DECODE_INPUT_REQUEST", "MMS_DECODE_INPUT_REQUEST"):
        if name in archive.env:
            found["raw_body"] = archive.env[name] != "true"
    return found


CONTRACT = MmsContract()
