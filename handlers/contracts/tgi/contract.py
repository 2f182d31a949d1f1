from ....configs import ConfigError
from ...planning.archive import MODEL, Archive
from ...planning.detection.contract import Contract, Conventions
from ...planning.plan import Recipe
from ...runtimes.generation.settings import ENGINE_VARIABLE, VLLM_VARIABLE
from ..container import entry, hub, language_models
from ..container.variables import outside_script, whole_number
from . import files, launcher
from .releases import EXAMPLE, Release

# No other server reads these variables, so any of them identifies a TGI model.
_DETECTING_VARIABLES = (
    "MAX_INPUT_LENGTH",
    "MAX_INPUT_TOKENS",
    "MAX_TOTAL_TOKENS",
    "MESSAGES_API_ENABLED",
)
_DEFAULT_PAYLOAD_LIMIT = 2**21


class TgiContract(Contract):
    name = "tgi"
    order = 890
    conventions = Conventions(
        public_variables=(*launcher.READ, ENGINE_VARIABLE, VLLM_VARIABLE),
        read_addresses=(hub.addresses,),
    )

    def detect(self, archive: Archive) -> str | None:
        variable = next(filter(archive.env.get, _DETECTING_VARIABLES), None)
        has_model = archive.env.get("HF_MODEL_ID") or hub.config(archive.root)
        # A script may use a variable of the same name for its own purposes.
        has_script = (
            archive.script or any(archive.root.glob("code/*.py")) or archive.with_suffix(".py")
        )
        return f"{variable} is set" if variable and has_model and not has_script else None

    def recipe(self, archive: Archive) -> Recipe:
        env, release = archive.env, Release(archive.image_version)
        name, gpus = env.get("HF_MODEL_ID"), archive.options.every_key["gpus"] or 0
        language_models.refuse_accelerator_image(archive, EXAMPLE)
        if archive.script and not outside_script(env):
            raise ConfigError("args.script: TGI runs no script. Remove it, or change `image`.")
        is_on_hub = archive.from_hub or hub.is_repository(archive, name)
        if is_on_hub and env.get("REVISION") and not env.get("HF_MODEL_REVISION"):
            raise ConfigError("args.env.REVISION is not read. Rename it HF_MODEL_REVISION.")
        folder = hub.local(archive, name)
        hub.require_weights(
            folder,
            "Point `source` or HF_MODEL_ID at what save_pretrained wrote. For a Medusa speculator, "
            "name its base model.",
        )
        language_models.refuse_unservable(
            folder, env, "To run TGI itself, install it on the nodes and set `command`."
        )
        files.listed_end_ids(folder, release)
        limits = launcher.limits(env, hub.config(folder), release)
        launcher.flag(env, "MESSAGES_API_ENABLED")

        recipe = Recipe(
            "tgi.handler", {entry.MODEL_DIR: f"{MODEL}/."}, settings=hub.pinned(archive, name)
        )
        recipe.settings["max_body_mb"] = (
            whole_number(env, "PAYLOAD_LIMIT", _DEFAULT_PAYLOAD_LIMIT) / 2**20
        )
        launcher.engine_settings(env, gpus, limits.max_total_tokens).add_to(recipe, env)
        recipe.packages.why_servers = "TGI is not a Python program"
        recipe.files.read_only = not launcher.trusts_remote_code(env)
        recipe.report.task = "text-generation"
        if not release.is_known:
            recipe.report.warnings.append(
                "No `image` names a release of TGI that rehost knows. Replies are laid out as by "
                "the latest, and a request on whose tokens the releases differ is refused, such as "
                f"one with no max_new_tokens. Set `image` to the endpoint's, such as {EXAMPLE}."
            )
        recipe.report.warnings += language_models.device_warnings(archive, "TGI")
        return recipe


CONTRACT = TgiContract()
