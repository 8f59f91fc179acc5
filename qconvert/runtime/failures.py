"""Errors from operators. Bad arguments become a `BadInput`, and a bug in qconvert stays as it is."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from qconvert.errors import BadInput, QconvertError, summary
from qconvert.runtime.aten import fits
from qconvert.tensors import is_tensor, tensors_in

# What torch's C++ checks raise.
TORCH_ERRORS = (RuntimeError, IndexError, NotImplementedError, ValueError)


@contextmanager
def explained(
    operator: str, layer: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """Adds the layer's name to an operator's error, and turns an error caused by its arguments into a `BadInput`.

    The arguments are the cause if torch rejects them, if a float tensor is given for a quantized one or the reverse,
    or (checked only when `kwargs` is given) if they fit no schema. Any other exception is a bug, and is re-raised.
    """
    try:
        yield
    except QconvertError as error:
        error.layer = error.layer or layer or None
        raise
    except Exception as error:
        is_refused_by_torch = type(error) in TORCH_ERRORS or type(error).__module__.startswith("torch")
        is_wrong_tensor = isinstance(error, AttributeError) and is_tensor(error.obj)
        is_refused_by_torch |= isinstance(error, MemoryError)  # NumPy's counterpart of torch's failure to allocate
        if not (is_refused_by_torch or is_wrong_tensor or (kwargs is not None and not fits(operator, args, kwargs))):
            raise
        raise bad_arguments(operator, layer, args, error) from error


def bad_arguments(operator: str, layer: str, args: object, error: Exception) -> BadInput:
    reason = "there is not enough memory" if "allocate" in str(error) else summary(error)
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors_in(args)[:3])
    given = f" on input of shape {shapes}" if shapes else ""
    return BadInput(f"{operator} failed{given} ({reason})", layer=layer or None)
