"""vLLM itself is not run. A stand-in speaks its /v1/completions, in a real worker."""

import json
import sys

import pytest
from support import eventually, tiny, write
from support.local import request
from support.workers import spawned

# Its next token is the last plus one. The prompt "!" never ends, "#" is refused, and "$" kills it.
STAND_IN = f"""#!{sys.executable}
import itertools, json, os, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

def note(**facts):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(json.dumps(facts) + "\\n")

class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_): pass
    def begin(self, status):
        self.send_response(status)
        self.end_headers()
    def do_GET(self):
        self.begin(200 if self.path == "/health" else 404)
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        note(body=body)
        prompt = body["prompt"]
        if self.headers["authorization"] != "Bearer " + os.environ["VLLM_API_KEY"]:
            return self.begin(401)
        if prompt == [3]:
            os._exit(3)
        self.begin(400 if prompt == [2] else 200)
        if body.get("echo"):
            self.event(token_ids=[0], logprobs=dict(token_logprobs=[None] + [-2.0] * len(prompt)))
        elif prompt == [0]:
            self.rfile.read(1)
            return note(left=True)
        elif prompt != [2]:
            new = range(prompt[-1] + 1, prompt[-1] + 1 + body["max_tokens"])
            for ids in (new[:1], new[1:]):
                top = [{{"token_id:9": -3.0, "token_id:%d" % each: -1.0}} for each in ids]
                scores = dict(token_logprobs=[-1.0] * len(ids), top_logprobs=top)
                self.event(token_ids=list(ids), logprobs=None if body["logprobs"] is None else scores)
        self.wfile.write(b"data: [DONE]\\n\\n")
    def event(self, **choice):
        self.wfile.write(b"data: %s\\n\\n" % json.dumps(dict(choices=[choice])).encode())

note(arguments=sys.argv[1:])
flags = dict(each.split("=", 1) for each in sys.argv if "=" in each)
ThreadingHTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("vllm"), {"vllm": STAND_IN, "journal": ""})
    (folder / "vllm").chmod(0o700)
    env = {"REHOST_ENGINE": "vllm", "REHOST_VLLM": str(folder / "vllm")}
    env |= {"JOURNAL": str(folder / "journal"), "HF_MODEL_QUANTIZE": "awq", "MAX_BATCH_SIZE": "4"}

    def noted(key):
        entries = map(json.loads, (folder / "journal").read_text().splitlines())
        return [each[key] for each in entries if key in each]

    with spawned(tiny.generator(folder / "model", "gpt2"), contract="tgi", env=env) as model:
        yield model, noted


def asking(prompt, **parameters):
    parameters = {"max_new_tokens": 3, "return_full_text": False, **parameters}
    return {"inputs": prompt, "parameters": parameters}


def test_the_settings_become_its_flags(served):
    model, noted = served
    assert model.description["engine"] == "vllm"
    assert set(noted("arguments")[0]) > {
        "serve",
        "--host=127.0.0.1",
        "--quantization=awq",
        "--max-num-seqs=4",
        "--generation-config=vllm",
        "--logprobs-mode=processed_logprobs",
    }


def test_its_tokens_become_the_text(served):
    model, noted = served
    *made, refused = model.together([request(asking(prompt)) for prompt in "Aaxb1#"])
    assert [each.json[0]["generated_text"] for each in made] == ["BCD", "bcd", "yz{", "cde", "234"]
    assert (refused.status >= 400, "vLLM answered 400" in refused.text) == (True, True)
    more = {"details": True, "decoder_input_details": True, "top_n_tokens": 2}
    details = model(asking("A B", do_sample=True, seed=2**64 - 1, **more)).json[0]["details"]
    assert [each["logprob"] for each in details["prefill"]] == [None, -2]
    assert [each["id"] for each in details["top_tokens"][0]] == [348, 9]
    (sent,) = (body for body in noted("body") if body.get("seed") == -1)
    assert (sent["temperature"], sent["stop_token_ids"]) == (1, [50256])


def test_a_caller_who_leaves_closes_its_connection(served):
    model, noted = served
    waiting = model.send(asking("!"))
    eventually(lambda: [0] in [body["prompt"] for body in noted("body")])
    assert model(asking("A")).json == [{"generated_text": "BCD"}]
    waiting.cancel()
    eventually(lambda: noted("left"))


def test_its_death_fails_the_caller_and_starts_another(served):
    model, noted = served
    assert model(asking("$")).status >= 424
    eventually(lambda: len(noted("arguments")) == 2, 120)
