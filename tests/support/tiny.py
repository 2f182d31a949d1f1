"""Small models with random weights, saved as the real libraries save them."""

import json

import torch

from . import write


def _word_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")


def encoder(folder, model_type, head, **config):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "initializer_range": 0.2,
    }
    settings = transformers.AutoConfig.for_model(
        model_type, vocab_size=30522, pad_token_id=0, **sizes | config
    )
    settings.intermediate_size = settings.hidden_dim = 64
    getattr(transformers, head).from_config(settings).save_pretrained(folder)
    _word_tokenizer().save_pretrained(folder)
    return folder


def generator(folder, model_type):
    import transformers as t

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    own = {
        "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.3},
        "llama": {"intermediate_size": 32},
        "t5": {"decoder_start_token_id": 0, "num_decoder_layers": 1},
    }.get(model_type, {})
    config = t.AutoConfig.for_model(model_type, vocab_size=50257, **sizes | own)
    head = t.AutoModelForSeq2SeqLM if config.is_encoder_decoder else t.AutoModelForCausalLM
    head.from_config(config).save_pretrained(folder)
    t.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    return folder


def captioner(folder):
    import transformers as t

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = t.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        t.ViTConfig(image_size=16, patch_size=8, **sizes),
        t.BertConfig(initializer_range=1.0, **sizes),
    )
    model = t.VisionEncoderDecoderModel(config).eval()
    model.generation_config.update(decoder_start_token_id=101, pad_token_id=0)
    parts = model, t.ViTImageProcessor(size={"height": 16, "width": 16}), _word_tokenizer()
    for part in parts:
        part.save_pretrained(folder)
    return parts


def diffusion(folder):
    import diffusers as d
    import transformers as t

    vocabulary = json.dumps({"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2})
    words = write(folder / "words", {"vocab.json": vocabulary, "merges.txt": "#version: 0.2\n"})
    text = t.CLIPTextConfig(
        vocab_size=3,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=0,
        eos_token_id=1,
    )
    unet = d.UNet2DConditionModel(
        sample_size=8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, cross_attention_dim=8,
        attention_head_dim=2, down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
    )  # fmt: skip
    d.StableDiffusionPipeline(
        vae=d.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2),
        text_encoder=t.CLIPTextModel(text),
        tokenizer=t.CLIPTokenizer.from_pretrained(words, model_max_length=8),
        unet=unet,
        scheduler=d.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "model")
    return folder / "model"
