"""`scan` calls a file fine only if all of it is there, and an artifact only if qconvert runs it."""

import os
import shutil
import struct
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cases import CASES, ROOT, members, write_zip
from onnx import TensorProto, helper, numpy_helper

import qconvert
from qconvert.model import Model, Origin
from qconvert.scan import examine
from qconvert.scan.reach import reachable_operators
from qconvert.script.program import Program
from qconvert.script.values import Instance

pytestmark = pytest.mark.filterwarnings("ignore")
FIXTURES = ROOT / "fixtures"
OTHERS = FIXTURES / "other_runtimes"
ARTIFACT = FIXTURES / "artifacts/v1/torch-2.13--convnet--scripted.pt--x86.safetensors"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(content, name):
    Path(name).write_bytes(content)
    return Path(name)


def assert_unreadable(path, cause):
    found = examine(Path(path))
    assert found.status == "unreadable" and cause in found.reason, found


def gguf():
    """One list of strings as metadata, and 64 values as Q8_0, which has 34 bytes for each 32."""

    def text(value):
        return struct.pack("<Q", len(value)) + value

    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 1) + text(b"tokens") + struct.pack("<IIQ", 9, 8, 2) + text(b"a") * 2
    header += text(b"weight") + struct.pack("<IQQIQ", 2, 32, 2, 8, 0)
    return header + bytes(-len(header) % 32) + bytes(68)


@pytest.mark.parametrize("name", ["sum.onnx", "sum.pte", "sum.tflite", "linear.ff", "model.gguf"])
def test_a_file_that_is_cut_off_anywhere_is_unreadable(name):
    content = gguf() if name == "model.gguf" else (OTHERS / name).read_bytes()
    shutil.copy(OTHERS / "sum.state.npz", ".")
    path = written(content, name)
    assert examine(path).status == "fine"
    used = len(content.removesuffix(b"qconvert") if name == "sum.pte" else content)
    for size in range(used - 1, 7, -1):
        os.truncate(path, size)
        is_padding = size > used - 4 and not any(content[size:used])  # a flatbuffer's last string is aligned
        assert examine(path).status == "unreadable" or (is_padding and name != "model.gguf"), size


@pytest.mark.parametrize("name", ["sum.onnx", "sum.tflite"])
def test_an_export_with_state_needs_its_state_file(name):
    shutil.copy(OTHERS / name, ".")
    assert_unreadable(name, "sum.state.npz is missing")
    written((OTHERS / "sum.state.npz").read_bytes()[:-9], "sum.state.npz")
    assert_unreadable(name, "sum.state.npz is truncated")
    np.savez("sum.state.npz", of_another_model=np.ones(1))
    assert_unreadable(name, "lacks total")


def save_with_weights_file(is_in_branch, location="weights.bin"):
    weight = numpy_helper.from_array(np.arange(300, dtype=np.float32), "w")
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [300])
    graph = helper.make_graph([helper.make_node("Identity", "w", "y")], "g", [], [y], [weight])
    if is_in_branch:
        z = helper.make_tensor_value_info("z", TensorProto.FLOAT, [300])
        flag = numpy_helper.from_array(np.array(True), "c")
        branch = helper.make_node("If", "c", "z", then_branch=graph, else_branch=graph)
        graph = helper.make_graph([branch], "outer", [], [z], [flag])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(model, "model.onnx", save_as_external_data=True, location=location)


@pytest.mark.parametrize("is_in_branch", [False, True])
def test_onnx_needs_all_of_its_weights_file(is_in_branch):
    save_with_weights_file(is_in_branch)
    options = onnxruntime.SessionOptions()  # before 1.28 it fails to fold an If that holds a weight
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert onnxruntime.InferenceSession("model.onnx", options).run(None, {})[0][-1] == 299
    assert examine(Path("model.onnx")).status == "fine"
    os.truncate("weights.bin", os.path.getsize("weights.bin") - 1)
    assert_unreadable("model.onnx", "weights.bin is cut short")
    os.remove("weights.bin")
    assert_unreadable("model.onnx", "weights.bin is missing")


def test_a_weights_file_is_not_looked_for_outside_the_folder():
    save_with_weights_file(False, "aaaweights.bin")
    content = Path("model.onnx").read_bytes()
    os.mkdir("inner"), os.rename("aaaweights.bin", "weights.bin"), os.symlink("../weights.bin", "inner/aaaweights.bin")
    for start in b"../", b"/a/", b"..\\", b"aaa":
        assert_unreadable(written(content.replace(b"aaa", start), "inner/model.onnx"), "outside its folder")


