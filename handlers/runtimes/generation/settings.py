"""What a model asks of its engine. The server reads these too, so that `check` can refuse them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ....configs import LoadError
from ...planning.plan import Recipe

ENGINE_VARIABLE, VLLM_VARIABLE = "REHOST_ENGINE", "REHOST_VLLM"
_DTYPES = ("float32", "float16", "bfloat16")
_OWN_ARGUMENTS = ("api_key", "config", "host", "model", "port", "served_model_name", "uds")


@dataclass(frozen=True)
class EngineSettings:
    dtype: str | None = None  # by default float32 on a CPU, and the checkpoint's on a GPU
    trust_remote_code: bool = False
    uses_generation_config: bool = True  # if false, only the special tokens that it names count
    processed_logprobs: bool = False  # taken after a request's penalties and sampling keys
    max_sequences: int | None = None  # how many texts run at once; `batch.max_size` overrides it
    max_total_tokens: int | None = None  # of one prompt and its new tokens
    # These two change no answer, and only vLLM reads them.
    max_prefill_tokens: int | None = None
    gpu_memory_share: float | None = None
    # Only vLLM honours these three.
    gpus: int = 1
    quantize: str | None = None
    vllm_arguments: Mapping[str, str] = field(default_factory=dict)  # as {"enforce_eager": "true"}
    # What the user called a field or one of `vllm_arguments`, as {"gpus": "SM_NUM_GPUS"}.
    names: Mapping[str, str] = field(default_factory=dict)

    def check(self, env: Mapping[str, str]) -> None:
        """Raises `LoadError` for what the chosen engine cannot honour."""
        if self.dtype not in (None, *_DTYPES):
            name = self.names.get("dtype", "dtype")
            raise LoadError(f"{name} is {self.dtype!r}. Use one of {', '.join(_DTYPES)}.")
        for name in self.vllm_arguments:
            if name.replace("-", "_") in _OWN_ARGUMENTS:
                raise LoadError(f"rehost sets {self.names.get(name, name)} for vLLM. Remove it.")
        asked = [*["gpus"] * (self.gpus > 1), *["quantize"] * bool(self.quantize)]
        asked += self.vllm_arguments
        if not uses_vllm(env) and asked:
            raise LoadError(
                f"Only vLLM can honour {', '.join(self.names.get(each, each) for each in asked)}, "
                "and this model runs on transformers' engine. Remove that, or on a GPU set "
                f"{ENGINE_VARIABLE}=vllm in `env`."
            )

    def add_to(self, recipe: Recipe, env: Mapping[str, str]) -> None:
        """Checks the settings, and gives the recipe what the engine needs."""
        self.check(env)
        recipe.packages.needed += ["torch", "transformers", "jinja2"]
        recipe.packages.needed += ["psutil"] if uses_vllm(env) else []
        # transformers 4 would import a TensorFlow that is installed for other models, and fail.
        recipe.variables |= {} if "USE_TF" in env else {"USE_TORCH": "1"}
        # Several workers would each hold the weights, and split texts that could share one batch.
        recipe.settings.setdefault("workers", 1)
        recipe.report.worker_per_core = False


def refuse_quantized(config: Mapping[str, object], env: Mapping[str, str]) -> None:
    if "quantization_config" in config and not uses_vllm(env):
        raise LoadError(
            "config.json has a quantization_config, which needs vLLM. Serve the unquantized "
            f"model, or on a GPU set {ENGINE_VARIABLE}=vllm in `env`."
        )


def uses_vllm(env: Mapping[str, str]) -> bool:
    if (chosen := env.get(ENGINE_VARIABLE) or "transformers") not in ("transformers", "vllm"):
        raise LoadError(f"{ENGINE_VARIABLE} is {chosen!r}. Use transformers or vllm.")
    return chosen == "vllm"
