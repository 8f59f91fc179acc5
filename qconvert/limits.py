"""Resource limits for untrusted files. Each is far above what real models need; an environment variable raises it."""

import os
from dataclasses import dataclass

from qconvert.errors import OverLimit

MEGABYTE = 1 << 20


@dataclass(frozen=True)
class Limit:
    name: str
    default: int
    counts: str

    @property
    def variable(self) -> str:
        return f"QCONVERT_MAX_{self.name.upper()}"

    @property
    def value(self) -> int:
        setting = os.environ.get(self.variable, str(self.default))
        if not setting.isdecimal():
            raise OverLimit(f"{self.variable} is {setting!r}", "Set it to a whole number.")
        return int(setting)

    def check(self, amount: int) -> None:
        if amount > self.value:
            raise self.error()

    def error(self) -> OverLimit:
        return OverLimit(
            f"it exceeds the limit of {self.value:,} {self.counts}",
            f"If you trust the file, raise the limit with the environment variable {self.variable}.",
        )


class Budget:
    """A running total that raises OverLimit when it passes a limit. Spending a negative amount gives some back."""

    def __init__(self, limit: Limit) -> None:
        self.limit, self.left = limit, limit.value

    def spend(self, amount: int = 1) -> None:
        self.left -= amount
        if self.left < 0:
            raise self.limit.error()


ZIP_MEMBERS = Limit("zip_members", 500_000, "members in a zip file")
INFLATED_BYTES = Limit("inflated_bytes", 256 * MEGABYTE, "decompressed bytes beyond 32 times the file's size")
PICKLE_BYTES = Limit("pickle_bytes", 256 * MEGABYTE, "bytes in a pickle, not counting tensors")
PICKLE_STEPS = Limit("pickle_steps", 5_000_000, "instructions in a pickle")
KEY_VALUES = Limit("key_values", 100, "values in one dictionary key")
NESTING = Limit("nesting", 100, "levels of nested modules and containers")
VALUES = Limit("values", 2_000_000, "values in a model, or items in one list or string")
VIEW_BYTES = Limit("view_bytes", 256 * MEGABYTE, "tensor bytes beyond twice the size of their storages")
SOURCE_BYTES = Limit("source_bytes", 64 * MEGABYTE, "bytes of TorchScript source")
SOURCE_FILE_BYTES = Limit("source_file_bytes", 4 * MEGABYTE, "bytes in one file of TorchScript source")
SOURCE_DEPTH = Limit("source_depth", 150, "levels of nesting in TorchScript source")
CALL_DEPTH = Limit("call_depth", 64, "nested TorchScript calls")
LOOP_TURNS = Limit("loop_turns", 100_000, "iterations of TorchScript loops in one call")
STEPS = Limit("steps", 2_000_000, "interpreter operations in one call")
LISTED_CALLS = Limit("listed_calls", 50_000, "operators in a graph whose quantization is folded")
ITEMS = Limit("items", 50_000_000, "items of lists and strings handled in one call")
