import pytest
import torch
import transformers
from support import lmi, tgi


class Reference:
    """The model's own `generate`."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def tokens(self, prompt, count, **options):
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        made = self.model.generate(
            torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=count,
            output_logits=True, return_dict_in_generate=True, **options,
        )  # fmt: skip
        new = made.sequences[0, len(ids) :].tolist()
        texts = [each.replace("▁", " ") for each in self.tokenizer.convert_ids_to_tokens(new)]
        scores = [
            float(row[0].log_softmax(0)[each]) for row, each in zip(made.logits, new, strict=True)
        ]
        return list(zip(new, texts, scores, strict=True))

    def text(self, prompt, count, **options):
        return "".join(text for _, text, _ in self.tokens(prompt, count, **options))


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return tgi.model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def own(llama):
    return Reference(llama)


@pytest.fixture
def serve(load, llama):
    def serve(release, source=llama, **options):
        env = {f"OPTION_{name.upper()}": value for name, value in options.items()}
        args = {"image": lmi.image(release)} if release else {"contract": "lmi"}
        return load(source, env={"OMP_NUM_THREADS": "1", **env}, **args)

    return serve
