"""What planning makes of an archive, and real workers."""

import pytest
from rehost.cli.check import findings
from rehost.configs import LoadError, ModelArgs
from rehost.handlers.planning import discovery, wanted
from support import tar, write
from support.local import loaded, planned
from support.triton import (
    DEFAULT,
    IMAGE,
    MORE_ARGS,
    X_TO_Y,
    body,
    ensemble,
    graph,
    outputs,
    python_model,
    script,
    small_model,
    step,
    tensor,
)
from support.workers import spawned, spawned_collection

PACKED = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "%s" } }' + X_TO_Y
IN_FOLDER = PACKED % "$$TRITON_MODEL_DIRECTORY/env.tar.gz"
LOG_INFO = "SAGEMAKER_TRITON_LOG_INFO"
X_Y = {"X": "X"}, {"Y": "Y"}


def with_config(more):
    return python_model("m", config=f"{X_TO_Y} {more}")


@pytest.mark.parametrize(
    ("files", "args", "cause"),
    [
        ({"m/1/model.plan": ""}, {}, "TensorRT backend.*ONNX.*`command`"),
        ({"m/config.pbtxt": 'platform: "tensorrt_plan"'}, {}, "TensorRT"),
        ({"m/config.pbtxt": 'backend: "dali"'}, {}, "DALI"),
        ({"m/config.pbtxt": 'backend: "fil"'}, {}, "FIL.*contract: xgboost"),
        ({"m/config.pbtxt": "", "m/1/model.savedmodel/saved_model.pb": ""}, {}, "contract: tensorflow"),
        ({"m/config.pbtxt": 'backend: "vllm"'}, {}, "vllm backend"),
        ({"m/1/model.pt": ""}, {"image": IMAGE}, "needs a config.pbtxt"),
        ({"m/config.pbtxt": 'backend: "python"'}, {}, "no version"),
        ({"m/config.pbtxt": 'backend: "python"', "m/1/a.py": ""}, {}, "has no model.py"),
        ({"m/config.pbtxt": "", "m/1/model.py": ""}, {}, "must define the class"),
        ({"a.txt": ""}, {"image": IMAGE}, "holds NAME/config.pbtxt"),
        (with_config("max_batch: 1"), {}, 'Model m: .*3:.*no field named "max_batch"'),
        (with_config("version_policy { specific { versions: 2 } }"), {}, "version 2"),
        (with_config(tensor("output", "Z", more='label_filename: "../x"')), {}, "label_filename"),
        (with_config(tensor("input", "Z", dims=[2], more="reshape { shape: 3 }")), {}, "reshaped"),
        (with_config(tensor("input", "X")), {}, "a name of its own"),
        (with_config(tensor("input", "Z", dims=[0])), {}, "dims of 1 or more"),
        (with_config(tensor("input", "Z", "BF16")), {}, "TYPE_BF16"),
        (with_config('name: "other"') | python_model("n"), {}, "names it other"),
        (with_config(""), {"env": {DEFAULT: "n"}}, "no such model.*one of m"),
        (with_config(""), {"env": {MORE_ARGS: "--load-model=n"}}, "names n, which is not"),
        (with_config(""), {"env": {MORE_ARGS: "--model-repository=/a"}}, "--model-repository is not"),
        (with_config(""), {"env": {"SAGEMAKER_TRITON_INFERENCE_TYPE": "x"}}, "one of infer"),
        (with_config("") | python_model("n"), {"image": IMAGE}, f"Set {DEFAULT}"),
        (with_config(""), {"image": "sagemaker-tritonserver:latest"}, "does not know what"),
        (ensemble("e", step("m", *X_Y)), {}, "names m, which is not"),
        (ensemble("e", step("e", *X_Y)), {}, "its own members"),
        (with_config("") | ensemble("e", step("m", *X_Y, version=2)), {}, "version 2 of m"),
        (with_config("") | ensemble("e", step("m", {"X": "Q"}, {"Y": "Y"})), {}, "can make Q"),
        (with_config("") | ensemble("e", step("m", {"Q": "X"}, {"Y": "Y"})), {}, "no input Q"),
        (python_model("m", config=PACKED % "/tmp/env.tar.gz"), {}, "not in the archive.*`python`"),
        (python_model("m", top="import absent_library"), {}, "imports absent_library"),
        (python_model("m") | python_model("n", top="import absent_library"), {}, "imports absent_library"),
        (python_model("m") | python_model("n", top="def ("), {}, "model.py.*line 3"),
        (with_config(""), {"env": {LOG_INFO: "false --model-store=/a"}}, f"{LOG_INFO}: --model-store is not"),
    ],
)  # fmt: skip
def test_check_names_what_cannot_load(tmp_path, files, args, cause):
    (found,) = findings.examine_named([("a", {"source": str(write(tmp_path, files)), **args})])
    with pytest.raises(LoadError, match=cause):
        raise LoadError(" ".join(found.problems))


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", ["10"]),
        ("all {}", ["1", "2", "10"]),
        ("latest { num_versions: 2 }", ["2", "10"]),
        ("specific { versions: [1, 10] }", ["1", "10"]),
    ],
)
def test_version_policies(tmp_path, policy, versions):
    files = {f"m/{number}/model.onnx": graph() for number in ("1", "2", "10", "011", "old")}
    config = f"version_policy {{ {policy} }}" if policy else ""
    with loaded(write(tmp_path, files | {"m/config.pbtxt": config})) as model:
        assert model(method="GET", path="/v2/models/m").json["versions"] == versions
        assert model(body({"X": [[1]]})).json["model_version"] == "10"


