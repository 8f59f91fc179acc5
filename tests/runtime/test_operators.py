"""Every quantized operator against the results of stock torch 2.13, which the golden files hold."""

import pytest
import torch
from draws import CPU, Made, call_ours
from golden import golden_rows, parse_rows, row_id

from qconvert.backends import available_backends
from qconvert.model import catalog
from qconvert.model.catalog import QUANTIZED_ONLY
from qconvert.script.values import leaves
from qconvert.tensors import QTensor, data_of

pytestmark = pytest.mark.filterwarnings("ignore")
LEFT_OUT = frozenset().union(*catalog.LEFT_OUT.values())

# The `exact` backend must equal torch in every bit, except in these rows and only in the part that is named.
# That part is held to `assert_within_a_step`, like all results of the other backends.
INEXACT = {
    row: part
    for part, rows in [
        # One side rounds the scale to float32, and the other keeps a double. The integers are equal.
        (
            "scale",
            """quantized::conv1d_unpack-0 quantized::conv2d_unpack-0 quantized::conv3d_unpack-0
            quantized::conv_transpose1d_unpack-0 quantized::conv_transpose2d_unpack-0
            quantized::conv_transpose3d_unpack-0 quantized::linear_unpack-0 sparse::qlinear_unpack-0
            method::unpack-0 method::unpack-1 method::unpack-2 method::unpack-3 method::unpack-4 method::unpack-5
            method::weight-0 method::weight-1 method::weight-2 method::weight-3 method::weight-4 method::weight-5
            aten::gelu-0 aten::gelu_-0 aten::quantize_per_tensor_dynamic-0""",
        ),
        # The same, where the scale is itself the result.
        ("values", "aten::_choose_qparams_per_tensor-0"),
        # Some integers differ by one: we and torch reach them by different float arithmetic.
        (
            "values",
            """aten::leaky_relu-0 aten::leaky_relu-1 aten::leaky_relu_-0 aten::prelu-0 aten::_prelu_kernel-0
            aten::upsample_bilinear2d-0 aten::upsample_bilinear2d-1 aten::grid_sampler-0 aten::grid_sampler_2d-0
            aten::std-0 aten::std-1""",
        ),
        # Some of the integers behind these float results differ by one.
        ("values", "quantized::conv3d_dynamic-0 quantized::conv_transpose3d_dynamic-0"),
        # Float sums, whose last bits depend on the order of the additions. The recurrent rows include float16 weights.
        (
            "values",
            """quantized::linear_dynamic_fp16-0 quantized::linear_relu_dynamic_fp16-0
            quantized::linear_dynamic_fp16_unpacked_weight-0
            aten::quantized_lstm-0 aten::quantized_lstm-1 aten::quantized_gru-0 aten::quantized_gru-1""",
        ),
        # Torch has no such operators, so these are compared with its float ones.
        ("values", " ".join(row.id for row in golden_rows() if row.name.startswith("qconvert::"))),
        # Equal with AVX2 and AVX-512, but not with ATEN_CPU_CAPABILITY=default, which has no fused multiply-add.
        ("values", "quantized::embedding_byte-0 quantized::embedding_bag_byte_unpack-0"),
        # Equal on torch 2.13, but the last bits of the float gates differ on torch 2.16.
        ("values", "quantized::quantized_lstm_cell_dynamic-0 quantized::quantized_gru_cell_dynamic-0"),
    ]
    for row in rows.split()
}


def assert_within_a_step(got, expected, float_step):
    if isinstance(expected, QTensor):
        assert isinstance(got, QTensor)
        assert (got.data.dtype, got.shape, got.axis) == (expected.data.dtype, expected.shape, expected.axis)
        torch.testing.assert_close(got.scale, expected.scale, rtol=1e-6, atol=0, check_dtype=False)
        torch.testing.assert_close(got.zero_point, expected.zero_point, rtol=1e-6, atol=0, check_dtype=False)
        assert (got.data.long() - expected.data.long()).abs().max() <= 1
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5 + float_step)
    else:
        assert got == expected


def assert_equal(got, expected, except_for=None):
    pairs = {"values": (data_of(got), data_of(expected))}
    if isinstance(expected, QTensor):
        pairs |= {"scale": (got.scale, expected.scale), "zero point": (got.zero_point, expected.zero_point)}
    pairs.pop(except_for, None)
    for part, (a, b) in pairs.items():
        assert torch.equal(a, b) if isinstance(b, torch.Tensor) else a == b, part


@pytest.mark.parametrize("row", golden_rows(), ids=row_id)
def test_an_operator_gives_torchs_result(row):
    for call in row.calls():
        for backend in available_backends(CPU):
            results = call_ours(row.name, call.arguments, backend, row.engine)
            for got, expected in zip(results, call.results, strict=True):
                assert_within_a_step(got, expected, call.float_step)
                if backend == "exact":
                    assert_equal(got, expected, except_for=INEXACT.get(row.id))


def test_every_row_that_is_listed_as_inexact_exists():
    assert INEXACT.keys() - {row.id for row in golden_rows()} == set()


def flattened(arguments):
    """The tensors and plain values among the arguments, including those from which layers are made."""
    for leaf in leaves(arguments):
        if not isinstance(leaf, Made):
            yield leaf
            continue
        yield leaf.name
        yield from flattened(leaf.args)
        if leaf.ours:
            weight = leaf.ours.weight
            yield from map(torch.tensor, (weight.values, weight.scale, weight.zero_point, weight.bits))


@pytest.mark.old_kernels
def test_the_golden_files_are_complete_and_current():
    """If it fails, run fixtures/make_operator_results.py. Torch's own results vary with the CPU, by up to a step."""
    from make_operator_results import record  # it needs torch's quantized dtypes

    fresh_rows = parse_rows(*record())
    assert [(row.id, row.engine) for row in golden_rows()] == [(row.id, row.engine) for row in fresh_rows]
    for stored_row, fresh_row in zip(golden_rows(), fresh_rows, strict=True):
        for stored, fresh in zip(stored_row.calls(), fresh_row.calls(), strict=True):
            for old, new in zip(flattened(stored.arguments), flattened(fresh.arguments), strict=True):
                assert_within_a_step(old, new, 0)
                assert_equal(old, new)
            for old, new in zip(stored.results, fresh.results, strict=True):
                assert_within_a_step(old, new, fresh.float_step)


def names_in(arguments):
    return {name for made in leaves(arguments) if isinstance(made, Made) for name in (made.name, *names_in(made.args))}


@pytest.mark.old_kernels
def test_every_quantized_operator_of_torch_has_a_row_or_a_reason():
    in_torch = {
        name.partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith(("quantized::", "sparse::"))
        or (name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "QuantizedCPU"))
    }
    tested = {row.name for row in golden_rows()}.union(
        *(names_in(call.arguments) for row in golden_rows() for call in row.calls())
    )
    assert len(in_torch) > 200
    assert (in_torch | QUANTIZED_ONLY) - tested - LEFT_OUT == set()
    assert tested - catalog.SUPPORTED == set()
