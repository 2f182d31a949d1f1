"""A tiny Llama, whose tokenizer starts a text with <s> and a word with a space, as Llama's does."""

import json

WORDS = [
    *"the cat dog sat on a mat and ran far user assistant é , ?".split(),  # noqa: SIM905
    *(f"w{number}" for number in range(40)),
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n{{ m.role }} {{ m.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def image(version):
    return f"huggingface-pytorch-tgi-inference:2.1.1-tgi{version}-gpu-py310-cu121-ubuntu22.04"


def model(folder):
    import tokenizers
    import torch
    import transformers

    vocabulary = ["<unk>", "<s>", "</s>", ".\n", *(f"▁{word}" for word in WORDS)]
    ids = {token: number for number, token in enumerate(vocabulary)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    words.decoder = tokenizers.decoders.Metaspace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", bos_token="<s>", eos_token="</s>",
        chat_template=TEMPLATE, clean_up_tokenization_spaces=False,
    ).save_pretrained(folder)  # fmt: skip
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(ids), hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, max_position_embeddings=128, initializer_range=0.4,
    )  # fmt: skip
    made = transformers.LlamaForCausalLM(config)
    made.lm_head.weight.data[:3] = 0  # Greedy text has no special token, so it never ends early.
    made.save_pretrained(folder)
    return folder


class Reference:
    """The model's own `generate`."""

    def __init__(self, folder):
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def steps(self, prompt, count, **options):
        """The new ids, and each step's log probabilities after any penalty."""
        import torch

        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        made = self.model.generate(
            torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=count,
            output_scores=True, return_dict_in_generate=True, **options,
        )  # fmt: skip
        return made.sequences[0, len(ids) :].tolist(), [s[0].log_softmax(0) for s in made.scores]

    def tokens(self, prompt, count, **options):
        """The id, text and log probability of each."""
        word = self.tokenizer.convert_ids_to_tokens
        steps = zip(*self.steps(prompt, count, **options), strict=True)
        return [(each, word(each).replace("▁", " "), float(row[each])) for each, row in steps]

    def text(self, prompt, count, **options):
        return "".join(text for _, text, _ in self.tokens(prompt, count, **options))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def events(answer):
    assert (answer.status, answer.content_type) == (200, "text/event-stream")
    lines = [line.removeprefix("data:").strip() for line in answer.text.split("\n\n") if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]