def test_files_as_windows_and_macos_save_them(tmp_path):
    config = f"# Two\nmax_batch_size: 1\n{X_TO_Y}\n\n".replace("}\n\n", 'label_filename: "l" }\n\n')
    files = {
        "export/m/config.pbtxt": config.replace("\n", "\r\n").encode("utf-8-sig"),
        "export/m/l": "a\r\nb\r\n\r\n".encode("utf-8-sig"),
        "export/m/1/model.onnx": graph(),
        "export/m/._config.pbtxt": b"\0",
        "export/.ipynb_checkpoints/config.pbtxt": "",
    }
    with loaded(tar(tmp_path / "model.tar.gz", files), image=IMAGE) as model:
        sent = body(
            {"X": [[2, 1, 0]]}, outputs=[{"name": "Y", "parameters": {"classification": 3}}]
        )
        assert outputs(model(sent)) == {"Y": [["5.000000:0:a", "3.000000:1:b", "1.000000:2"]]}


def test_flags_change_auto_complete_and_the_configs_name(tmp_path):
    write(tmp_path, {"m/1/model.onnx": graph(), "m/configs/b.pbtxt": "version_policy { all {} }"})
    flags = "--log-verbose 1 --backend-config=default-max-batch-size=9 --model-config-name b"
    with loaded(tmp_path, env={MORE_ARGS: flags}) as model:
        config = model(method="GET", path="/v2/models/m/config").json
        assert (config["max_batch_size"], config["version_policy"]) == (9, {"all": {}})
    with pytest.raises(LoadError, match="needs a config.pbtxt"):
        planned(tmp_path, env={MORE_ARGS: "--strict-model-config=true"})


def test_flags_may_follow_the_value_of_any_variable(tmp_path):
    write(small_model(tmp_path), python_model("m"))
    env = {DEFAULT: "m", LOG_INFO: "false --load-model=affine --strict-readiness=false"}
    assert planned(tmp_path, image=IMAGE, env=env).plan.recipe.inference_names == ["affine", "m"]


def test_a_repository_is_one_model_and_a_script_keeps_its_archive(tmp_path):
    repository = write(tmp_path / "a", python_model("m") | python_model("n"))
    assert discovery.addresses(ModelArgs(source=str(repository))) == [str(repository)]
    write(repository, {"code/inference.py": "def model_fn(folder): pass"})
    assert planned(repository).plan.contract != "triton"


def test_the_queue_delay_and_kind_gpu(tmp_path):
    more = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 2500 }"
    model = planned(write(tmp_path, with_config(more + " instance_group { kind: KIND_GPU }")))
    assert (model.args.batch.max_wait_ms, model.args.batch.max_size) == (2.5, 8)
    assert "on the CPU in spite of KIND_GPU" in model.plan.warnings[0]


