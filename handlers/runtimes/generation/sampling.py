"""Applies a request's penalties and sampling keys to each step's scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from ...errors import RequestError
from .engine import GenerationRequest, Token


class Sampler:
    """A logits processor whose output's argmax is the next token, both in greedy and in sampling.

    It has its own random generator, so concurrent requests do not affect a seeded one.
    """

    def __init__(
        self,
        request: GenerationRequest,
        first_new: int,
        ends: Sequence[int],
        reports_processed: bool,
    ) -> None:
        self._request, self._first_new, self._ends = request, first_new, list(ends)
        self._chance = torch.Generator()
        if request.seed is None:
            self._chance.seed()
        else:
            self._chance.manual_seed(request.seed % 2**64)
        # The factor by which this processor magnifies a batch's rounding error, or 0 if the text
        # need not be reproducible. The attribute also tells the fast path that the processor may be
        # called twice for one step, with the same result.
        self.rounding_gain = 1.0
        if request.temperature:
            self._temperature = min(max(request.temperature, 1e-30), 1e30)
            self.rounding_gain = 0 if request.seed is None else 1 / self._temperature
        self._noise: dict[int, Any] = {}  # the latest step's noise, by sequence length
        self._reported: Any = None
        self._reports_processed = reports_processed
        self._filters = _filters(request)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        raw, request = scores, self._request
        scores = self._penalised(input_ids, scores.to(torch.float32, copy=True))
        if not (best := scores.max()).isfinite():
            raise RequestError(
                "The model's scores are not finite. In half precision, try another dtype."
            )
        if request.temperature:
            # The best score becomes 0 first, so that no temperature can make one overflow.
            scores = (scores - best) / self._temperature
            for each in self._filters:
                scores = each(input_ids, scores)
        self._reported = scores if self._reports_processed else raw
        return scores + self._gumbel(input_ids.shape[1], scores) if request.temperature else scores

    def token(self, chosen: int) -> Token:
        """The token that the latest step took."""
        if not (self._request.logprobs or self._request.top_n):
            return Token(chosen)
        logprobs = self._reported[0].float().log_softmax(0)
        values, ids = logprobs.topk(min(self._request.top_n, len(logprobs)))
        pairs = zip(ids.tolist(), values.tolist())
        top = [Token(each, logprob=value) for each, value in pairs if value > -math.inf]
        return Token(chosen, logprob=float(logprobs[chosen]), top=top)

    def _penalised(self, ids: Any, scores: Any) -> Any:
        request, new = self._request, ids[0, self._first_new :]
        if request.logit_bias:
            bias = scores.new_tensor(list(request.logit_bias.values()))
            scores[0, list(request.logit_bias)] += bias
        if (penalty := request.repetition_penalty) not in (None, 1):
            seen = scores[0, ids[0]]
            scores[0, ids[0]] = torch.where(seen < 0, seen * penalty, seen / penalty).nan_to_num()
        if request.frequency_penalty or request.presence_penalty:
            seen, counts = new.unique(return_counts=True)
            scores[0, seen] -= counts * request.frequency_penalty + request.presence_penalty
        if len(new) < request.min_new_tokens:
            scores[0, self._ends] = -math.inf
        return scores

    def _gumbel(self, length: int, like: Any) -> Any:
        """With this noise added, the best score is a draw from the scores' softmax."""
        if length not in self._noise:
            uniform = torch.rand(like.shape, generator=self._chance, dtype=torch.float64)
            self._noise = {length: -(-uniform.clamp_(min=1e-300).log_()).log_().to(like)}
        return self._noise[length]


def _filters(request: GenerationRequest) -> list[Any]:
    """Return the request's sampling filters, in the order in which `generate` applies them."""
    wanted = [
        ("TopKLogitsWarper", request.top_k, (request.top_k or 0) > 0),
        ("TopPLogitsWarper", request.top_p, request.top_p < 1),
        ("MinPLogitsWarper", request.min_p, request.min_p > 0),
        ("TypicalLogitsWarper", request.typical_p, request.typical_p < 1),
    ]
    return [getattr(transformers, name)(value) for name, value, is_on in wanted if is_on]
