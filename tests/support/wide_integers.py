"""Values that neither int32 nor a float can hold, and operators that an export must get exactly right on them."""

import torch

EDGES = [1_700_000_123_456, -1_700_000_123_457, 2**63 - 1, -(2**63) + 1, 2**53 + 1, 2**31, -7, 1]
_generator = torch.Generator().manual_seed(0)
_of_every_size = torch.randint(-(2**62), 2**62, (31, 8), generator=_generator) >> torch.arange(0, 62, 2)[:, None]
LARGE_INTEGERS = torch.cat([torch.tensor([EDGES]), torch.where(_of_every_size == 0, 3, _of_every_size)])
INT64_OPERATORS = {
    "floor": lambda x: x.div(1000, rounding_mode="floor"),
    "floor by each": lambda x: x[:, None].div(x, rounding_mode="floor"),
    "trunc": lambda x: x.div(-7, rounding_mode="trunc"),
    "remainder": lambda x: x % 97,
    "fmod": lambda x: x.fmod(2**40 + 1),
    "square": lambda x: x**2,
    "sum": lambda x: x.sum(1),
}
