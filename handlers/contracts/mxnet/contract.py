from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container import entry, offered, signatures
from ..container.recipes import script_recipe
from . import PACKAGE
from .checkpoint import require_checkpoint


class MxnetContract(Contract):
    name = "mxnet"
    order = 800

    def detect(self, archive: Archive) -> str | None:
        if archive.from_hub:
            return None
        script = entry.peek(archive)
        if script and "mxnet" in outline.of(script).imports:
            return f"{script.name} imports mxnet"
        files = archive.with_suffix("-symbol.json", ".params")
        return f"the archive holds {files[0].name}" if files else None

    def recipe(self, archive: Archive) -> Recipe:
        script = entry.find(archive)
        if not (script and outline.may_define(script, "model_fn")):
            require_checkpoint(archive)
        lacking = offered.problems(script, PACKAGE, ["utils"])
        pools = ("CPU_WORKER", "CPU_PRIORITY", "KVSTORE_REDUCTION")
        recipe = script_recipe(archive, "mxnet.handler")
        recipe.variables = {f"MXNET_{pool}_NTHREADS": "1" for pool in pools}
        recipe.packages.needed = ["mxnet==1.9.1"]
        recipe.report.problems += [*lacking, *signatures.problems(script)]
        return recipe


CONTRACT = MxnetContract()
