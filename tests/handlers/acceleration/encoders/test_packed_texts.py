import pytest
import torch
import transformers
from rehost.handlers.acceleration.encoders import layouts, packed_forward, packed_texts
from rehost.handlers.batching.scheduler import map_batched

# The last holds the id of RoBERTa's padding, which shifts the positions after it.
TEXTS = [[3, 9, 4], [7], [8, 5, 6, 2, 9], [4, 1, 7]]


def installed(model_type):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=10, intermediate_size=32, initializer_range=0.3, **sizes
    )
    model, reasons = transformers.AutoModel.from_config(config).eval(), []
    with torch.no_grad():
        expected = [model(torch.tensor([ids]))[0][0] for ids in TEXTS]
    assert packed_texts.of(model) is None
    packed_forward.install(model, None, reasons.append)
    return packed_texts.of(model), expected, reasons


@pytest.mark.parametrize("model_type", layouts.LAYOUTS)
def test_each_text_gets_the_stock_states(model_type):
    packed, expected, reasons = installed(model_type)
    for first_only in (False, True):
        found = map_batched(lambda ids: packed(ids, [0] * len(ids), first_only), TEXTS)  # noqa: B023
        wanted = [each[:1] if first_only else each for each in expected]
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert reasons == []


def test_a_spot_check_that_differs_brings_back_the_stock_model():
    packed, expected, reasons = installed("bert")
    layers = packed._layers
    packed._layers = lambda *given: layers(*given) + 1
    found = [packed(ids, [0] * len(ids), False) for ids in TEXTS]
    torch.testing.assert_close(found, expected)
    assert len(reasons) == 1
