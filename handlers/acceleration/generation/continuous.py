"""Continuous batching: concurrent `generate` calls share each decoding step.

A step reads all the weights, whether it serves one text or ten. `generate` still prepares each
call's logits processors and stopping criteria, and only its loop is replaced.
"""

import itertools
import logging
import math
import threading
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ...batching import scheduler
from ..guard import checks, overriding
from ..suitability import OnDisabled, Unsuited
from . import calls, paged, products, stepping

log = logging.getLogger("rehost")

_MAX_TEXTS = 32
# Without flash attention, each text's step reads the whole batch's cache.
_MAX_CACHED_TOKENS = 32768
_LEAST_CACHE_BYTES = 256 << 20
_SHAREABLE = calls.FOR_ONE_SEQUENCE | {
    "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "bad_words_ids", "sequence_bias",
    "suppress_tokens", "begin_suppress_tokens", "exponential_decay_length_penalty",
    "renormalize_logits", "remove_invalid_values",
}  # fmt: skip


def install(model: Any, max_rows: int | None, on_disabled: OnDisabled) -> tuple[str, str]:
    calls.require_stock_generate(model)
    if (attention := model.config._attn_implementation) != "sdpa":
        raise Unsuited(f"its attention is {attention}, and continuous batching needs sdpa")
    batch = _Batch(model, max_rows or _MAX_TEXTS, checks.Guard(model, on_disabled))
    overriding.override(model, "generate", _Generate(model, batch))
    texts = batch.step.max_rows
    note = "continuous batching" + (", on ONNX Runtime" if batch.products else "")
    return note, f"batched: up to {texts} texts join and leave between tokens"


class _Verdict(Enum):
    WAIT = "the text is still being read, or the cache has no room for it yet"
    ALONE = "the text takes this step by itself"


class _Text:
    """A text that is being generated. It can take a step by itself, exactly as `generate` does."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        self._model, self._prompt_length = model, ids.shape[1]
        self.ids = ids
        self.name: str | None = None  # its request id in the batching engine
        self.may_share = True
        self.cache: Any = None
        self._cached = 0

    @property
    def is_caught_up(self) -> bool:
        return self.ids.shape[1] <= max(self._cached + 1, self._prompt_length)

    def logits_alone(self) -> Tensor:
        """Compute the next token's logits without batching.

        Steps that the text took in the batch are replayed one token at a time, because a single
        pass over several tokens would round differently.
        """
        while True:
            end = max(self._cached + 1, self._prompt_length)
            inputs = self._model.prepare_inputs_for_generation(
                self.ids[:, :end],
                next_sequence_length=end - self._cached,
                cache=self.cache,
                use_cache=True,
                logits_to_keep=1,
            )
            found = self._model(**inputs)
            self.cache, self._cached = found.cache, end
            if end == self.ids.shape[1]:
                return found.logits[:, -1].float()
            stepping.take_turn()


class _Batch:
    """Admits texts to the engine in their order of arrival, as far as its cache holds them."""

    def __init__(self, model: Any, max_texts: int, guard: checks.Guard) -> None:
        self._model, self.guard = model, guard
        self.step = scheduler.BatchedCall(self._step, max_texts, is_step=True)
        self._engine: paged.PagedBatch | None = None  # created, with its cache, at the first step
        self._names, self._admitted = map(str, itertools.count()), set[str | None]()
        config = model.config
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("dynamic", "longrope"):
            raise Unsuited("its positions depend on the longest text that it reads")
        self._longest = config.max_position_embeddings  # Past this length a step fails.
        self.products = products.install(model, guard)
        self._is_quicker_for_one = bool(self.products and self.products.is_quicker_on(1))
        wanted = min(max_texts * (self._longest + 1), _MAX_CACHED_TOKENS)
        self._pages = paged.pages(min(wanted, _cache_bytes(model) // self._probe()))
        guard.release()

    def _probe(self) -> int:
        """Compare two batched texts with `generate`. Return the cache's bytes per token."""
        model = self._model
        prompt = torch.arange(5, 45, device=model.device)[None, : self._longest - 2]
        engine = paged.PagedBatch(model, 2, 4, self.products)
        texts = {"long": prompt, "short": prompt[:, :3]}
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        options |= {"max_new_tokens": 2, "min_new_tokens": 2, "num_beams": 1, "pad_token_id": 0}
        stock = {
            name: model.generate(ids, attention_mask=torch.ones_like(ids), **options)
            for name, ids in texts.items()
        }
        alone = {name: _Text(model, ids) for name, ids in texts.items()}
        with torch.no_grad():
            for step in range(2):
                shared = engine.step({name: text.ids[0] for name, text in alone.items()})
                for name, text in alone.items():
                    for logits in (shared[name], text.logits_alone()):
                        calls.require_same_scores(logits, stock[name].logits[step], model.dtype)
                    text.ids = stock[name].sequences[:, : text.ids.shape[1] + 1]
        layers = alone["short"].cache.layers
        return sum(each.keys[:, :, 0].nbytes + each.values[:, :, 0].nbytes for each in layers)

    def _step(self, texts: list[_Text]) -> list[Tensor | _Verdict]:
        alone = {text for text in texts if not self._may_share(text)}
        sharing = [text for text in texts if text not in alone]
        if len(sharing) == 1 and sharing[0].is_caught_up and not self._is_quicker_for_one:
            alone.add(sharing.pop())
        needed = itertools.accumulate(paged.pages(text.ids.shape[1]) for text in sharing)
        admitted = sharing[: sum(total <= self._pages for total in needed)]
        for text in admitted:
            text.name = text.name if text.name in self._admitted else next(self._names)
        self._admitted = {text.name for text in admitted}
        scores: dict[Any, Tensor] = {}
        try:
            if admitted:
                scores = self._scores(admitted)
        except Exception as error:
            # Any of the texts may be the cause. Run unbatched, it will fail only its own request.
            log.warning("A step of %d texts failed. They go on alone.", len(texts), exc_info=error)
            self._engine, self._admitted = None, set()
            for text in admitted:
                text.may_share = False
        return [_Verdict.ALONE if t in alone else scores.get(t.name, _Verdict.WAIT) for t in texts]

    def _may_share(self, text: _Text) -> bool:
        length = text.ids.shape[1]
        fits = length < self._longest and paged.pages(length) <= self._pages
        return text.may_share and fits and not self.guard.is_off

    def _scores(self, texts: list[_Text]) -> dict[str, Tensor]:
        with torch.no_grad():
            if self._engine is None:
                self._engine = paged.PagedBatch(
                    self._model, self.step.max_rows, self._pages, self.products
                )
            return self._engine.step({str(text.name): text.ids[0] for text in texts})


