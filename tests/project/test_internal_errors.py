"""A file is called damaged only when a check of it failed. A bug in qconvert is reported as one."""

import io
import pickle
import sys
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import fuzz
import numpy as np
import pytest
from cases import CASES, CONVNET, ROOT
from scripts import run

from qconvert.errors import BadFile, BadInput, QconvertError
from qconvert.formats import read
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.records import Global, Record, unpickle
from qconvert.formats.containers.torch_files import SavedStorage
from qconvert.migrate.state_dict import write_checkpoint
from qconvert.model.arrays import Array
from qconvert.model.checks import fits
from qconvert.script.values import Instance

pytestmark = pytest.mark.filterwarnings("ignore")
STATE, SCRIPT, FROZEN, MODULE = (CONVNET / f"{name}.pt" for name in ("state_dict", "scripted", "frozen", "module"))
STREAM = CASES / "torch-1.4/convnet/state_dict.pt"
ARTIFACT = ROOT / "fixtures/artifacts/v1/torch-2.13--convnet--scripted.pt--x86.safetensors"
INTERNAL_ERROR = 70


def raising(kind):
    def bug(*args, **kwargs):
        raise kind("planted")

    return bug


@contextmanager
def on_each_call(action):
    """Gives `action` the code of each of qconvert's functions as it starts. What it raises, that function raises."""

    def profile(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("qconvert."):
            action(frame.f_code)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def functions_called_by(work):
    """The first of each source file, which is where one stage of the work begins."""
    work()  # fills the caches, so that each later run calls the same functions
    found = {}
    with on_each_call(lambda code: found.setdefault(code.co_filename, code)):
        work()
    return [code for name, code in found.items() if name.endswith(".py")]


def bug_in(function, kind):
    return on_each_call(lambda code: code is function and raising(kind)())


def functions_that_hide_a_bug(work):
    functions, hiding = functions_called_by(work), set()
    assert len(functions) > 4
    for function, kind in product(functions, [AttributeError, KeyError, TypeError, ValueError]):
        if kind is ValueError and Path(function.co_filename).parent.name == "model":
            continue  # its checks of arrays run in the same `try` as NumPy's, which raise ValueError
        with suppress(kind), bug_in(function, kind):
            try:
                work()
            except QconvertError:
                hiding.add((function.co_qualname, kind.__name__))
    return hiding


@pytest.mark.parametrize("path", [STATE, STREAM, SCRIPT, FROZEN, MODULE, ARTIFACT], ids=lambda path: path.name)
def test_a_bug_in_a_reader_is_not_blamed_on_the_file(cli, path):
    assert functions_that_hide_a_bug(lambda: read(path)) == set()
    functions = functions_called_by(lambda: read(path))
    with bug_in(functions[len(functions) // 2], KeyError):
        message = cli("inspect", path, status=INTERNAL_ERROR).err.splitlines()[-1]
    assert "fault in qconvert" in message and "damaged" not in message


def test_a_bug_in_the_interpreter_is_not_blamed_on_the_input():
    assert functions_that_hide_a_bug(lambda: run("return torch.add(1, 2)")) == set()


def test_the_fuzzer_does_not_take_a_disguised_bug_for_a_refusal():
    def step():
        try:
            raising(KeyError)()
        except KeyError as error:
            raise BadFile("it is damaged") from error

    with pytest.raises(KeyError, match="planted"):
        fuzz.succeeds(step)
    assert not fuzz.succeeds(raising(BadFile))


@pytest.mark.parametrize(
    ("kind", "fitting", "others"),
    [
        (int, 1, [True, 1.0, None]),
        (Array | None, np.ones(1), [1, [1]]),
        (list[int], (1, 2), ["", [1, "2"], {1: 2}]),
        (tuple[str, list[int]], ["a", []], [("a",), ("a", [], 1), ("a", 1)]),
        (dict[str, int], {"a": 1}, [{1: 1}, {"a": "1"}, [("a", 1)]]),
    ],
)
def test_a_value_fits_its_annotation_only(kind, fitting, others):
    assert fits(fitting, kind) and not any(fits(other, kind) for other in others)


@pytest.mark.parametrize(
    "data",
    [
        b"\xff",
        b"R",
        b"Q",
        b"K\1)R",
        b"K\1Nb",
        b"N(K\1\x90",
        b"\x91",
        b"}]K\1s",
        b"h\7",
        b"ccollections\nOrderedDict\nK\1\x85R",
        b"ccollections\nOrderedDict\n]]K\1\x86a\x85R",
        b"\x96" + b"\xff" * 8,
    ],
)
def test_a_pickle_with_a_wrong_instruction_is_refused(data):
    with pytest.raises(BadFile, match="pickle is truncated or damaged"):
        unpickle(io.BytesIO(b"\x80\2" + data + pickle.STOP), lambda identity: identity)


def tensor(*args, builder="_rebuild_tensor_v2", kind="FloatStorage"):
    return Global("torch._utils", builder)(SavedStorage(Global("torch", kind), "0", "cpu", 4, lambda: bytes(16)), *args)


def quantized(*parameters):
    return tensor(
        0, (2, 2), (2, 1), ("per_tensor_affine", *parameters), builder="_rebuild_qtensor", kind="QInt8Storage"
    )


def packed(name, *state):
    return Record(Global("__torch__.torch.classes", name), (), state=state)


VECTOR, WEIGHT = tensor(0, (4,), (1,)), quantized(1.0, 0)


@pytest.mark.parametrize(
    "record",
    [
        tensor(0, (4,)),
        tensor(0, 4, (1,)),
        tensor(0, (0, 2**70), (1, 1)),
        tensor(0, (1,) * 99, (1,) * 99),
        tensor(0, (4,), (1,), False, None, [1]),
        quantized(1.0),
        quantized("1.0", 0),
        quantized(1.0, 10**30),
        quantized([1.0, [2.0]], [0, 0], 0),
        packed("quantized.LinearPackedParamsBase", WEIGHT, None, None),
        packed("quantized.Conv2dPackedParamsBase", "2", [VECTOR], []),
        packed("quantized.Conv2dPackedParamsBase", 3, [], [None, WEIGHT, None]),
        packed("quantized.Conv2dPackedParamsBase", WEIGHT, None, [VECTOR], [], [], VECTOR),
        packed("quantized.EmbeddingPackedParamsBase", 1, [VECTOR], [], [8]),
        packed("rnn.CellParamsBase", "quantized_dynamic", [], [], [], []),
        packed("sparse.LinearPackedParamsBase", WEIGHT, None, [1]),
        packed("xnnpack.LinearOpContext", VECTOR, None, "low", None),
        Record(Global("torch", "ScriptObject"), (), state=((), 1)),
        Global("builtins", "complex")("a", 1),
    ],
)
def test_a_record_of_the_wrong_type_or_length_is_refused(record):
    with pytest.raises(BadFile):
        Decoder().decode(record)


@pytest.mark.parametrize(
    "body",
    [
        "return CONSTANTS.c0",
        "return annotate(int)",
        "return self.absent()",
        "return torch.append()",
        "return torch.get()",
        "return torch.size(1)",
        "return ops.quantized.linear_prepack()",
        "return ops.quantized.conv2d_stride(1)",
        "return [1][2]",
        "return {[]: 1}",
        "return __torch__.M(1)",
        "a = 1\nreturn a()",
        "a = 1\na.b = 2",
        "a, b = [1]",
        "import os",
        "for i in range(None):\n  pass",
        "with self, self:\n  pass",
    ],
)
def test_a_program_with_wrong_types_is_refused(body):
    with pytest.raises((BadFile, BadInput)):
        run(body)


@pytest.mark.parametrize(("name", "value"), [("scale", {}), ("zero_point", "a"), ("zero_point", 1e308)])
def test_an_output_scale_of_the_wrong_type_is_refused_when_unpacking(tmp_path, name, value):
    model = read(SCRIPT)
    model.root.attributes["fc"].attributes[name] = value
    with pytest.raises(BadFile, match=name):
        write_checkpoint(model, tmp_path / "state_dict.pt")


@pytest.mark.parametrize("weights", [None, [1]])
def test_recurrent_weights_that_are_no_pairs_are_refused_when_unpacking(tmp_path, weights):
    model = read(SCRIPT)
    model.root.attributes["_all_weight_values"] = weights
    with pytest.raises(BadFile, match="_all_weight_values"):
        write_checkpoint(model, tmp_path / "state_dict.pt")


def test_a_module_among_the_arguments_of_a_tensor_is_refused():
    decoder, module = Decoder(), Global("__torch__", "M")()
    decoder.decoded[module] = Instance("__torch__.M")
    with pytest.raises(BadFile, match="is given a module"):
        decoder.decode(tensor(0, (4,), (1,), False, module))
