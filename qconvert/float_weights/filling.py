"""Gives each parameter and buffer of the float class its value from the file, or refuses."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qconvert.float_weights.norms import fold_out
from qconvert.float_weights.probe import Probe
from qconvert.float_weights.saved import NAMELESS, Saved
from qconvert.frontends.eager.entries import Mismatch
from qconvert.frontends.eager.sparse import take_tensor
from qconvert.frontends.eager.weight_norm import match_weight_norm
from qconvert.model import Layer
from qconvert.model.tree import join
from qconvert.script.values import Instance
from qconvert.torch_compat import buffers_of, parameters_of, unsaved_buffers_of

# Matches keys that only quantization needs: observers, copies beside a packed weight, and the scales in an FX graph.
QUANTIZING = re.compile(
    r"(^|\.)(activation_post_process|observer|weight_fake_quant|_packed_params)(\.|_\d)|_(scale|zero_point)_\d+$"
)
# Two copies of one weight differ by their rounding, which in 4 bits is about a tenth of its norm.
TIED_ERROR = 0.25
NOT_SAVED = (
    "Give the class that was quantized, built with the same arguments. If this is it, the file does not hold these "
    "values: try the model saved in another form."
)
NAMES_LOST = "It has lost its names, as when frozen, and order and shape do not settle them. Give the unfrozen model."
Place = tuple[str, str]  # a module's path, and the key of one of its tensors


def fill(saved: Saved, probe: Probe) -> list[str]:
    """Replaces the tensors of `saved.modules`. Returns the names of the batch norms that became identities."""
    entries, identities = saved.entries, fold_out(saved, probe)
    places: dict[int, list[Place]] = {}  # a tied weight, or one in a shared module, has several places
    for path, module in saved.modules.items():
        name = saved.names[path]
        match_weight_norm(module, name, entries)
        for key, own in (parameters_of(module) | buffers_of(module)).items():
            if own is not None:
                places.setdefault(id(own), []).append((path, key))
            elif _is_zero(entries.values.get(join(name, key))):  # old releases packed zeros for no bias
                entries.ignore(name, key)
        for state in entries.extra_state(name, module).values():
            module.set_extra_state(state)
    for tied in places.values():
        if (value := _value(tied, saved)) is not None:
            for path, key in tied:
                setattr(saved.modules[path], key, value)
    _ignore_the_rest(saved)
    try:
        entries.check()
    except Mismatch as error:  # its own remedies are for running the model
        raise Mismatch(error.cause, NAMES_LOST if saved.has_lost_names else NOT_SAVED) from None
    return identities


def _value(places: list[Place], saved: Saved) -> Tensor | None:
    entries, (first_path, first_key) = saved.entries, places[0]
    module, first_name = saved.modules[first_path], join(saved.names[first_path], first_key)
    own, found = getattr(module, first_key), {}
    for path, key in places:
        tensor = take_tensor(entries, saved.names[path], key)
        name = join(saved.names[path], key)
        if tensor is not None and (nn.parameter.is_lazy(own) or entries.fits(name, tensor.shape, own.shape)):
            # torch's float convolution is wrong for some strides that packed weights have, as of a 3x1 kernel.
            order = torch.contiguous_format if tensor.layout == torch.strided else torch.preserve_format
            dtype = torch.promote_types(tensor.dtype, torch.float32) if own.is_floating_point() else own.dtype
            found[name] = tensor.to(dtype, copy=True, memory_format=order)
        elif tensor is not None:
            return None
    if not found:
        if first_key == "num_batches_tracked":  # only training reads it
            return torch.tensor(0)
        if first_key not in unsaved_buffers_of(module):
            entries.miss(first_name)
        return None
    # Quantizing unties a weight. The copy with the most distinct values is the one that was rounded least.
    best = max(found, key=lambda name: len(found[name].unique()) if len(found) > 1 else 0)
    for name in found.keys() - {best}:
        if (found[name].double() - found[best].double()).norm() > TIED_ERROR * found[best].double().norm():
            entries.differ(name, f"unlike {best}", "the same tensor")
    return nn.Parameter(found[best], requires_grad=False) if isinstance(own, nn.Parameter) else found[best]


def _ignore_the_rest(saved: Saved) -> None:
    """Marks what the float class does not need. Any other entry that is left over shows that it is the wrong class."""
    entries = saved.entries
    attributes = {
        join(saved.names[path], key)
        for path, module in saved.modules.items()
        for key, value in vars(module).items()
        if isinstance(value, Tensor | list | tuple | dict)  # TorchScript saves these too
    }
    for key, value in entries.values.items():
        owner, _, last = key.rpartition(".")
        is_output = last in ("scale", "zero_point") and entries.holds(owner, "zero_point")
        # Among nameless tensors, one that is left over may be a weight that was not placed.
        is_constant = NAMELESS.match(key) and not (saved.has_lost_names and np.size(value) > 1)
        is_tensor = isinstance(value, np.ndarray | Layer | Instance)
        if is_output or is_constant or not is_tensor or QUANTIZING.search(key) or {key, owner} & attributes:
            entries.ignore("", key)


def _is_zero(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.any()
