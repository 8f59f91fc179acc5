"""Hazards: things that qconvert computes correctly, but that go wrong elsewhere or suggest a mistake in the model."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qconvert.engines import ENGINES, Engine
from qconvert.engines.base import bias_in_accumulator_steps
from qconvert.ir.ops import op_def
from qconvert.model import Layer
from qconvert.verify.oracles.answer import Answer, Integers
from qconvert.verify.oracles.pooling import Sizes
from qconvert.verify.oracles.weighted import Weighted
from qconvert.verify.report import Hazard, percent
from qconvert.verify.saturation import saturation

CLIPPING_THRESHOLD = 0.5
REMEDIES = {
    "saturation": "Run it with qconvert's default backend, or with qnnpack. "
    "For stock torch on x86, quantize the weights to -64..64.",
    "engine fault": "Run it with qconvert. For stock torch, use {}.",
    "bias overflow": "Raise the minimum scale (eps) of the weight observer, or prune the channel, and quantize again.",
    "unequal cat": "Concatenate with FloatFunctional.cat, and calibrate again.",
    "clipping": "Check the input's preprocessing, or calibrate on data like it.",
}


def of_node(
    engine: Engine, name: str, operator: str, args: tuple[Any, ...], answer: Answer, seeded: bool
) -> Iterator[Hazard]:
    """The hazards of one node. Bias overflow and clipping are skipped for seeded inputs, whose scale is made up."""
    layer = next((value for value in args if isinstance(value, Layer)), None)
    if isinstance(layer, Weighted):
        if bug := engine.known_bug(layer):
            yield _engine_fault(engine, name, bug, " or ".join(_correct_engines(layer)) or "float for this layer")
        if found := saturation(engine, layer, answer):
            where = "on any x86 CPU" if found.despite_vnni else "on a CPU without VNNI"
            given = "for seeded inputs up to 255" if seeded else "for this input"
            detail = f"{where}, stock torch's 16-bit sums change {percent(found.share)} of its outputs {given}"
            yield _hazard("saturation", name, detail, found.share)
        if op_def(operator).mode == "static" and not seeded:
            yield from bias_overflow(name, layer, args[0].qparams.scale, "its input scale")
    is_qnnpack_pool = operator in QNNPACK_POOL_BUGS and engine.has_pooling_bugs
    if is_qnnpack_pool and args[0].is_bytes and not args[0].offset and (bug := QNNPACK_POOL_BUGS[operator](*args[1:])):
        yield _engine_fault(engine, name, bug, "x86, fbgemm or onednn, or float for this layer")
    if operator == "unequal_cat":
        yield _unequal_cat(name, args[0], answer)
    elif not seeded and (share := _clipped(answer)) > CLIPPING_THRESHOLD:
        yield _hazard("clipping", name, f"{percent(share)} of its outputs lie outside what its scale can hold", share)


def _correct_engines(layer: Layer) -> Iterator[str]:
    for name, engine in ENGINES.items():
        if engine.is_in_torch and not (engine.unsupported_reason(layer) or engine.known_bug(layer)):
            yield name


def _engine_fault(engine: Engine, name: str, bug: str, alternatives: str) -> Hazard:
    detail = f"stock torch's {engine.name} engine gives wrong values for {bug}"
    return Hazard("engine fault", name, detail, REMEDIES["engine fault"].format(alternatives))


def _max_pool_bug(kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> str | None:
    """qnnpack pads by repeating the edge. That value is in the window anyway, unless dilation skips it."""
    is_wrong = any(size > 1 and pad and gap > 1 for size, pad, gap in zip(kernel, padding, dilation, strict=True))
    return "a max pool with padding and dilation on one axis" if is_wrong and _on_qnnpack(kernel, ceil_mode) else None


def _average_pool_bug(
    kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, count_include_pad: bool, divisor: int | None
) -> str | None:
    """qnnpack always divides by the size of the kernel."""
    if not _on_qnnpack(kernel, ceil_mode):
        return None
    if divisor:
        return "an average pool with divisor_override" if divisor != math.prod(kernel) else None
    return "a padded average pool with count_include_pad=False" if any(padding) and not count_include_pad else None


def _on_qnnpack(kernel: Sizes, ceil_mode: bool) -> bool:
    """Whether torch runs a quint8 pool with qnnpack's kernel, and not its own."""
    return len(kernel) < 3 and not ceil_mode


QNNPACK_POOL_BUGS: dict[str, Callable[..., str | None]] = {"max_pool": _max_pool_bug, "avg_pool": _average_pool_bug}


def bias_overflow(name: str, layer: Weighted, input_scale: float, which_scale: str) -> Iterator[Hazard]:
    overflows = bias_in_accumulator_steps(layer, input_scale) >= 2.0**31
    if overflows.any():
        detail = (
            f"at {which_scale} of {input_scale:.3g}, the bias of {overflows.sum()} of {len(overflows)} channels "
            "does not fit the int32 that qnnpack and onnxruntime hold it in"
        )
        yield _hazard("bias overflow", name, detail, float(overflows.mean()))


def _unequal_cat(name: str, tensors: list[Integers], answer: Answer) -> Hazard:
    scales, share = [x.qparams.scale for x in tensors], _clipped(answer, counts_negatives=True)
    detail = (
        f"torch.cat is given unlike scales ({min(scales):.3g} to {max(scales):.3g}) or zero points, "
        f"and keeps the first, which clips {percent(share)} of its outputs"
    )
    return _hazard("unequal cat", name, detail, share)


def _clipped(answer: Answer, counts_negatives: bool = False) -> float:
    if answer.qparams is None or answer.qparams.dtype is not np.uint8:
        return 0.0
    scale, zero_point, _ = answer.qparams
    # A zero point of 0 often replaces a ReLU, so negative values that it cuts off do not count as clipped.
    has_floor = counts_negatives or (zero_point > 0 and not answer.relu)
    below = np.count_nonzero(answer.real < (-1.5 - zero_point) * scale) if has_floor else 0
    return float(below + np.count_nonzero(answer.real > (256.5 - zero_point) * scale)) / answer.real.size


def _hazard(kind: str, name: str, detail: str, share: float) -> Hazard:
    return Hazard(kind, name, detail, REMEDIES[kind], share)
