import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from rehost.configs import LoadError
from rehost.handlers.contracts.lmi import exchange, ndlist
from support import image_bytes, lmi, local, tar, write

HEAD = "from djl_python import Input, Output\n"
# Every public member in djl_python 0.19 to 0.36.
MEMBERS = {
    "Input": """content contains_key function_name get_as_bytes get_as_csv get_as_image get_as_json
        get_as_npz get_as_numpy get_as_string get_batch_size get_batches get_content get_data
        get_function_name get_properties get_property is_batch is_empty properties""",
    "Output": """add add_as_json add_as_npz add_as_numpy add_property add_stream_content code content
        error execute_finalize finalize finalize_args finalize_function get_properties get_property
        message properties set_code set_message stream_content stream_output_formatter""",
    "PairList": "add add_all get get_keys get_values is_empty key_at keys size value_at values",
}
# These speak to the Java front end.
PLUMBING = {"Input": "read", "Output": "binary_encode encode send write_utf8", "PairList": ""}


@pytest.fixture
def handling(load, tmp_path_factory):
    """Loads a model.py whose `handle` has this body for each request."""

    def handling(body, properties="", **args):
        lines = "".join(f"\n    {line.strip()}" for line in body.strip().splitlines())
        code = f"{HEAD}first = {{}}\ndef handle(inputs):\n    if inputs.is_empty(): return first.update(inputs.get_properties()){lines}"
        files = {"model.py": code, "serving.properties": properties}
        return load(write(tmp_path_factory.mktemp("model"), files), **args)

    return handling


@pytest.mark.parametrize("name", MEMBERS)
def test_every_member_is_there_or_refused_by_name(name):
    made = getattr(exchange, name)()
    assert {each for each in dir(made) if each[0] != "_"} == set(MEMBERS[name].split())
    for member in PLUMBING[name].split():
        with pytest.raises(AttributeError, match=f"does not support {name}.{member}"):
            getattr(made, member)


def test_the_first_call_has_the_options_and_later_ones_the_headers(handling):
    model = handling(
        "import os; return Output().add([first, inputs.get_properties(), os.environ['A'], os.getcwd()])",
        "\ufeffengine = Python\r\n# a note\r\noption.model_id: some/name \r\noption.size=file\r\noption.env=A=1,B=2\r\n",
        env={"OPTION_SIZE": "variable", "OPTION_OWN_KEY": "x", "SM_NUM_GPUS": "1"},
    )
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "accept_eula=true; model_dir=/"}
    first, later, variable, folder = model(b"1", headers=headers).json
    always = {"model_dir": folder, "device_id": "-1", "handler": "handle", "tensor_parallel_degree": "1"}  # fmt: skip
    options = {"engine": "Python", "model_id": "some/name", "size": "file", "own_key": "x"}
    assert (first, variable) == (always | options | {"env": "A=1,B=2"}, "1")
    assert later == always | {"Content-Type": "application/json", "accept_eula": "true", "requestId": "id-1"}  # fmt: skip
    assert model(b"1", headers={"handler": "other"}).status == 400


def test_get_data_reads_by_the_content_type(handling):
    model = handling("return Output().add(repr(inputs.get_data())[:60] + str(inputs.get_content().get_keys()))")  # fmt: skip
    np.savez(packed := io.BytesIO(), np.arange(2))
    for body, kind, start in [
        (b'\xef\xbb\xbf{"a": 1}', "application/json; charset=utf-8", "{'a': 1}['data']"),
        ("é", "text/plain", "'é'"),
        (b"\0", None, r"bytearray(b'\x00')"),
        (image_bytes(Image.new("L", (2, 2))), "image/png", "<PIL.PngImagePlugin.PngImageFile image mode=L"),
        (packed.getvalue(), "tensor/npz", "[array([0, 1])]"),
        (bytes(ndlist.to_nd_list(np.arange(2))), "tensor/ndlist", "[array([0, 1])]"),
        (b"a=1&b=2", "application/x-www-form-urlencoded", "bytearray(b'1')['a', 'b']"),
    ]:  # fmt: skip
        assert model(body, kind).text.startswith(start)
    assert model(b"1", query="k=v").text == "1['k', 'data']"


def test_what_handle_returns_or_raises(handling):
    model = handling("import numpy as np; return eval(inputs.get_as_string())")
    made = model("Output(201).add({'é': np.float32(1), 'b': np.arange(1)}).add_property('x-a', 1)")
    assert (made.status, made.text, made.headers) == (201, '{\n  "é":1.0,\n  "b":[\n    0\n  ]\n}', {"x-a": "1"})  # fmt: skip
    assert model("Output().add('no', 'a').add(b'yes', 'data')").body == b"yes"
    assert (model("None").status, model("bytearray(2**60)").status) == (204, 507)
    failed = model("1 / 0")
    expected = {"code": 424, "message": "invoke handler failure", "error": "division by zero"}
    assert (failed.status, failed.content_type, json.loads(failed.body)) == (424, "application/json", expected)  # fmt: skip
    assert [model(code).status for code in ("[1]", "Output().add(np.nan)")] == [424, 424]
    assert model("Output().error('mine', 418)").status == 418
    assert model("Output().add_stream_content(iter(['a', [1]]))").chunks == [b'{"outputs": "a"}\n', b'{"outputs": [1]}\n']  # fmt: skip
    assert model("Output().add_stream_content(iter(['a', b'b']), None)").chunks == [b"a", b"b"]
    assert "division" in model("Output().add_stream_content(1 / n for n in (1, 0))").broken
    assert model("Output().add('ok').finalize(first.__setitem__, 'done', 1)").text == "ok"
    assert model("Output().add(first['done'])").json == 1


