"""The engine in this process: the model's own `generate`, read a token at a time.

Where the model has the fast path of `acceleration/generation`, those calls share their steps.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from ....configs import LoadError
from ... import acceleration
from ...acceleration.generation.stepping import as_it_is_made, between_tokens, take_turn
from ...acceleration.speedup import Speedup
from ...acceleration.suitability import has_transformers_5
from ...batching.scheduler import never_pause_again
from ...errors import RequestError
from ...worker.placement import LoadInputs
from .engine import Engine, GenerationRequest, Token
from .sampling import Sampler
from .settings import EngineSettings

_USUAL = EngineSettings()
_NO_TOKEN = 2**30
_SPECIAL_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"
# These settings are turned off: the engine finds stop strings itself, and reads one token per step,
# whereas speculative decoding would produce several.
_TURNED_OFF = "stop_strings", "prompt_lookup_num_tokens", "assistant_early_exit"
_ROWS_AT_ONCE = 64  # rows of a prompt's logits, each as long as the vocabulary


class TransformersEngine(Engine):
    def __init__(
        self, model: Any, tokenizer: Any, speedup: Speedup, settings: EngineSettings = _USUAL
    ) -> None:
        generation_config = getattr(model, "generation_config", None) or model.config
        super().__init__(tokenizer, model.config, generation_config, settings.max_total_tokens)
        self.model, self._speedup, self._settings = model, speedup, settings
        # Only continuous batching takes calls that are read token by token, as these are.
        batching = (
            speedup.batching if has_transformers_5() and not self.is_encoder_decoder else None
        )
        self.batching = batching or "not batched: texts take turns, a token at a time"

    @classmethod
    def load(cls, given: LoadInputs, model_dir: Path, settings: EngineSettings) -> Engine:
        transformers.utils.logging.disable_progress_bar()
        trust: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(model_dir, **trust)
        kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        options = given.archive.options
        is_kept = given.placement.gpu or options.precision == "checkpoint"
        dtype = settings.dtype or ("auto" if is_kept else "float32")
        key = "dtype" if has_transformers_5() else "torch_dtype"
        model, found = getattr(transformers, kind).from_pretrained(
            model_dir, output_loading_info=True, **{key: getattr(torch, dtype, dtype)}, **trust
        )
        if missing := sorted(found["missing_keys"]):
            raise LoadError(
                f"The weights lack {missing[0]}, which {type(model).__name__} would fill at "
                "random. Serve a model that was trained to generate text."
            )
        if not settings.uses_generation_config:
            special = {name: getattr(model.generation_config, name) for name in _SPECIAL_TOKENS}
            model.generation_config = transformers.GenerationConfig(**special)
        model = model.to(given.placement.device).eval()
        batch = replace(options.batch, max_size=options.batch.max_size or settings.max_sequences)
        speedup = acceleration.accelerate(model, replace(options, batch=batch))
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir, **trust)
        return cls(model, tokenizer, speedup, settings)

    def describe(self) -> dict[str, Any]:
        return {"engine": "transformers", **self._speedup.describe()}

    def generate(self, request: GenerationRequest) -> Generator[Token, None, None]:
        own = getattr(self.generation_config, "stop_strings", None) or ()
        stops = [*request.stops, *([own] if isinstance(own, str) else own)]
        return super().generate(replace(request, stops=stops))

    def _tokens(self, request: GenerationRequest) -> Generator[Token, None, None]:
        first_new = 1 if self.is_encoder_decoder else len(request.prompt)
        sampler = Sampler(
            request, first_new, self._ends(request), self._settings.processed_logprobs
        )
        is_set = (name for name in _TURNED_OFF if getattr(self.generation_config, name, None))
        options: dict[str, Any] = dict.fromkeys(is_set)
        if request.repetition_penalty is not None:
            options["repetition_penalty"] = 1.0
        if request.ignore_eos:
            options["eos_token_id"] = _NO_TOKEN
        if request.ignore_eos or self.generation_config.pad_token_id is None:
            options["pad_token_id"] = 0  # One text is never padded, but `generate` wants to know.

        def make(send: Callable[[Token], None]) -> None:
            def watch(made: Any, *_: Any, **__: Any) -> Any:
                send(sampler.token(int(made[0, -1])))
                return torch.tensor([False], device=made.device)

            ids = torch.tensor([request.prompt], device=self.model.device)
            made = self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=request.max_new_tokens,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=False,
                use_cache=True,
                logits_processor=transformers.LogitsProcessorList([sampler]),
                stopping_criteria=transformers.StoppingCriteriaList([watch, between_tokens]),
                **options,
            )
            # Normally the consumer has closed the generator at the last token. Old releases of
            # transformers do not show that token to `watch`, so it is sent here.
            if made.shape[1] - first_new == request.max_new_tokens:
                send(sampler.token(int(made[0, -1])))
            raise RequestError("The model's generation_config ended the text early.")

        take_turn()
        if _holds_a_texts_state(self.model):
            never_pause_again()
        return as_it_is_made(make)

    def _score(self, prompt: Sequence[int]) -> Sequence[float | None]:
        ids = torch.tensor([prompt], device=self.model.device)
        with torch.no_grad():
            logits = self.model(input_ids=ids, use_cache=False).logits[0, :-1]
        scores: list[float | None] = [None]
        for rows, chosen in zip(logits.split(_ROWS_AT_ONCE), ids[0, 1:].split(_ROWS_AT_ONCE)):
            scores += rows.float().log_softmax(1).gather(1, chosen[:, None])[:, 0].tolist()
        return scores


def _holds_a_texts_state(model: Any) -> bool:
    """Whether the model may keep state between steps, which another request would corrupt."""
    cache = getattr(getattr(model, "generation_config", None), "cache_implementation", None)
    if cache == "hybrid" and has_transformers_5():  # Gemma saves this, and version 5 ignores it.
        cache = None
    return (
        cache not in (None, "dynamic")
        or getattr(model, "_is_stateful", False)
        or hasattr(model.base_model, "rope_deltas")
        or not type(model).__module__.startswith("transformers.")
    )
