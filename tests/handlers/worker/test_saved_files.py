"""transformers 5 must read a model's files as transformers 4, the oracle here, read them."""

import json
import os
import shutil
import subprocess

import pytest
from rehost import sources
from rehost.configs import LoadError
from support import OFFLINE_PIP, close_to, local, tiny, write
from support.installs import python_with
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

TEXTS = ["I LOVED IT. Café 北京 don't , ok  12 <new> <mask>x", " a\n b"]
FAMILIES = [
    "Albert",
    "Bart",
    "Bert",
    "BigBird",
    "Camembert",
    "Deberta",
    "DebertaV2",
    "DistilBert",
    "Electra",
    "Funnel",
    "Gemma",
    "GPT2",
    "GPTNeoX",
    "Llama",
    "Longformer",
    "MBart",
    "MPNet",
    "PreTrained",
    "Qwen2",
    "RemBert",
    "Roberta",
    "T5",
    "Whisper",
    "XLMRoberta",
    "XLNet",
]
READS = f"""
import glob, json, os, transformers
def shown(tokenizer):
    pair = tokenizer(*{TEXTS})
    return [dict(pair), tokenizer.decode(pair["input_ids"]), tokenizer.padding_side]
def model_fn(d): return d
def transform_fn(d, body, kind, accept):
    found = {{}}
    for folder in glob.glob(d + "/saved/*"):
        name = os.path.basename(folder)
        own = getattr(transformers, name.partition("-")[0] + "TokenizerFast")
        found[name] = [shown(each.from_pretrained(folder)) for each in (transformers.AutoTokenizer, own)]
    saved = d + "/saved/"
    found["constructed"] = [
        shown(transformers.RobertaTokenizerFast(tokenizer_file=saved + "Roberta-words/tokenizer.json", mask_token=None)),
        shown(transformers.BertTokenizerFast(vocab_file=saved + "Bert-bare/vocab.txt")),
        shown(transformers.GPT2TokenizerFast.from_pretrained(saved + "GPT2-bytes", add_prefix_space=True)),
    ]
    return json.dumps(found)
"""


def trained(kind):
    """Every part of these differs from what most classes would build."""
    common = {"special_tokens": ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], "show_progress": False}
    if kind == "bytes":
        made, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**common)
        made.normalizer, made.decoder = normalizers.Lowercase(), decoders.ByteLevel()
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "words":
        made = Tokenizer(models.WordPiece(unk_token="<unk>"))
        made.normalizer = normalizers.BertNormalizer(handle_chinese_chars=False, lowercase=False)
        made.pre_tokenizer, made.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**common)
    else:
        made = Tokenizer(models.Unigram())
        made.normalizer, made.decoder = normalizers.NFD(), decoders.Metaspace()
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **common)
    made.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A <s> $B:1", [("<s>", 0), ("</s>", 2)]
    )
    made.train_from_iterator([*TEXTS, *map(str.lower, TEXTS)], trainer)
    made.add_tokens(["<new>"])
    return made


def test_every_part_of_a_saved_tokenizer_is_read_by_every_class(load, tmp_path):
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    for kind in ("bytes", "words", "pieces"):
        made = trained(kind)
        content = made.to_str()
        flags = {each.pop("id"): each for each in json.loads(content)["added_tokens"]}
        for family in FAMILIES:
            config = special | {
                "tokenizer_class": f"{family}TokenizerFast",
                "added_tokens_decoder": flags,
                "mask_token": "<mask>",
                "clean_up_tokenization_spaces": True,
            }
            files = {"tokenizer.json": content, "tokenizer_config.json": json.dumps(config)}
            write(tmp_path / f"saved/{family}-{kind}", files)
        if kind != "pieces":
            family = "Roberta" if kind == "bytes" else "Bert"
            config = json.dumps({"tokenizer_class": f"{family}Tokenizer", "unk_token": "<unk>"})
            made.model.save(
                str(write(tmp_path / f"saved/{family}-bare", {"tokenizer_config.json": config}))
            )
    with open(tmp_path / "saved/Bert-bare/vocab.txt", "a") as file:
        file.write("[UNK]\n[SEP]\n[PAD]\n[CLS]\n[MASK]\n")
    write(tmp_path, {"inference.py": READS})
    code = "from inference import *; print(transform_fn('.', 0, 0, 0))"
    python = python_with(["transformers==4.51.3"], OFFLINE_PIP)
    only_torch = os.environ | {"USE_TORCH": "1"}
    expected = json.loads(
        subprocess.check_output([python, "-c", code], cwd=tmp_path, env=only_torch)
    )
    found = load(tmp_path)("1").json
    assert len(expected) == 3 * len(FAMILIES) + 3
    assert [name for name in expected if found[name] != expected[name]] == []


