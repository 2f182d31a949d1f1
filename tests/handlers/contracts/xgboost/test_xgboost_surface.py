"""All that sagemaker-xgboost-container offers a script or a caller, in images 0.90-1 to 3.2-0."""

import json

import numpy as np
import pytest
import xgboost
from rehost.configs import LoadError
from rehost.handlers.codecs import recordio
from support import CSV, JSON, NPY, REPOSITORY, close_to, parsed, write
from support.local import planned

PACKAGE = "sagemaker_xgboost_container"
MODELS = REPOSITORY / "tests/golden/xgboost/models"
IMAGE = {"image": "sagemaker-xgboost:1.7-1", "libraries": "server"}
RECORDIO, JSON_LINES = "application/x-recordio-protobuf", "application/jsonlines"
ROW, SCORE = "0.5,-1.2,0.3,2.0", 0.8448485
# One dense record of ROW.
RECORD = (
    bytes.fromhex("0a23d7ce200000000a1e0a0676616c756573121412120a10")
    + np.array(ROW.split(","), "<f4").tobytes()
)
EVALUATES = f"""
import importlib, numpy
from {PACKAGE} import data_utils, encoder
from {PACKAGE}.constants import xgb_content_types as types
def model_fn(d): pass
def cells(matrix): return matrix.get_data().toarray().round(3).astype(float).round(3).tolist()
def transform_fn(model, body, kind, accept): return repr(eval(body))
"""
VALUES = {
    "cells(encoder.decode('1,2', 'text/csv; charset=utf-8'))": [[1.0, 2.0]],
    "cells(encoder.decode(obj=b'1 1:2', content_type='text/x-libsvm'))": [[0.0, 2.0]],
    "cells(encoder.csv_to_dmatrix(input=b'1,2', dtype=float))": [[1.0, 2.0]],
    "cells(encoder.csv_to_dmatrix(string_like='1;2'))": [[1.0, 2.0]],
    "encoder.libsvm_to_dmatrix(b'7 0:1').get_label().tolist()": [7.0],
    f"cells(encoder.recordio_protobuf_to_dmatrix({RECORD}))": [[0.5, -1.2, 0.3, 2.0]],
    "encoder.json_to_jsonlines({'a': [1, [2]]})": b"1\n[2]\n",
    "types.LIBSVM, types.X_LIBSVM": ("text/libsvm", "text/x-libsvm"),
    "types.X_PARQUET, types.X_RECORDIO_PROTOBUF": ("application/x-parquet", RECORDIO),
    "data_utils.CSV, data_utils.LIBSVM, data_utils.PARQUET": ("csv", "libsvm", "parquet"),
    "data_utils.RECORDIO_PROTOBUF": "recordio-protobuf",
    "data_utils.get_content_type(None), data_utils.get_content_type('Text/CSV')": ("libsvm", "csv"),
}
# Scripts that also train import these. Using one names it.
TRAINING = {
    "callback": "add_debugging add_sigterm_handler get_callbacks",
    "checkpointing": "CHECKPOINT_FILENAME FILE_LOCK_SUFFIX FILE_SAFE_SUFFIX PrintCheckpoint "
    "SaveCheckpoint SaveCheckpointCallBack SaveIntermediateModel SaveIntermediateModelCallBack "
    "TEMP_FILE_SUFFIX load_checkpoint print_checkpointed_evaluation save_checkpoint "
    "save_intermediate_model train",
    "data_utils": "BATCH_SIZE INVALID_CONTENT_FORMAT_ERROR INVALID_CONTENT_TYPE_ERROR "
    "MAX_FOLDER_DEPTH VALID_CONTENT_TYPES VALID_PIPED_CONTENT_TYPES check_data_redundancy "
    "get_csv_dmatrix get_dmatrix get_files_path get_files_path_from_string get_libsvm_dmatrix "
    "get_parquet_dmatrix get_recordio_protobuf_dmatrix get_size validate_data_file_path",
    "distributed": "LOCAL_HOSTNAME Rabit RabitHelper rabit_run wait_hostname_resolution",
    "training": "main run_algorithm_mode train",
}
# The server's and the algorithm's own code. Importing one names it.
INTERNAL = [
    "algorithm_mode",
    "distributed_gpu",
    "dmlc_patch",
    "handler_service",
    "metrics",
    "mms_patch",
    "prediction_utils",
    "recordio_protobuf",
    "sagemaker_containers_patch",
    "serving",
    "serving_mms",
]

