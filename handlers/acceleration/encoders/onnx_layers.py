"""An encoder's layers as one ONNX graph over packed tokens, for a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor

from ..graphs.sessions import Sessions
from .attention import biases
from .layouts import Parts, PositionBias

_ACTIVATIONS = {
    "GELUActivation": "Gelu",
    "NewGELUActivation": 'Gelu <approximate = "tanh">',
    "ReLU": "Relu",
}

# `wanted` indexes the tokens whose final output is needed, and `visible` the unmasked tokens. An
# attention mask in place of `visible` would need memory quadratic in the sequence length. A single
# sequence takes a branch with no loop over sequences. Both branches share the weights.
_GRAPH = """
encoder (
    float[tokens, {width}] x0, int64[rows] lengths,
    int64[outputs] wanted, int64[rows] wanted_lengths,
    int64[keys] visible, int64[rows] visible_lengths{bias_inputs}
) => (float[outputs, {width}] hidden) {{
    first = Constant <value_ints = [0]> ()
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    count = Size (lengths)
    is_alone = Equal (count, one)
    hidden = If (is_alone) <
        then_branch = alone () => (float[outputs, {width}] x{depth}) {{ {alone} }},
        else_branch = several () => (float[outputs, {width}] x{depth}) {{ {several} }}
    >
}}
"""
# Each @ becomes the layer's number.
_ATTENTION = """
    in@ = {pick} ({source}{wanted})
    from@ = Gather ({source}, visible)
    q@ = Gemm <transB = 1> (in@, query_weight@, query_bias@)
    k@ = Gemm <transB = 1> (from@, key_weight@, key_bias@)
    v@ = Gemm <transB = 1> (from@, value_weight@, value_bias@)
    qb@ = Unsqueeze (q@, first)
    kb@ = Unsqueeze (k@, first)
    vb@ = Unsqueeze (v@, first)
    {over}
    attended@ = Squeeze (batched@, first)
    merged@ = Gemm <transB = 1> (attended@, merge_weight@, merge_bias@)
"""
_OVER_ONE = """
    i@ = Identity (zero)
    {pick_bias}
    batched@ = com.microsoft.MultiHeadAttention <num_heads = {heads}> (qb@, kb@, vb@{bias})
"""
# SequenceMap would be shorter, but some releases of ONNX Runtime cannot load it once they saved it.
_OVER_EACH = """
    qs@ = SplitToSequence <axis = 1> (qb@, {query_lengths})
    ks@ = SplitToSequence <axis = 1> (kb@, visible_lengths)
    vs@ = SplitToSequence <axis = 1> (vb@, visible_lengths)
    none@ = SequenceEmpty <dtype = 1> ()
    pieces@ = Loop (count, "", none@) <body = attend@ (
        int64 i@, bool going@, seq(float[]) earlier@
    ) => (bool goes_on@, seq(float[]) later@) {{
        goes_on@ = Identity (going@)
        qi@ = SequenceAt (qs@, i@)
        ki@ = SequenceAt (ks@, i@)
        vi@ = SequenceAt (vs@, i@)
        {pick_bias}
        piece@ = com.microsoft.MultiHeadAttention <num_heads = {heads}> (qi@, ki@, vi@{bias})
        later@ = SequenceInsert (earlier@, piece@)
    }}>
    batched@ = ConcatFromSequence <axis = 1> (pieces@)
"""
# These fill the blanks above for a model with a position bias. {0} names the list of biases.
_WITH_BIAS = {"pick_bias": "bias@ = SequenceAt ({0}, i@)", "bias": ', "", "", bias@'}
_FEED_FORWARD = """
    wide@ = Gemm <transB = 1> (normal@, expand_weight@, expand_bias@)
    active@ = {activation} (wide@)
    narrow@ = Gemm <transB = 1> (active@, contract_weight@, contract_bias@)
"""
_NORM_LAST = """
    {attention}
    sum@ = Add (merged@, in@)
    normal@ = {attention_norm} (sum@, attention_norm_weight@, attention_norm_bias@)
    {feed_forward}
    total@ = Add (narrow@, normal@)
    x{next} = {output_norm} (total@, output_norm_weight@, output_norm_bias@)