class _Generate:
    def __init__(self, model: Any, batch: _Batch) -> None:
        self._model, self._batch = model, batch
        self._stock = overriding.stock_method(model, "generate")
        self._thread = threading.get_ident()

    def __call__(self, *values: Any, **named: Any) -> Any:
        if threading.get_ident() != self._thread or not scheduler.can_pause():
            return self._stock(*values, **named)
        is_shareable = False
        with suppress(Exception):  # If the call is invalid, the stock call below raises.
            is_shareable = self._is_shareable(values, dict(named))
        if is_shareable:
            streamer = named.pop("streamer", None)
            return self._stock(*values, **named, custom_generate=partial(self._loop, streamer))
        if stepping.draws_unseeded.get() and "stopping_criteria" not in named:
            stepping.take_turn()
            named["stopping_criteria"] = StoppingCriteriaList([stepping.between_tokens])
        return self._stock(*values, **named)

    def _is_shareable(self, values: tuple[Any, ...], named: dict[str, Any]) -> bool:
        processors = named.pop("logits_processor", None) or ()
        for name in ("stopping_criteria", "streamer"):
            named.pop(name, None)
        # A script may call `set_seed`, and other requests' sampling would then change its results.
        allowed = _SHAREABLE | {"do_sample"} if stepping.draws_unseeded.get() else _SHAREABLE
        call = calls.one_sequence(self._model, values, named, allowed, self._batch.guard)
        return bool(call) and all(hasattr(each, "rounding_gain") for each in processors)

    def _loop(
        self,
        streamer: Any,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **_: Any,
    ) -> Tensor:
        text, samples = _Text(model, input_ids), generation_config.do_sample
        criteria = [each for each in stopping_criteria if each is not stepping.between_tokens]
        # Near ties are common in half precision, and the user accepted that by setting `precision`.
        margin = 0 if samples or model.dtype != torch.float32 else calls.MIN_MARGIN
        margin *= math.prod(getattr(each, "rounding_gain", 1) for each in logits_processor)
        if streamer:
            streamer.put(input_ids.cpu())
        while True:
            scores = self._scores(text, logits_processor, margin)
            token = torch.multinomial(scores.softmax(1), 1) if samples else scores.argmax(1)[None]
            text.ids = torch.cat([text.ids, token], 1)
            if streamer:
                streamer.put(token[0].cpu())
            if StoppingCriteriaList(criteria)(text.ids, None):
                break
        if streamer:
            streamer.end()
        return text.ids

    def _scores(self, text: _Text, process: Any, margin: float) -> Tensor:
        guard, logits = self._batch.guard, _Verdict.WAIT
        while logits is _Verdict.WAIT:
            with checks.pausable():
                logits = self._batch.step(text)
        if isinstance(logits, _Verdict):
            return process(text.ids, text.logits_alone())
        if text.is_caught_up and self._model.dtype == torch.float32 and guard.wants_check():
            guard.agrees(logits, alone := text.logits_alone())
            return process(text.ids, alone)
        scores = process(text.ids, logits)
        if margin and not calls.margins(scores) >= margin:
            return process(text.ids, text.logits_alone())
        return scores


def _cache_bytes(model: Any) -> int:
    """Half of a GPU's free memory, or on a CPU half of what the weights take."""
    if model.device.type == "cuda":
        return torch.cuda.mem_get_info(model.device)[0] // 2
    return max(sum(weight.nbytes for weight in model.parameters()) // 2, _LEAST_CACHE_BYTES)
