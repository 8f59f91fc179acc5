"""The float and the dynamic recurrent modules. Each makes the initial state, and calls one operator."""

from collections.abc import Sequence
from typing import Any

from qconvert.folding.fx.calls import Emit, Module, Untranslatable
from qconvert.folding.graphs import GET_ITEM, MethodInput
from qconvert.ir import Value


def _state(emit: Emit, module: Module, x: Any, hx: Any, is_lstm: bool, batch_axis: int, *leading: int) -> Any:
    """The state that is given, or else zeros. That of an LSTM is a list of two tensors."""
    emit.require_rank(x, 2 + len(leading), module)
    if hx is None or (isinstance(hx, MethodInput) and hx.default == "None"):
        zeros = emit("new_zeros", x, [*leading, emit("size", x, batch_axis), module["hidden_size"]])
        default = (zeros, zeros) if is_lstm else zeros
        hx = default if hx is None else emit.or_else(hx, default)
    return [emit(GET_ITEM, hx, index) for index in (0, 1)] if is_lstm and isinstance(hx, Value) else hx


def recurrent(op: str, weights: list[Any], emit: Emit, module: Module, x: Any, hx: Any = None) -> Any:
    is_lstm, (depth, is_bidirectional, batch_first) = "lstm" in op, module.each("num_layers bidirectional batch_first")
    if module.get("proj_size"):
        raise Untranslatable(f"its LSTM {module.path} has projections")
    hx = _state(emit, module, x, hx, is_lstm, int(not batch_first), depth * (1 + bool(is_bidirectional)))
    results = emit(op, x, hx, weights, bool(module["bias"]), depth, 0.0, False, is_bidirectional, batch_first)
    output, *state = (emit(GET_ITEM, results, index) for index in range(2 + is_lstm))
    return output, tuple(state) if is_lstm else state[0]


def float_recurrent(kind: str, emit: Emit, module: Module, x: Any, hx: Any = None) -> Any:
    weights = [module[name] for names in module["_all_weights"] for name in names]
    return recurrent(cell_kind(kind, module), weights, emit, module, x, hx)


def cell_kind(kind: str, module: Module) -> str:
    return f"rnn_{module['nonlinearity']}" if kind == "rnn" else kind


def cell(op: str, weights: Sequence[Any], emit: Emit, module: Module, x: Any, hx: Any) -> Value:
    return emit(op, x, _state(emit, module, x, hx, "lstm" in op, 0), *weights)


def float_cell(kind: str, emit: Emit, module: Module, x: Any, hx: Any = None) -> Any:
    weights = module.each("weight_ih weight_hh bias_ih bias_hh")
    return cell(f"{cell_kind(kind, module)}_cell", weights, emit, module, x, hx)
