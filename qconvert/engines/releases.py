"""How each release of torch rounds a float input on x86. The ways differ in about four values of a million."""

import re
from typing import Literal, NamedTuple

from qconvert.errors import Unsupported

# "fused" is round(fma(x, 1/scale, zero_point)), and "after" is round(x * (1/scale)) + zero_point.
ZeroPoint = Literal["fused", "after"]


class InputRounding(NamedTuple):
    quantize: ZeroPoint  # in `quantize_per_tensor`, and in the operators that call it
    fbgemm_dynamic: ZeroPoint  # in fbgemm's dynamic linear layer, which quantizes with its own code


DEFAULT_RELEASE = "2.13"
OLDEST = 1, 6
# Each row applies to the releases after the previous row's, up to and including its own.
ROUNDINGS = {
    "2.12": InputRounding("after", "fused"),
    "2.13": InputRounding("fused", "fused"),
    "2.16": InputRounding("after", "after"),
}


def release_of(version: str) -> str:
    """Returns "2.16" for "2.16.0+cu132". Raises Unsupported for a release whose rounding is not known."""
    found = re.fullmatch(r"(\d{1,2}\.\d{1,2})(\.\d[\w.]*)?(\+[\w.]+)?", version) if isinstance(version, str) else None
    *_, newest = ROUNDINGS
    if not (found and OLDEST <= _numbers(found[1]) <= _numbers(newest)):
        raise Unsupported(
            f"qconvert does not know how torch {version!r} rounds",
            "Name a release from {}.{} to {}, as a string.".format(*OLDEST, newest),
        )
    return found[1]


def input_rounding(release: str) -> InputRounding:
    return next(rounding for last, rounding in ROUNDINGS.items() if _numbers(release) <= _numbers(last))


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))
