"""The stand-ins for ModelBuilder's classes, compared with both generations of the real SDK.

Its variables are tried in test_model_builder.py, on archives that those SDKs build.
"""

import json
import subprocess

import pytest
from rehost.configs import LoadError
from rehost.handlers.contracts.model_builder import sdk, unpickling
from support import ASSETS

# Each codec is given what a model may return, or a body. `classes` maps their names to them.
TRIES = """
import io, numpy, pandas
def npy(value):
    numpy.save(saved := io.BytesIO(), value)
    return saved.getvalue()
def tried(classes):
    frame, floats = pandas.DataFrame({"a": [1, 2], "b": ["x,y", None]}), numpy.float32([0.1, 2])
    results = {
        "CSVSerializer": [
            frame, frame["a"], floats, numpy.ones((2, 2, 2)), [[1, None], [2]], ["a", "b"], (1, 2),
            [1, "a,b"], "a,b", io.StringIO("1"),
        ],
        "JSONSerializer": [{"a": floats}, floats, ["é", None, float("nan")], "a", io.StringIO("1")],
        "NumpySerializer": [floats, [[1, 2]], 3, frame[["a"]], io.BytesIO(b"1")],
        "DataSerializer": [b"a", {"data": b"b"}],
        "StringSerializer": ["é"],
    }
    bodies = {
        "JSONDeserializer": (b'{"a": [1.0]}', "application/json"),
        "NumpyDeserializer": (npy(floats), "application/x-npy"),
        "StringDeserializer": ("é\\\\r\\\\n".encode(), ""),
        "BytesDeserializer": (b"a", ""),
        "PandasDeserializer": (b'a,b\\n1,"x,y"\\n2,\\n', "text/csv"),
    }
    sent = [classes[name]().serialize(each) for name, values in results.items() for each in values]
    read = [classes[name]().deserialize(io.BytesIO(body), kind) for name, (body, kind) in bodies.items()]
    return [repr(each.encode() if isinstance(each, str) else each) for each in sent] + list(map(repr, read))
"""
WALKS = """
import importlib, json, sys
modules = {name: importlib.import_module(name) for name in sys.argv[1:]}
classes = {
    (module, name): value for module, each in modules.items() for name, value in vars(each).items()
    if isinstance(value, type) and value.__module__ == module
}
members = [[*key, [n for n in dir(value) if n[0] != "_"]] for key, value in classes.items()]
print(json.dumps([members, tried({name: value for (_, name), value in classes.items()})]))
"""
MODULES = [
    "sagemaker.serve.spec.inference_spec",
    "sagemaker.serve.marshalling.custom_payload_translator",
    "sagemaker.serve.builder.schema_builder",
]
CODECS = {
    "sdk2": ["sagemaker.base_serializers", "sagemaker.base_deserializers"],
    "sdk3": ["sagemaker.core.serializers.base", "sagemaker.core.deserializers.base"],
}
# A `SchemaBuilder` never picks these by itself.
REFUSED = {
    f"{name}{role}"
    for role in ("Serializer", "Deserializer")
    for name in (
        "Base",
        "SimpleBase",
        "Identity",
        "JSONLines",
        "SparseMatrix",
        "LibSVM",
        "Record",
        "Stream",
    )
} | {"CSVDeserializer"}


@pytest.fixture(scope="module", params=CODECS)
def real(request):
    command = [ASSETS / request.param / "bin/python", "-c", TRIES + WALKS]
    output = subprocess.check_output([*command, *MODULES, *CODECS[request.param]])
    return json.loads(output.splitlines()[-1])


def test_each_class_has_a_stand_in_or_is_refused_by_name(real):
    for module, name, _ in real[0]:
        if name in REFUSED:
            with pytest.raises(LoadError, match=f"uses {module}.{name}, for which"):
                unpickling.load(f"c{module}\n{name}\n.".encode(), str)
        else:
            assert unpickling.load(f"c{module}\n{name}\n.".encode(), str).__module__ == sdk.__name__


def test_the_classes_that_users_extend_have_every_member(real):
    members = {name: set(public) for _, name, public in real[0]}
    assert members["InferenceSpec"] - set(dir(sdk.InferenceSpec)) == {"load", "invoke"}
    assert members["CustomPayloadTranslator"] - set(dir(sdk.CustomPayloadTranslator)) == {
        "serialize_payload_to_bytes",
        "deserialize_payload_from_stream",
    }
    translator = sdk.CustomPayloadTranslator("a/in")
    assert (translator.CONTENT_TYPE, translator.ACCEPT) == ("a/in", "application/custom")
    for name in members["SchemaBuilder"]:
        with pytest.raises(AttributeError, match=f"does not support SchemaBuilder.{name}"):
            getattr(sdk.SchemaBuilder(), name)


def test_the_codecs_give_what_the_real_ones_give(real):
    exec(TRIES, scope := {})
    assert scope["tried"](vars(sdk)) == real[1]
