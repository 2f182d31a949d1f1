from collections.abc import Iterator

from ....configs import ConfigError, LoadError
from ....configs.errors import Unsupported
from ...planning.archive import Archive
from ...planning.detection.contract import Contract, Conventions
from ...planning.libraries import images
from ...planning.plan import Recipe
from ..container import entry, variables
from ..container.recipes import container_recipe
from . import (
    ALGORITHMS,
    CHOICES,
    DISTANCES,
    FACTORIZATION,
    KNN,
    LINEAR,
    TIES,
    choice,
    how_to_choose,
    saved,
)

_WORKAROUNDS = {
    "blazingtext": "Its .bin file is fastText's: remove `image`, and give a `script` that uses it.",
    "image-classification": "Its files are an MXNet checkpoint: set `image` to an mxnet-inference "
    "one, and give a `script` that resizes pictures as your training did.",
}
_AUTOPILOT = "selects outputs for Autopilot, which rehost cannot do for this algorithm. Remove it."


class BuiltInContract(Contract):
    name = "built-in"
    # Detect before MXNet: users often unzip a Linear Learner's MXNet checkpoint beside its model
    # file.
    order = 650
    conventions = Conventions(markers=("model_algo-1",), public_variables=tuple(CHOICES))

    def detect(self, archive: Archive) -> str | None:
        found = saved.paths(archive.root)
        if not found or entry.find(archive):
            return None
        return f"{found[0].name} is from one of SageMaker's built-in algorithms"

    def recipe(self, archive: Archive) -> Recipe:
        named = self._algorithm_of_image(archive)
        model = saved.read(archive.root)
        if named and named != model.algorithm:
            raise LoadError(
                f"The image is {named}, but {model.path.name} is a model of {model.algorithm}. "
                f"Correct `source`, or set `image: {model.algorithm}:1`."
            )
        if archive.script and "SAGEMAKER_SUBMIT_DIRECTORY" not in archive.env:
            raise ConfigError(
                "args.script: a built-in algorithm runs no script. Remove it, or remove `image` "
                "and `contract` to serve the model with it."
            )
        variables.refuse(archive.env, {"SAGEMAKER_INFERENCE_OUTPUT": _AUTOPILOT})
        recipe = container_recipe(archive, "built_in.handler", None)
        recipe.files.read_only = True
        recipe.packages.requirements_file = None
        recipe.packages.needed = ["protobuf"]
        recipe.packages.why_servers = "rehost computes a built-in algorithm's answers itself"
        recipe.report.warnings = list(_warnings(archive, model))
        return recipe

    def _algorithm_of_image(self, archive: Archive) -> str | None:
        image = images.read(archive.options.image or "", contract_is_named=True)
        if image.contract != self.name:
            return None
        if (name := image.name.partition(":")[0]) not in ALGORITHMS:
            raise Unsupported(
                f"args.image: {image.name} is a built-in algorithm whose code is closed, and that "
                f"rehost does not serve. {_WORKAROUNDS.get(name, saved.USE_A_SCRIPT)}"
            )
        return name


def _warnings(archive: Archive, model: saved.Saved) -> Iterator[str]:
    if script := entry.peek(archive):
        yield (
            f"{script.name} is not used, as in the container. To use it, remove `image` and "
            "`contract`."
        )
    kind, loss = model.predictor_type, model.settings.get("loss_type")
    if (
        model.algorithm == KNN
        or (model.algorithm, kind) == (FACTORIZATION, saved.BINARY)
        or ((model.algorithm, kind) == (LINEAR, saved.REGRESSOR) and loss != "squared_loss")
    ):
        yield (
            f"The answers of this {model.algorithm} {kind} follow AWS's manual, and have had "
            "little or no check against SageMaker's. Compare them with `rehost replay`."
        )
    if model.algorithm != KNN:
        return
    if not choice(archive.env, TIES) and kind == saved.CLASSIFIER and int(model.settings["k"]) > 1:
        yield f"A request with a tied vote will be refused. {how_to_choose(TIES)}"
    if not choice(archive.env, DISTANCES):
        yield f"A request with verbose=true will be refused. {how_to_choose(DISTANCES)}"


CONTRACT = BuiltInContract()