def test_a_model_and_its_weights_may_be_links_into_a_cache():
    save_with_weights_file(False)
    os.mkdir("snapshot"), os.rename("model.onnx", "1"), os.rename("weights.bin", "2")
    os.symlink("../1", "snapshot/model.onnx"), os.symlink("../2", "snapshot/weights.bin")
    assert examine(Path("snapshot/model.onnx")).status == "fine"


@pytest.mark.parametrize("size", [0, -1])
def test_a_pt2_needs_all_of_each_tensor(size):
    entries = members(FIXTURES / "pt2e/torch-2.14/static.pt2")
    name = next(name for name in entries if name.endswith("weight_0"))
    assert_unreadable(write_zip("model.pt2", entries | {name: entries[name][:size]}), "weight_0 is cut short")


def test_a_flat_pt2_needs_its_weights():
    entries = members(FIXTURES / "pt2e/torch-2.7/wrappers.pt2")
    del entries["serialized_state_dict.pt"]
    assert_unreadable(write_zip("model.pt2", entries), "its weights is missing")


def test_the_installed_torch_runs_a_fine_flatbuffer_and_qconvert_reads_what_it_saves():
    found = examine(OTHERS / "linear.ff")
    assert found.status == "fine" and "jit_module_from_flatbuffer" in found.reason
    module, x = torch.jit.jit_module_from_flatbuffer(OTHERS / "linear.ff"), torch.ones(1, 4)
    module.save("model.pt")
    torch.testing.assert_close(qconvert.load("model.pt")(x), module(x))


def test_an_artifact_with_one_wrong_bit_is_unreadable():
    content = bytearray(ARTIFACT.read_bytes())
    content[-20] ^= 1
    assert_unreadable(written(content, "model.safetensors"), "checksum")


def packed(cli, source):
    cli("pack", source, "-o", "model.safetensors")
    return examine(Path("model.safetensors"))


def test_an_artifact_with_an_unsupported_operator_is_stranded(cli):
    entries = members(CASES / "torch-2.13/convnet/scripted.pt")
    write_zip("model.pt", {name: x.replace(b"torch.dequantize(", b"torch.unheard_of(") for name, x in entries.items()})
    found = packed(cli, "model.pt")
    assert found.status == "stranded" and "aten::unheard_of" in found.reason


def test_an_artifact_without_its_recurrent_weights_is_stranded(cli):
    assert packed(cli, CASES / "torch-1.3/lstm_dangling/traced.pt").status == "stranded"


@pytest.mark.parametrize("name", ["ssd.pt", "faster_rcnn.pt"])
def test_an_operator_that_only_training_reaches_strands_no_artifact(cli, name):
    assert "torchvision::box_iou_rotated" in qconvert.read(FIXTURES / "detection" / name).program.operators
    assert packed(cli, FIXTURES / "detection" / name).status == "fine"


SOURCE = """\
class Outer(Module):
  def forward(self, x):
    _0 = __torch__.function
    inner = getattr(self, "0")
    if torch.__not__(self.training):
      y = _0((inner).forward(x, ), )
    else:
      y = (self).loss(x, )
    if self.started:
      y = torch.on_second_call(y)
    self.started = True
    if bool(x):
      y = torch.for_some_inputs(y)
    return y
  def loss(self, x):
    return torch.in_training(x)
  def exported(self, x):
    return torch.in_other_method(x)
class Inner(Module):
  __forward_hooks__ = ["hook", ]
  def forward(self, x):
    return torch.in_submodule(x)
  def hook(self, input, output):
    return torch.in_hook(output)
  def unused(self, x):
    return torch.never(x)
def function(x):
  return torch.in_function(x)
"""


def test_a_branch_is_left_out_only_if_a_fixed_flag_decides_it():
    root = Instance("__torch__.Outer", {"training": False, "started": False, "0": Instance("__torch__.Inner")})
    reached = reachable_operators(Model(root, Origin("", ""), Program({"__torch__": SOURCE}, 3)))
    expected = "on_second_call for_some_inputs in_other_method in_submodule in_hook in_function"
    assert reached == {f"aten::{name}" for name in expected.split()}