# A value, and the reply that it gives to ROW twice, with each score as #.
HONOURED = {
    "SAGEMAKER_BATCH": ("true", JSON, "#\n#\n"),
    "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": (JSON_LINES, None, '{"score": #}\n{"score": #}\n'),
    "SAGEMAKER_INFERENCE_OUTPUT": ("predicted_label,probability", CSV, "1,#\n1,#"),
    "SAGEMAKER_MULTI_MODEL": ("true", "csv", "#,#"),
}
SETTINGS = {
    "MAX_CONTENT_LENGTH": ("7000000", "max_body_mb", 7),
    "SAGEMAKER_MODEL_SERVER_TIMEOUT": ("7", "timeout_s", 7),
    "SAGEMAKER_MODEL_SERVER_WORKERS": ("7", "workers", 7),
    "SAGEMAKER_NUM_MODEL_WORKERS": ("7", "workers", 7),
}
REFUSED = {
    "SM_MODEL_DIR": "/opt/ml/model/inner",
    "SAGEMAKER_BASE_DIR": "/srv/ml",
    "SAGEMAKER_SERVING_MODULE": "mine:main",
}
NO_BEARING = {
    "each row is computed alone, on any number of threads": "OMP_NUM_THREADS",
    "the ingress has the port": "SAGEMAKER_BIND_TO_PORT SAGEMAKER_SAFE_PORT_RANGE",
    "no nginx or gunicorn runs": "SAGEMAKER_USE_NGINX SAGEMAKER_GUNICORN_KEEP_ALIVE "
    "SAGEMAKER_GUNICORN_LOG_LEVEL SERVER_SOFTWARE",
    "no Java runs": "SAGEMAKER_DISABLE_CONTAINER_SUPPORT SAGEMAKER_MAX_DIRECT_MEMORY_SIZE "
    "SAGEMAKER_MAX_HEAP_SIZE XGBOOST_MMS_CONFIG",
    "the container overwrote them": "SAGEMAKER_MMS_DEFAULT_HANDLER SAGEMAKER_MMS_LOAD_MODELS "
    "SAGEMAKER_MMS_MODEL_STORE",
    "`max_body_mb` and `max_queue` decide": "SAGEMAKER_MAX_REQUEST_SIZE "
    "SAGEMAKER_MODEL_JOB_QUEUE_SIZE",
    "it changes only the log": "SAGEMAKER_CONTAINER_LOG_LEVEL",
    "only training reads them": "SM_CHANNEL_TRAIN SM_CHANNEL_VALIDATION SM_CHECKPOINT_CONFIG_FILE "
    "SM_CURRENT_HOST SM_HOSTS SM_INPUT_DATA_CONFIG_FILE SM_INPUT_TRAINING_CONFIG_FILE SM_NUM_GPUS "
    "SM_OUTPUT_DATA_DIR",
}
# test_xgboost.py has SAGEMAKER_PROGRAM, SAGEMAKER_SUBMIT_DIRECTORY and SAGEMAKER_INFERENCE_ENSEMBLE.
# A script's own return types are those of test_sklearn_surface.py.


@pytest.fixture
def evaluate(script):
    return script(EVALUATES, env={"SAGEMAKER_PROGRAM": "inference.py"}, **IMAGE)


def test_the_members_that_serve(evaluate):
    for code, expected in VALUES.items():
        assert evaluate(code).text == repr(expected), code


def test_every_other_member_is_refused_by_name(evaluate):
    for module, members in TRAINING.items():
        for member in members.split():
            answer = evaluate(f"importlib.import_module('{PACKAGE}.{module}').{member}()")
            assert answer.status == 500
            assert "does not support" in answer.text and member in answer.text
    for module in *INTERNAL, "constants.sm_env_constants", "constants.xgb_constants":
        answer = evaluate(f"importlib.import_module('{PACKAGE}.{module}')")
        assert (answer.status, f"named '{PACKAGE}.{module}'" in answer.text) == (500, True)


