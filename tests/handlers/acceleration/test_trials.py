import itertools

import pytest
import torch
import transformers
from rehost.configs import ModelArgs
from rehost.handlers import acceleration
from rehost.handlers.acceleration import trials
from rehost.handlers.acceleration.graphs.sessions import Sessions
from rehost.handlers.planning.archive import Options

MODELS = {
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    ),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(
            hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
        )
    ),
}


def test_one_disturbed_trial_does_not_decide():
    stock_then_fast = [3, 50, 40, 2, 4, 1]
    readings = itertools.accumulate(each for took in stock_then_fast for each in (0, took))
    assert trials.gain(list, list, lambda: next(readings)) == 3


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_an_image_model_keeps_the_stock_path_where_the_graph_is_slower(kind, monkeypatch):
    model, image = MODELS[kind]().eval(), torch.randn(1, 3, 224, 224)
    expected, threads = model(image)[0], torch.get_num_threads()
    monkeypatch.setattr(trials, "gain", lambda *_: 0.8)
    speedup = acceleration.accelerate(model, Options.of(ModelArgs(source="x").model_dump()))
    assert speedup.notes[0].endswith("its fast path has 0.80 of the stock speed")
    assert (speedup.batching, torch.get_num_threads()) == (None, threads)
    monkeypatch.delattr(Sessions, "__call__")
    assert torch.allclose(model(image)[0], expected, rtol=0, atol=1e-6)
