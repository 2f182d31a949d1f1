"""`batch.merge` and `predict_batch_fn`."""

import pytest
import torch
from support import close_to, tiny, write
from support.local import request

EMBEDDING = """
    import torch, transformers as t
    def model_fn(d): return t.AutoModel.from_pretrained(d), t.AutoTokenizer.from_pretrained(d), []
    def predict_fn(data, loaded, context):
        model, tokenizer, order = loaded
        order.append("before")
        with torch.no_grad():
            hidden = model(**tokenizer(data, return_tensors="pt"))[0]
            assert not torch.is_grad_enabled()
        order.append("after")
        return {"mean": hidden.mean(1), "tag": context.get_request_header(0, "x-tag"), "order": order[:2]}
"""


def test_merged_scripts_pause_at_the_model_and_keep_their_own_context(load, tmp_path):
    write(tiny.encoder(tmp_path, "bert", "AutoModel"), {"inference.py": EMBEDDING})
    texts = ["good", "not very good at all", "too long " * 400, "slow"]
    requests = [request([text], headers={"x-tag": text[:4]}) for text in texts]
    unmerged = load(tmp_path)
    assert "set batch.merge" in unmerged.description["batching"]
    expected = unmerged.together(requests)
    found = load(tmp_path, batch={"merge": True}).together(requests)
    assert [a.status for a in found] == [a.status for a in expected] == [200, 200, 500, 200]
    for index in (0, 1, 3):
        assert expected[index].json["order"] == ["before", "after"]
        assert found[index].json == close_to(expected[index].json | {"order": ["before"] * 2})
        assert found[index].json["tag"] == texts[index][:4]


STACKED = """
    import torch
    class Model(torch.nn.Module):
        rows = []
        def forward(self, x):
            self.rows.append(len(x))
            return {result}
    def model_fn(d): return Model()
"""


@pytest.mark.parametrize(
    ("result", "stacks"), [("x * 2", True), ("x - x.mean(0)", False), ("x.sum()", False)]
)
def test_rows_are_stacked_only_where_that_keeps_the_answers(script, result, stacks):
    inputs = [[[1.0, 2.0]], [[3.0, 4.0], [5.0, 9.0]], [[1.0, 2.0, 3.0]]]
    model = script(STACKED.format(result=result), batch={"merge": True})
    expected = [eval(result, {"x": torch.tensor(each)}).tolist() for each in inputs]
    for _ in range(5):
        model.handler._model.rows.clear()
        assert [a.json for a in model.together(list(map(request, inputs)))] == expected
    assert model.handler._model.rows == ([3, 1] if stacks else [1, 2, 1])


def test_predict_batch_fn_sees_each_item_once_without_retry(script):
    code = """
        def model_fn(d): return []
        def predict_batch_fn(items, seen):
            seen += map(int, items)
            return [[1 // int(item), *seen] for item in items]
    """
    model = script(code, batch={"retry": False})
    assert [a.status for a in model.together([request("3"), request("0")])] == [500, 500]
    assert model("1").json == [1, 3, 0, 1]


def test_predict_batch_fn_takes_lists_and_a_bad_item_fails_alone(script):
    code = """
        def model_fn(d): return 12
        def predict_batch_fn(items, model): return [[model // int(item), len(items)] for item in items]
    """
    model = script(code)
    assert [a.json for a in model.together([request("3"), request("4")])] == [[4, 2], [3, 2]]
    good, bad = model.together([request("3"), request("0")])
    assert (good.json, bad.status) == ([4, 1], 500)


def test_predict_batch_fn_has_each_items_context_and_may_exit(script):
    code = """
        def model_fn(d): pass
        def predict_batch_fn(items, model, context):
            if 0 in items: raise SystemExit
            return [[context.get_request_header(n, "who")] for n in range(len(items))]
    """
    model = script(code)
    a, b, c = (request(str(n), headers={"who": who}) for n, who in [(1, "a"), (2, "b"), (0, "c")])
    assert [each.json for each in model.together([a, b])] == [["a"], ["b"]]
    good, bad = model.together([a, c])
    assert (good.json, bad.status) == (["a"], 500)


@pytest.mark.parametrize(
    ("change", "merge", "batched"),
    [
        ("", False, True),
        ("pipe.__class__ = Own", False, False),
        ("pipe.__class__ = Own", True, True),
    ],
)
def test_a_scripts_own_pipeline_class_is_interleaved_only_under_merge(
    load, tmp_path, change, merge, batched
):
    code = f"""
        import transformers as t
        class Own(t.TextClassificationPipeline): pass
        def model_fn(d):
            pipe = t.pipeline("text-classification", d)
            {change}
            return pipe
    """
    write(
        tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification"), {"inference.py": code}
    )
    assert load(tmp_path, batch={"merge": merge}).handler.batched == batched


def test_a_script_keeps_its_gradient_mode_and_its_own_head(load, tmp_path):
    code = """
        import torch, transformers as t
        class Mean(torch.nn.Module):
            def forward(self, tokens): return tokens.mean(1)[:, :2]
        def model_fn(d):
            pipe = t.pipeline("text-classification", d)
            pipe.model.classifier = Mean()
            return pipe
        def predict_fn(data, pipe):
            with torch.no_grad():
                inside = [pipe(data), torch.is_grad_enabled()]
            return [*inside, torch.is_grad_enabled()]
    """
    write(
        tiny.encoder(tmp_path, "roberta", "AutoModelForSequenceClassification"),
        {"inference.py": code},
    )
    requests = [request(["good film", "not very good at all"])] * 2
    expected = [answer.json for answer in load(tmp_path, accelerate=False).together(requests)]
    found = load(tmp_path, batch={"merge": True}).together(requests)
    assert [answer.json for answer in found] == close_to(expected)


def test_predict_batch_fn_must_return_one_result_an_item(script):
    answer = script("def model_fn(d): pass\ndef predict_batch_fn(items, model): return []")("1")
    assert (answer.status, "one result an input" in answer.text) == (500, True)