def test_an_old_image_has_its_own_word_for_a_failure(handling):
    model = handling("raise ValueError('no')", image=lmi.image(23), libraries="server")
    assert json.loads(model(b"1").body)["message"] == "prediction failure"


def test_waiting_requests_arrive_as_one_input(handling):
    body = """
        output = Output()
        for n, each in list(enumerate(inputs.get_batches()))[::-1]: output.add([each.get_as_json(), each.get_property("who"), inputs.is_batch()], batch_index=n)
        return output
    """
    model = handling(body, "batch_size=2")
    requests = [local.request(n, headers={"who": str(n)}) for n in range(3)]
    *good, malformed = model.together([*requests, local.request(b"{")])
    assert [each.json for each in good] == [[0, "0", True], [1, "1", True], [2, "2", False]]
    assert malformed.status == 424
    assert (
        model(b"1", headers={"X-Amzn-SageMaker-Custom-Attributes": "batch_size=999999999"}).status
        == 424
    )


def test_a_batch_that_fails_or_is_miscounted_shows_no_caller_anothers_data(
    handling, load, tmp_path
):
    requests = [local.request({"inputs": [1]}), local.request({"inputs": ["secret"]})]
    for body in ("return Output().add(1)", "return Output().error('secret')"):
        for answer in handling(body, "batch_size=2").together(requests):
            assert answer.status == 500 and "secret" not in answer.text
    good, bad = load(lmi.script_model(tmp_path), batch={"retry": True}).together(requests)
    assert (good.json, bad.status) == ([2], 424)


@pytest.mark.parametrize("folder", ["", "code/", "my_model/"])
def test_an_entry_point_in_a_folder_runs_though_jumpstart_names_a_program(load, tmp_path, folder):
    files = {
        "serving.properties": "option.entryPoint=inference.py\noption.handler=run",
        "inference.py": HEAD
        + "import beside\ndef run(i): return Output().add(open('word').read())",
        "beside.py": "",
        "word": "here",
        "._serving.properties": b"\0",
    }
    source = tar(tmp_path / "model.tar.gz", {folder + name: text for name, text in files.items()})
    env = {"SAGEMAKER_PROGRAM": "inference.py", "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code"}
    assert load(source, image=lmi.image(23), libraries="server", env=env)(b"1").text == "here"


def test_a_first_call_that_fails_fails_the_load(load, tmp_path):
    write(tmp_path, {"model.py": HEAD + "def handle(i): return Output().error('no weights')"})
    with pytest.raises(LoadError, match="(?s)first call.*no weights"):
        load(tmp_path)


def test_a_script_runs_in_a_worker(spawn, tmp_path):
    assert spawn(lmi.script_model(tmp_path))({"inputs": [1, 2]}).json == [2, 4]


def test_a_script_gets_its_images_libraries_and_a_built_in_handler_the_servers(tmp_path, llama):
    write(lmi.script_model(tmp_path), {"requirements.txt": "einops==0.7.0"})
    plan = local.planned(tmp_path, image=lmi.image(28)).plan
    held = plan.libraries.written_for
    assert (plan.libraries.python, held["torch"], held["transformers"], held["einops"]) == ("3.10", "2.3.0", "4.41.1", "0.7.0")  # fmt: skip
    assert (
        local.planned(tmp_path, image=lmi.image(36)).plan.libraries.written_for["torch"] == "2.10.0"
    )
    assert local.planned(llama, image=lmi.image(28)).plan.libraries.python is None
    with pytest.raises(LoadError, match="does not know what"):
        local.planned(tmp_path, image="djl-inference:0.40.0-lmi40.0.0-cu140")


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    st.lists(arrays.arrays(st.sampled_from(["<f4", ">i8", "?", "u1"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=2)), max_size=2),
    st.integers(1, 80),
)  # fmt: skip
def test_an_ndlist_is_read_back_and_a_cut_one_is_refused(listed, cut):
    encoded = ndlist.to_nd_list(listed)
    for found, array in zip(ndlist.from_nd_list(encoded), listed, strict=True):
        assert found.dtype.name == array.dtype.name
        np.testing.assert_array_equal(found, array)
    with pytest.raises(ValueError, match="whole NDList"):
        ndlist.from_nd_list(encoded[:-cut])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=3)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.recursive(
        SCALARS, lambda each: st.lists(each) | st.dictionaries(SCALARS, each), max_leaves=8
    )
)
def test_json_is_laid_out_as_djl_python_asks_json_to(value):
    expected = json.dumps(value, indent=2, separators=(",", ":"), ensure_ascii=False)
    assert exchange.Output().add_as_json(value).content.value_at(0).decode() == expected


def test_code_outside_the_archive_finds_the_archive_as_its_model_dir(load, tmp_path):
    code = (
        HEAD + "def handle(i): return Output().add(open(i.get_property('model_dir') + '/w').read())"
    )
    source, script = write(tmp_path / "a", {"w": "here"}), write(tmp_path / "b", {"model.py": code})
    assert load(source, script=str(script))(b"1").text == "here"