class TestLibraries:
    @staticmethod
    def pack(path, python="3.10", numpy="1.23.5", **more):
        site = f"lib/python{python}/site-packages"
        files = {
            f"numpy-{numpy}.dist-info/INSTALLER": "conda",
            f"numpy-{numpy}.dist-info/direct_url.json": "{}",
            "torch-2.0.1+cu117.dist-info/INSTALLER": "pip",
            "torch/vendored-9.dist-info/INSTALLER": "pip",
            f"Ruamel_Yaml-0.17.21-py{python}.egg-info": "",
            "mkl_fft-1.3.1.dist-info/INSTALLER": "conda",
        }
        tar(path, {f"{site}/{name}": content for name, content in (files | more).items()})

    def test_graphs_run_on_the_servers_and_a_script_on_the_images(self, tmp_path):
        small_model(tmp_path)
        write(tmp_path, python_model("m"))
        graph_only = planned(tmp_path, image=IMAGE, env={DEFAULT: "affine"}).plan
        assert (graph_only.libraries.python, graph_only.recipe.inference_names) == (
            None,
            ["affine"],
        )
        assert "add --load-model=m" in graph_only.warnings[0]
        env = {DEFAULT: "affine", MORE_ARGS: "--load-model=m"}
        for tag, python, numpy in [("22.07-py3", "3.8", "1.23"), ("25.04-py3-cpu", "3.12", "1.26")]:
            asked = wanted.of(planned(tmp_path, image=f"sagemaker-tritonserver:{tag}", env=env))
            assert (asked.pythons, "onnxruntime" in asked.packages) == ((python,), True)
            assert f"numpy=={numpy}.*" in asked.preinstalled_limits

    @pytest.mark.parametrize("config", [IN_FOLDER, PACKED % "/opt/ml/model/m/env.tar.gz"])
    def test_a_conda_pack_gives_its_python_and_exact_pins(self, tmp_path, config):
        self.pack(write(tmp_path, python_model("m", config=config)) / "m/env.tar.gz")
        asked = wanted.of(planned(tmp_path, image=IMAGE, requirements=["auto", "torch==2.1.0"]))
        assert asked.pythons == ("3.10",)
        assert asked.requirements == ("torch==2.1.0", "numpy==1.23.5", "ruamel-yaml==0.17.21")

    @pytest.mark.parametrize(
        ("other", "cause", "way_out"),
        [
            ({"python": "3.9"}, "Pythons 3.10 and 3.9", {"python": "3.10"}),
            ({"numpy": "1.24.0"}, "versions of numpy", {"requirements": ["auto", "numpy==1.24.0"]}),
            (None, "versions of numpy", {"requirements": ["auto", "numpy==1.24.0"]}),
            (
                {"mine-1.0.dist-info/direct_url.json": "{}"},
                "mine from a file",
                {"requirements": ["auto", "mine @ file:///wheels/mine.whl"]},
            ),
        ],
    )
    def test_no_script_silently_gets_other_versions(self, tmp_path, other, cause, way_out):
        files = python_model("m", config=IN_FOLDER)
        files |= python_model("n", config=IN_FOLDER if other else X_TO_Y)
        self.pack(write(tmp_path, files) / "m/env.tar.gz")
        self.pack(tmp_path / "n/env.tar.gz", **other or {})
        args = {"image": IMAGE, "env": {DEFAULT: "m", MORE_ARGS: "--load-model=*"}}
        with pytest.raises(LoadError, match=cause):
            planned(tmp_path, **args)
        assert planned(tmp_path, **args, **way_out).args.python == "3.10"


def test_a_worker_finds_a_lone_model_at_its_path_in_the_image(tmp_path):
    reading = script("y([float(open('/opt/ml/model/m/1/number').read())])")
    files = {"m/config.pbtxt": X_TO_Y, "m/1/model.py": reading, "m/1/number": "7"}
    with spawned(tar(tmp_path / "model.tar.gz", files)) as model:
        assert outputs(model(body({"X": [0]}))) == {"Y": [7]}


def test_a_multi_model_endpoint(tmp_path):
    tar(
        tmp_path / "bare.tar.gz", {"config.pbtxt": X_TO_Y, "1/model.py": script("y(1 / int(x[0]))")}
    )
    tar(tmp_path / "folder.tar.gz", {"net/1/model.onnx": graph()})
    members = python_model("a", "y(x + 1)") | python_model("unused")
    tar(tmp_path / "chain.tar.gz", members | ensemble("e", step("a", *X_Y)))
    tar(tmp_path / "plan.tar.gz", {"net/1/model.plan": ""})
    with spawned_collection(tmp_path, image=IMAGE, libraries="server") as endpoint:

        def call(name, values):
            return endpoint(body({"X": values}), headers={"X-Amzn-SageMaker-Target-Model": name})

        assert outputs(call("bare.tar.gz", [2])) == {"Y": 0.5}
        assert outputs(call("folder.tar.gz", [[2]])) == {"Y": [[5]]}
        assert call("chain.tar.gz", [2]).json["model_name"] == "chain.tar.gz"
        assert call("bare.tar.gz", [0]).status == 400
        target = {"X-Amzn-SageMaker-Target-Model": "chain.tar.gz"}
        member = endpoint(body({"X": [2]}), headers=target, path="/v2/models/a/infer")
        assert outputs(member) == {"Y": [3]}
        assert "TensorRT" in call("plan.tar.gz", [2]).text
