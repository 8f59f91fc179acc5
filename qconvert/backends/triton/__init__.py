"""The `triton` backend: GPU kernels with the bits and the strides of `exact`. This file alone imports without Triton.

backend.py runs one operator at a time, and fusion.py the fused nodes of a graph. The other files hold the kernels.
"""

import os
from importlib.util import find_spec

import torch

LOWEST_CAPABILITY = (8, 0)  # Triton cannot put int8 products on the tensor cores of older cards
LOWEST_VERSION = "3.6"
NEEDS = (
    f"Triton {LOWEST_VERSION} or later, and an NVIDIA GPU of compute capability {LOWEST_CAPABILITY[0]}.0 or later "
    "(on a CPU, TRITON_INTERPRET=1)"
)


def is_available(device: torch.device) -> bool:
    if device.type == "cpu":
        is_served = os.environ.get("TRITON_INTERPRET") == "1"
    else:
        is_nvidia = device.type == "cuda" and torch.cuda.is_available() and not torch.version.hip
        is_served = is_nvidia and torch.cuda.get_device_capability(device) >= LOWEST_CAPABILITY
    return is_served and find_spec("triton") is not None and has_version(LOWEST_VERSION)


def has_version(lowest: str) -> bool:
    import triton

    return torch.torch_version.TorchVersion(triton.__version__) >= lowest
