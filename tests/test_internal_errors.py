"""A file is called damaged only when a check of it failed. A bug in qconvert is reported as one."""

import io
import pickle

import fuzz
import numpy as np
import pytest
from cases import CASES, CONVNET, ROOT
from scripts import run

from qconvert.errors import BadFile, BadInput
from qconvert.formats import read
from qconvert.formats.containers import Storage
from qconvert.formats.decoder import Decoder
from qconvert.formats.records import Global, Record, unpickle
from qconvert.migrate.state_dict import write_checkpoint
from qconvert.model.arrays import Array
from qconvert.model.checks import fits
from qconvert.script import interpreter
from qconvert.script.values import Instance

pytestmark = pytest.mark.filterwarnings("ignore")
STATE, SCRIPT, FROZEN, MODULE = (CONVNET / f"{name}.pt" for name in ("state_dict", "scripted", "frozen", "module"))
STREAM = CASES / "torch-1.4/convnet/state_dict.pt"
ARTIFACT = ROOT / "fixtures/artifacts/v1/torch-2.13--convnet--scripted.pt--x86.safetensors"
INTERNAL_ERROR = 70

# A function of each stage of reading, and a valid file that reaches it.
STAGES = {
    "formats.containers.is_ignored_member": STATE,
    "formats.containers.storage_fields": STREAM,
    "formats.records.check_keys": STATE,
    "formats.records._pop": STREAM,
    "formats.decoder._checked_layout": STATE,
    "formats.states.pack_convolution": FROZEN,
    "formats.state_dict._LayerBuilder.take": STATE,
    "formats.pickled_module._from_tuple": MODULE,
    "formats.archive._restore_one_dimension": SCRIPT,
    "formats.archive.StateHost.operate": SCRIPT,
    "formats.artifact.checksum": ARTIFACT,
    "formats.manifest._geometry": ARTIFACT,
    "engines.base.LayerSpec.ungrouped": ARTIFACT,
    "model.layers._checked_bias": SCRIPT,
    "script.source.Source._parse": SCRIPT,
    "script.annotations.parts": SCRIPT,
    "script.interpreter.Interpreter._store": SCRIPT,
}


def raising(kind):
    def bug(*args, **kwargs):
        raise kind("planted")

    return bug


@pytest.mark.parametrize("kind", [AttributeError, KeyError, TypeError, ValueError])
@pytest.mark.parametrize("stage", STAGES)
def test_a_bug_in_a_reader_is_not_blamed_on_the_file(cli, monkeypatch, stage, kind):
    monkeypatch.setattr(f"qconvert.{stage}", raising(kind))
    with pytest.raises(kind, match="planted"):
        read(STAGES[stage])
    message = cli("inspect", STAGES[stage], status=INTERNAL_ERROR).err.splitlines()[-1]
    assert "fault in qconvert" in message and "damaged" not in message


def test_a_bug_in_the_interpreter_is_not_blamed_on_the_input(monkeypatch):
    monkeypatch.setattr(interpreter, "operator_name", raising(KeyError))
    with pytest.raises(KeyError, match="planted"):
        run("return torch.add(1, 2)")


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
    return Global("torch._utils", builder)(Storage(Global("torch", kind), "0", "cpu", 4, lambda: bytes(16)), *args)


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
