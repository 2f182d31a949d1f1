"""Drives transformers' continuous batching one step at a time, on the caller's thread.

transformers' own loop would run in a thread and choose tokens without seeds or penalties. Here its
engine only schedules the texts and pages their caches. Each text's `generate` call picks the token.
"""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .products import Products

_PAGE_TOKENS = 32
# A longer prompt is prefilled over several steps, so that the other texts keep generating.
_STEP_TOKENS = 512


def pages(tokens: int) -> int:
    """How many pages a text of this length needs, with room for its next token."""
    return math.ceil((tokens + 1) / _PAGE_TOKENS)


class PagedBatch:
    def __init__(
        self, model: Any, max_texts: int, page_count: int, products: Products | None
    ) -> None:
        settings = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=page_count,
            max_batch_tokens=_STEP_TOKENS + max_texts,
            max_requests_per_batch=max_texts,
            safety_margin=0,  # The caller admits only what fits.
            # The engine would match blocks by its own tokens, not by those that `generate` chose.
            allow_block_sharing=False,
            auto_switch_to_flash=False,  # Leave the model unchanged, so that `generate` works.
            use_async_batching=False,
            use_cuda_graph=False,
        )
        self._model, self._names = model, set[str]()
        self._mode = _Multiplying(products) if products else nullcontext()
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            self._manager = model.init_continuous_batching(greedy, settings)
            self._manager.warmup()

    def step(self, texts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the next token's scores for each text whose prompt has been fully prefilled.

        A text must have grown by one token since it last got scores. A text that is left out of
        `texts` is cancelled, and may come back only under another name.
        """
        manager, processor = self._manager, self._manager.batch_processor
        for name in self._names - texts.keys():
            manager.cancel_request(name)
        for name, ids in texts.items():
            state = processor.scheduler.active_requests.get(name)
            if name not in self._names:
                manager.add_request(ids.tolist(), name, max_new_tokens=2**30)
            elif state and state.generated_tokens:
                state.tokens_to_process = [int(ids[-1])]
        self._names = set(texts)
        if not processor.prepare_next_batch():
            raise RuntimeError("The engine scheduled none of its texts.")
        buffers = processor.inputs_and_outputs
        names = [each.state.request_id for each in buffers.requests_in_batch if each.has_new_token]
        inputs = dict(buffers.get_model_kwargs())
        with self._mode:
            output = self._model(**inputs, logits_to_keep=inputs["logits_indices"])
        logits = output.logits[0].float()
        processor.update_batch()
        # The output queue only ever holds failed texts. A NaN in one text would spread to all.
        if not (manager.output_router.output_queue.empty() and logits.max().isfinite()):
            raise RuntimeError("The engine failed a text.")
        return dict(zip(names, logits.split(1), strict=False))


class _Multiplying(TorchFunctionMode):
    """Inside this context, the model's linear layers use `products`."""

    def __init__(self, products: Products) -> None:
        super().__init__()
        self._products = products

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs and args[1] in self._products:
            return self._products(*args)
        if func is torch.addmm and not kwargs and args[2] in self._products:
            return self._products(args[1], args[2], args[0])  # GPT-2's Conv1D calls this.
        return func(*args, **kwargs or {})
