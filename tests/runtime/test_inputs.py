"""From a file of tensors to a method's arguments, and from its result to a file."""

import ast
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from cases import CONVNET, arrays, write_zip

from qconvert import QconvertError
from qconvert.formats.inputs import bind, read_inputs, seeded_inputs
from qconvert.formats.tensor_files import read_values, write_arrays
from qconvert.script.annotations import conform
from qconvert.script.program import Program
from qconvert.tensors import QTensor, flat_arrays

MODEL = CONVNET / "scripted.pt"
PARAMETERS = dict.fromkeys(["x", "gain", "shift"])


def named(names):
    return {name: name for name in names.split()}


@pytest.mark.parametrize(
    ("names", "args", "kwargs"),
    [
        ("shift x", "", "shift x"),
        ("arr_0 arr_1", "arr_0 arr_1", ""),
        ("shift arr_0", "arr_0", "shift"),  # as numpy.savez(path, x, shift=shift) orders them
        ("images", "images", ""),
        ("X Gain", "X Gain", ""),
        ("input1 input2", "input1 input2", ""),
        ("images gain", "images gain", ""),
        ("x factor shift", "x factor shift", ""),
    ],
)
def test_inputs_that_can_mean_one_thing_are_bound_in_silence(names, args, kwargs):
    with warnings.catch_warnings(action="error"):
        assert bind(named(names), PARAMETERS) == (args.split(), named(kwargs))


@pytest.mark.parametrize("names", ["x shfit", "Shift X", "x SHIFT", "Shift", "images shift", "arr_0 x"])
def test_an_input_is_not_bound_against_its_name(names):
    with pytest.raises(QconvertError, match="Name every input"):
        bind(named(names), PARAMETERS)


@pytest.mark.parametrize("names", ["document query", "x mask", "mask arr_0", "in2 in1", "a1 b2"])
def test_names_that_show_no_order_are_refused(names):
    with pytest.raises(QconvertError, match="in which order"):
        bind(named(names), PARAMETERS)


def test_unrelated_names_do_not_fill_a_list():
    with pytest.raises(QconvertError, match="in which order"):
        bind(named("right left"), {"views": ast.parse("List[Tensor]", mode="eval").body})


def test_numbered_inputs_go_in_the_order_of_their_numbers(tmp_path):
    safetensors.torch.save_file({f"row{index}": torch.tensor(index) for index in range(12)}, tmp_path / "x.safetensors")
    members = {}
    for index in sorted(range(12), key=str):
        np.save(tmp_path / "one.npy", index)
        members[f"arr_{index}.npy"] = (tmp_path / "one.npy").read_bytes()
    for path in (tmp_path / "x.safetensors", write_zip(tmp_path / "x.npz", members)):
        assert list(read_values(path).values()) == list(range(12))


@pytest.mark.parametrize(("kind", "value"), [("int", 1.9), ("int", np.array(-0.5)), ("bool", 2), ("List[int]", [1.5])])
def test_a_number_is_not_cut_to_fit_its_parameter(kind, value):
    with pytest.raises(QconvertError, match="is no"):
        conform(value, ast.parse(kind, mode="eval").body, Program({}, 10))


def test_a_whole_float_will_do_for_an_int():
    assert repr(conform(np.array(2.0), ast.Name("int"), Program({}, 10))) == "2"


@pytest.mark.parametrize("dtype", [np.float64, np.longdouble])
def test_wide_floats_become_float32_unless_they_overflow(dtype, tmp_path):
    np.save(path := tmp_path / "x.npy", np.array([1.5, -np.inf], dtype))
    assert repr(read_inputs(path)["arr_0"]) == repr(np.array([1.5, -np.inf], np.float32))
    np.save(path, np.array([1e300], dtype))
    with pytest.raises(QconvertError, match=r"x\.npy.*too large for float32"):
        read_inputs(path)


def test_numpy_arrays_that_torch_saved_are_read(tmp_path):
    x = np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    torch.save({"x": x, "mask": torch.ones(2)}, path := tmp_path / "x.pt")
    np.testing.assert_array_equal(read_inputs(path)["x"], x, strict=True)
    torch.save({"x": range(3)}, path)
    with pytest.raises(QconvertError, match="Save only tensors"):
        read_inputs(path)


def test_a_dtype_that_cannot_be_read_is_named(tmp_path):
    safetensors.torch.save_file({"x": torch.ones(2).to(torch.float8_e4m3fn)}, path := tmp_path / "x.safetensors")
    with pytest.raises(QconvertError, match="dtype F8_E4M3"):
        read_inputs(path)


@pytest.mark.parametrize("shape", [(10**11, 10**11), (10**30,), (1,) * 70])
def test_an_impossible_shape_is_refused(shape):
    with pytest.raises(QconvertError, match="cannot be made"):
        seeded_inputs([(shape, "float32")])


def test_an_expanded_output_of_terabytes_is_refused():
    vast = torch.zeros(1, 1, dtype=torch.uint8).expand(10**6, 10**6)
    for result in (vast, QTensor(vast, 1.0, 0)):
        with pytest.raises(QconvertError, match="QCONVERT_MAX_VIEW_BYTES"):
            flat_arrays(result)


def test_an_output_named_npy_is_one_array(cli, tmp_path):
    for name in ("y.npy", "y.npz"):
        cli("run", MODEL, "--input", CONVNET / "inputs.npz", "-o", tmp_path / name)
    assert np.array_equal(np.load(tmp_path / "y.npy"), arrays(tmp_path / "y.npz")[0])
    with pytest.raises(QconvertError, match="one array"):
        write_arrays([np.ones(1)] * 2, tmp_path / "y.npy")


def test_an_output_has_the_format_that_its_suffix_names(cli, tmp_path):
    for name, status in ("y.safetensors", 0), ("y.npz", 0), ("y.pt", 2):
        cli("run", MODEL, "--input", CONVNET / "inputs.npz", "-o", tmp_path / name, status=status)
    assert np.array_equal(
        safetensors.torch.load_file(tmp_path / "y.safetensors")["arr_0"], arrays(tmp_path / "y.npz")[0]
    )
    assert not (tmp_path / "y.pt").exists()
    with pytest.raises(QconvertError, match="holds no array of <U3"):
        write_arrays([np.array("cat")], tmp_path / "y.safetensors")


@pytest.mark.parametrize("shape", [b"(4, False)", b"(4, -1)   ", b"(4, 999)  "])
def test_an_array_with_a_damaged_shape_is_refused(shape, tmp_path):
    np.save(path := tmp_path / "x.npy", np.zeros((4, 2)))
    path.write_bytes(path.read_bytes().replace(b"(4, 2), }    ", shape + b", }"))
    with pytest.raises(QconvertError, match=r"damaged shape|truncated"):
        read_values(path)
