from ....configs import LoadError
from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container import entry, variables
from ..sagemaker.contract import family_recipe
from .files import saved_model


class PyTorchContract(Contract):
    name = "pytorch"
    order = 1000

    def detect(self, archive: Archive) -> str | None:
        script = entry.peek(archive)
        signs = {"torch", "transformers", "sagemaker_pytorch_serving_container"}
        if script and (found := signs & outline.of(script).imports):
            return f"{script.name} imports {min(found)}"
        weights = archive.with_suffix(".pt", ".pth")
        return f"the archive holds {weights[0].name}" if weights else None

    def recipe(self, archive: Archive) -> Recipe:
        reason = "asks for Elastic Inference, which AWS has retired. Remove it."
        variables.refuse(archive.env, {"SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT": reason})
        script, problems = entry.find(archive), []
        try:
            if not (script and outline.may_define(script, "model_fn")):
                saved_model(archive.root)
        except LoadError as error:
            problems.append(str(error))
        return family_recipe(archive, "pytorch.defaults", ["torch"], problems)


CONTRACT = PyTorchContract()