def test_planning_names_an_import_that_will_fail(tmp_path):
    code = f"from {PACKAGE} import {', '.join([*TRAINING, *INTERNAL])}\ndef model_fn(d): pass"
    problems = planned(write(tmp_path, {"inference.py": code})).plan.recipe.report.problems
    assert sorted(each.split(".")[1] for each in problems) == INTERNAL


@pytest.mark.parametrize("name", HONOURED)
def test_variables_that_shape_the_reply(load, name):
    value, accept, expected = HONOURED[name]
    score = load(MODELS / "binary-json", **IMAGE)(ROW, CSV).text.strip()
    model = load(MODELS / "binary-json", env={name: value}, **IMAGE)
    assert model(f"{ROW}\n{ROW}", CSV, accept).text == expected.replace("#", score)


def test_the_other_variables(load):
    source = MODELS / "binary-json"
    for name, (value, key, expected) in SETTINGS.items():
        assert planned(source, env={name: value}, **IMAGE).plan.settings[key] == expected
    for name, value in REFUSED.items():
        with pytest.raises(LoadError, match=name):
            planned(source, env={name: value}, **IMAGE)
    env = dict.fromkeys(" ".join(NO_BEARING.values()).split(), "1")
    assert float(load(source, env=env, **IMAGE)(ROW, CSV).text) == close_to(SCORE)


def test_every_content_type_of_the_algorithm(load):
    model, pairs = load(MODELS / "binary-json", **IMAGE), "0:0.5 1:-1.2 2:0.3 3:2.0"
    for body, kinds in [
        (ROW, ["csv", CSV, "text/csv; label_size=1"]),
        (pairs, [None, "libsvm", "text/libsvm", "text/x-libsvm"]),
        (RECORD, ["recordio-protobuf", RECORDIO]),
    ]:
        assert [float(model(body, kind).text) for kind in kinds] == close_to([SCORE] * len(kinds))
    for kind in "parquet", "application/x-parquet", JSON:
        assert (model(ROW, kind).status, kind in model(ROW, kind).text) == (415, True)
    assert model(ROW, "text/csv; label_size=0").status == 415

    assert model(ROW, CSV, JSON).json == close_to({"predictions": [{"score": SCORE}]})
    assert json.loads(model(ROW, CSV, JSON_LINES).text) == close_to({"score": SCORE})
    assert model(ROW, CSV, RECORDIO).body == recordio.write(
        {"score": [float(model(ROW, CSV).text)]}
    )
    assert model(ROW, CSV, NPY).status == 406


def test_every_content_type_of_a_script(load):
    model = load(MODELS / "script", env={"SAGEMAKER_PROGRAM": "inference.py"}, **IMAGE)
    pairs = "1 0:0.5 1:-1.2 2:0.3 3:2.0"
    for body, kind in (
        (ROW, CSV),
        (pairs, "text/libsvm"),
        (pairs, "text/x-libsvm"),
        (RECORD, RECORDIO),
    ):
        for accept in JSON, CSV, NPY:
            assert np.ravel(parsed(model(body, kind, accept).body, accept)).tolist() == close_to(
                [SCORE]
            )
    assert (model("[1]", JSON).status, model(ROW, CSV, RECORDIO).status) == (415, 406)


@pytest.mark.parametrize(
    ("objective", "keys"),
    [
        *((f"reg:{each}", "predicted_score") for each in ("squarederror", "logistic", "gamma", "tweedie", "absoluteerror")),
        *((each, "predicted_label labels probability probabilities raw_score raw_scores") for each in ("binary:logistic", "multi:softprob")),
        *((each, "predicted_label labels raw_score raw_scores") for each in ("binary:logitraw", "binary:hinge", "multi:softmax")),
    ],
)  # fmt: skip
def test_every_selectable_output(load, tmp_path, objective, keys):
    settings = {"objective": objective, **({"num_class": 2} if "multi" in objective else {})}
    labels = [0.5, 1] if "reg" in objective else [0, 1]
    xgboost.train(settings, xgboost.DMatrix([[0], [1]], labels), 1).save_model(tmp_path / "m.json")
    every = "predicted_label,labels,probability,probabilities,raw_score,raw_scores,predicted_score"
    model = load(tmp_path, env={"SAGEMAKER_INFERENCE_OUTPUT": every}, **IMAGE)
    (found,) = model("1", CSV, JSON).json["predictions"]
    assert [key for key, value in found.items() if not np.isnan(value).any()] == keys.split()