"""
_NORM_FIRST = """
    seen@ = {attention_norm} (x@, attention_norm_weight@, attention_norm_bias@)
    {attention}
    kept@ = {pick} (x@{wanted})
    sum@ = Add (merged@, kept@)
    normal@ = {output_norm} (sum@, output_norm_weight@, output_norm_bias@)
    {feed_forward}
    x{next} = Add (narrow@, sum@)
"""


def suits(layers: Sequence[Parts]) -> bool:
    return all(
        parts.query.weight.dtype == torch.float32
        and parts.query.bias is not None
        and _operator_for(parts.activation)
        for parts in layers
    )


def _operator_for(activation: Any) -> str | None:
    return _ACTIVATIONS.get(type(activation).__name__)


class GraphLayers:
    def __init__(
        self,
        layers: Sequence[Parts],
        heads: int,
        bias: PositionBias | None = None,
        norm_first: bool = False,
    ) -> None:
        def branch(over: str) -> str:
            return "".join(
                _layer(
                    parts, number, number == len(layers) - 1, heads, norm_first, bool(bias), over
                )
                for number, parts in enumerate(layers)
            )

        text = _GRAPH.format(
            width=len(layers[0].query.bias),
            depth=len(layers),
            bias_inputs=", seq(float[]) biases, seq(float[]) wanted_biases" if bias else "",
            alone=branch(_OVER_ONE),
            several=branch(_OVER_EACH),
        )
        weights = {
            f"{role}_{kind}{number}": weight
            for number, parts in enumerate(layers)
            for role, part in parts._asdict().items()
            for kind, weight in (part.named_parameters() if role != "activation" else ())
        }
        self._run, self._bias = Sessions(text, weights), bias

    def __call__(
        self, tokens: Tensor, lengths: list[int], masks: Sequence[Tensor | None], first_only: bool
    ) -> Tensor:
        *starts, count = accumulate(lengths, initial=0)
        every = numpy.arange(count)
        visible = [
            every[start : start + length] if mask is None else start + mask.numpy().nonzero()[0]
            for start, length, mask in zip(starts, lengths, masks)
        ]
        inputs: dict[str, Any] = {
            "x0": tokens.numpy(),
            "lengths": numpy.array(lengths),
            "wanted": numpy.array(starts) if first_only else every,
            "wanted_lengths": numpy.array([1] * len(lengths) if first_only else lengths),
            "visible": numpy.concatenate(visible),
            "visible_lengths": numpy.array([len(each) for each in visible]),
        }
        if self._bias:
            own = [
                (each if mask is None else each[..., mask]).contiguous().numpy()
                for each, mask in zip(biases(self._bias, lengths), masks)
            ]
            inputs["biases"] = own
            inputs["wanted_biases"] = [each[:, :, :1].copy() for each in own] if first_only else own
        return self._run(inputs)


def _layer(
    parts: Parts,
    number: int,
    is_last: bool,
    heads: int,
    norm_first: bool,
    has_bias: bool,
    over: str,
) -> str:
    picking = {"pick": "Gather" if is_last else "Identity", "wanted": ", wanted" * is_last}
    listed = "wanted_biases" if is_last else "biases"
    attention = _ATTENTION.format(
        source="seen@" if norm_first else "x@",
        over=over.format(
            query_lengths="wanted_lengths" if is_last else "lengths",
            heads=heads,
            **{key: text.format(listed) * has_bias for key, text in _WITH_BIAS.items()},
        ),
        **picking,
    )
    text = (_NORM_FIRST if norm_first else _NORM_LAST).format(
        attention=attention,
        feed_forward=_FEED_FORWARD.format(activation=_operator_for(parts.activation)),
        attention_norm=f"LayerNormalization <epsilon = {parts.attention_norm.eps:e}>",
        output_norm=f"LayerNormalization <epsilon = {parts.output_norm.eps:e}>",
        next=number + 1,
        **picking,
    )
    return text.replace("@", str(number))
