import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from rehost.configs import ModelArgs
from rehost.handlers import acceleration
from rehost.handlers.acceleration.guard import checks, overriding
from rehost.handlers.planning.archive import Options
from support import close_to, image_bytes
from support.local import request

OPTIONS = Options.of(ModelArgs(source="x").model_dump())


def test_resnet_50_answers_together_as_the_stock_model_does_alone(load):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), np.uint8)
    images = [image_bytes(Image.fromarray(each).resize((320, 240))) for each in pixels]
    requests = [request(body, "image/png") for body in (*images, b"no image")]
    *expected, _ = load("hf://microsoft/resnet-50", accelerate=False).together(requests)
    model = load("hf://microsoft/resnet-50")
    assert "fused convolutions" in model.description["acceleration"]
    *found, refused = model.together(requests)
    assert [answer.json for answer in found] == close_to([answer.json for answer in expected])
    assert refused.status == 400


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
@torch.no_grad()
def test_several_images_and_a_model_changed_afterwards(layer_type):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1], layer_type=layer_type
    )
    torch.manual_seed(0)
    model = transformers.ResNetModel(config).eval()
    stock, images = overriding.stock_method(model, "forward"), torch.randn(2, 3, 224, 224)
    assert acceleration.accelerate(model, OPTIONS).notes == ["ResNetModel: fused convolutions"]
    for _ in range(2):
        assert torch.allclose(model(images)[0], stock(images)[0], atol=1e-4)
        model.embedder.embedder.normalization.running_mean.add_(1)
    assert len(model(images, output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize("size", [(1, 1), (31, 97), (225, 224), (384, 384)])
@torch.no_grad()
def test_resnet_50_takes_the_fast_path_at_any_size(fused, size, monkeypatch):
    monkeypatch.setattr(checks.Guard, "wants_check", lambda _: False)
    model, stock = fused
    image = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
    expected = stock(image.to(memory_format=torch.channels_last))
    with torch.profiler.profile() as profile:
        found = model(image.to(memory_format=torch.channels_last))
    assert not [event for event in profile.events() if "conv" in event.name]
    assert torch.allclose(found[0], expected[0], rtol=0, atol=1e-4)
    assert torch.allclose(found[1], expected[1], rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def fused():
    model = transformers.ResNetModel.from_pretrained("microsoft/resnet-50")
    stock = overriding.stock_method(model, "forward")
    acceleration.accelerate(model, OPTIONS)
    return model, stock
