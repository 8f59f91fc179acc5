"""What only the machine code shows. It needs Triton without its interpreter, and no GPU."""

import re
from functools import cache

import kernel_checks
import pytest
import torch
from compiling import compiling_for
from graphs import plan_of
from kernel_checks import CHECKS, CPU, image_network, transformer
from native_harness import Draw

from qconvert.backends.triton import launch, tiles
from qconvert.backends.triton.fusion import Triton
from qconvert.engines import ENGINES
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher

PRODUCTS = {80: "IMMA", 90: "IGMMA"}
SMALLEST_SHARED_MEMORY = 99 * 1024  # of the cards from sm_80 on, for one program
# The fused multiply-adds that each formula has for an element of its result. All others have none.
FUSED = {"add": 2, "bias fused": 1, "float add": 1, "float fused": 1, "quantize": 1, "quantize dynamic": 1}
FUSED |= {"zero point fused": 1}
SEEDS = {kernel_checks.static_layer: 14, kernel_checks.dynamic_layer: 3, kernel_checks.add_and_mul: 8}


def count(pattern, code):
    return len(re.findall(pattern, code))


def faults(compiled, capability):
    kernel, arguments = compiled
    sass, ptx, threads = kernel.asm["sass"], kernel.asm["ptx"], 32 * kernel.metadata.num_warps
    formulas = map(arguments.get, ("FORMULA", "RESIDUAL_FORMULA", "VECTOR_LOOP", "SCALAR_LOOP"))
    per_element = sum(FUSED.get(formula, 0) for formula in formulas) + (kernel.name == "sum_bag")
    elements = arguments.get("ROWS", 1) * arguments.get("COLUMNS", tiles.ELEMENTS)
    allowed = per_element * elements // threads * (2 if kernel.name == "elementwise" else 1)  # with and without a mask
    if kernel.name == "sum_bag":
        allowed *= 16  # ptxas may unroll its loop
    found = {
        "its products are not on the tensor cores": kernel.name == "dense" and PRODUCTS[capability] not in sass,
        "it spills": count(r"\b(STL|LDL)\b", sass),
        "it needs too much shared memory": kernel.metadata.shared > SMALLEST_SHARED_MEMORY,
        "it fuses what its formula does not": count(r"\bfma\.rn\.f32", ptx) > allowed or "fma.rn.f64" in ptx,
        # An exact division is a routine with fused multiply-adds of its own.
        "ptxas has fused more": count(r"\bFFMA\b", sass) > allowed and not count(r"\b(div|rcp)\.rn", ptx),
        "ptxas is free to fuse": count(r"\b(add|sub|mul)\.f(32|64)", ptx),
        "it lacks its formula's fused multiply-add": per_element and "FFMA" not in sass,
        "it approximates": count(r"\.(ftz|approx|full)\b", ptx),
    }
    return [fault for fault, is_found in found.items() if is_found]


def assert_sound(kernels, capability):
    assert kernels
    for compiled in {id(each.kernel): each for each in kernels}.values():
        described = {name: value for name, value in compiled.arguments.items() if name.isupper()}
        assert not faults(compiled, capability), f"{compiled.kernel.name} {described}"


@pytest.mark.parametrize("capability", PRODUCTS)
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_each_kernel(check, capability, monkeypatch):
    monkeypatch.setattr(kernel_checks, "assert_identical", lambda got, expected: None)  # nothing runs
    with compiling_for(capability) as kernels:
        for seed in range(SEEDS.get(check, 2 if check is kernel_checks.fused_layers else 4)):
            check(Draw(seed))
    assert_sound(kernels, capability)


@cache
def kernels_of_an_image_network(capability, engine):
    with compiling_for(capability) as kernels:
        x = torch.zeros(1, 3, 32, 32)
        plan = plan_of(image_network(Draw(0)), Triton(ENGINES[engine], CPU), x)
        plan.run([x])
    return kernels


@pytest.mark.parametrize("capability", PRODUCTS)
def test_the_layers_of_real_models_with_every_tile(capability):
    kernels = kernels_of_an_image_network(capability, "fbgemm")
    assert_sound(kernels, capability)
    dense = [each for each in kernels if each.kernel.name == "dense"]
    in_table = {tile[:2] for pair in tiles.TILES.values() for tile in pair}
    assert {(each.arguments["ROWS"], each.arguments["COLUMNS"]) for each in dense} == in_table
    for kernel, _ in dense:
        assert "LDGSTS" in kernel.asm["sass"], "its loads wait for each other"
        assert "LDG.E.U8" not in kernel.asm["sass"], "it loads byte by byte"


def test_offsets_of_64_bits(monkeypatch):
    monkeypatch.setattr(launch, "MOST_FOR_INT32", 0)
    kernels = kernels_of_an_image_network(80, "qnnpack")
    assert {str(each.arguments["INDEX"]) for each in kernels} == {"int64"}
    assert_sound(kernels, 80)


def test_a_size_of_2_to_the_31_reaches_its_kernel_whole():
    x = QTensor(torch.empty(2**31 + 5, 1, 1, 4, dtype=torch.uint8).movedim(-1, 1), 0.1, 0)  # nothing touches its memory
    call = Dispatcher(Triton(ENGINES["x86"], CPU)).call
    with compiling_for(80) as kernels:
        call("quantized::hardswish", x, 0.1, 0)
        call("quantized::conv2d", x, kernel_checks.convolution(Draw(0), 4, 1), 0.1, 0)
        call("aten::max_pool2d", x, [1, 1])
    for kernel, arguments in kernels:
        (size,) = (name for name, value in arguments.items() if type(value) is int and value > 2**31)
        assert kernel.src.signature[size] == "i64" and str(arguments["INDEX"]) == "int64"


def test_the_checks_notice_a_product_that_is_fused_with_a_sum(monkeypatch):
    monkeypatch.setitem(launch.OPTIONS, "enable_fp_fusion", True)
    draw = Draw(0)
    with compiling_for(80) as kernels:
        call = Dispatcher(Triton(ENGINES["onednn"], CPU)).call
        call("quantized::linear", draw.quantized((4, 32)), kernel_checks.linear(draw, 32, 32), 0.1, 0)
    assert {"it fuses what its formula does not", "ptxas has fused more"} <= set(faults(kernels[0], 80))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (transformer, [(1, 5, 64), (1, 1, 64), (1, 16, 64), (3, 37, 64), (64, 512, 64)]),
        (image_network, [(2, 3, 37, 41), (1, 3, 32, 32), (1, 3, 1, 1), (16, 3, 128, 128)]),
    ],
)
def test_a_new_size_compiles_nothing(make, shapes):
    first, *others = (torch.zeros(shape) for shape in shapes)
    with compiling_for(80) as kernels:
        plan = plan_of(make(Draw(0)), Triton(ENGINES["x86"], CPU), first)
        plan.run([first])
        known, start = {id(each.kernel) for each in kernels}, len(kernels)
        for x in others:
            plan.run([x])
    assert len(kernels) > start and {id(each.kernel) for each in kernels} == known