def edited(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_tokenizer_that_lowers_case_does_so_for_every_caller(load, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = tiny.encoder(tmp_path, "roberta", "AutoModelForSequenceClassification")
    config = json.dumps({"tokenizer_class": "RobertaTokenizer"})
    write(folder, {"tokenizer.json": trained("bytes").to_str(), "tokenizer_config.json": config})
    texts = ["I LOVED IT.", "i loved it.", "café ok"]
    upper, lower, other = load(folder)({"inputs": texts}).json
    assert upper == lower != other
    embeds = load(folder, env={"HF_TASK": "feature-extraction"})
    vectors = [e["embedding"] for e in embeds({"input": texts}, path="/v1/embeddings").json["data"]]
    assert vectors[0] == close_to(vectors[1])
    assert SentenceTransformer(str(folder)).encode(texts).tolist() == close_to(vectors)
    # An endpoint whose image had transformers 5 did drop the normalizer.
    image = "huggingface-pytorch-inference:2.6.0-transformers5.5.3-cpu-py312"
    upper, lower, _ = load(folder, image=image, libraries="server")({"inputs": texts}).json
    assert upper != lower
    load(folder)  # Later tests share this process, and want the repairs on.


@pytest.mark.parametrize(
    "setting",
    [
        {"position_embedding_type": "relative_key"},
        {"position_embedding_type": "relative_key_query"},
        {"pruned_heads": {"0": [1]}},
        {"tie_encoder_decoder": True},
    ],
)
def test_a_setting_that_transformers_5_ignores_is_refused(load, tmp_path, setting):
    folder = tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification")
    edited(folder / "config.json", **setting)
    message = f"config.json sets {min(setting)}, which transformers 5 ignores. Set `image`"
    assert message in local.planned(folder).plan.recipe.report.problems[0]
    with pytest.raises(LoadError, match=message):
        load(folder)


def test_generation_settings_in_config_json_count_unless_another_file_disagrees(load, tmp_path):
    folder = shutil.copytree(
        sources.fetch("hf://distilbert/distilgpt2", {}, 10**10), tmp_path / "m"
    )
    edited(folder / "config.json", max_length=5, task_specific_params=None)
    with pytest.raises(LoadError, match="disagree on max_length.*`image`"):
        load(folder)
    (folder / "generation_config.json").unlink()
    assert load(folder)({"inputs": "Hi there"}).json == [{"generated_text": "Hi there is a lot"}]


def test_an_image_processor_is_pillows_whether_or_not_the_script_could_have_a_fast_one(script):
    """The tests have no torchvision, so this shows only that both ways of loading still work."""
    code = """
from transformers import AutoImageProcessor
def model_fn(d): return [AutoImageProcessor.from_pretrained("microsoft/resnet-50", use_fast=on) for on in (None, True)]
def transform_fn(found, b, c, a): return [[type(each).__name__, each.crop_pct] for each in found]
"""
    assert script(code)("1").json == [["ConvNextImageProcessorPil", 0.875]] * 2
