"""The float and the dynamic recurrent modules. Each makes the initial state, and calls one operator."""

from collections.abc import Sequence
from typing import Any

from qconvert.folding.fx.calls import Emit, Module, Untranslatable
from qconvert.folding.graphs import GET_ITEM
from qconvert.ir import Value


def _zero_state(emit: Emit, module: Module, x: Any, is_lstm: bool, *sizes: Any) -> Any:
    zeros = emit("new_zeros", x, [*sizes, module["hidden_size"]])
    return [zeros, zeros] if is_lstm else zeros


def recurrent(op: str, weights: list[Any], emit: Emit, module: Module, x: Any, hx: Any = None) -> Any:
    is_lstm, (depth, is_bidirectional, batch_first) = "lstm" in op, module.each("num_layers bidirectional batch_first")
    if module.get("proj_size"):
        raise Untranslatable(f"its LSTM {module.path} has projections")
    if hx is None:
        batch = emit("size", x, int(not batch_first))
        hx = _zero_state(emit, module, x, is_lstm, depth * (1 + bool(is_bidirectional)), batch)
    elif is_lstm and not isinstance(hx, list | tuple):
        hx = [emit(GET_ITEM, hx, index) for index in (0, 1)]
    results = emit(op, x, hx, weights, bool(module["bias"]), depth, 0.0, False, is_bidirectional, batch_first)
    output, *state = (emit(GET_ITEM, results, index) for index in range(2 + is_lstm))
    return output, tuple(state) if is_lstm else state[0]


def float_recurrent(op: str, emit: Emit, module: Module, x: Any, hx: Any = None) -> Any:
    return recurrent(op, [module[name] for name in module["_flat_weights_names"]], emit, module, x, hx)


def cell_kind(kind: str, module: Module) -> str:
    return f"rnn_{module['nonlinearity']}" if kind == "rnn" else kind


def cell(op: str, weights: Sequence[Any], emit: Emit, module: Module, x: Any, hx: Any) -> Value:
    hx = _zero_state(emit, module, x, "lstm" in op, emit("size", x, 0)) if hx is None else hx
    return emit(op, x, hx, *weights)


def float_cell(kind: str, emit: Emit, module: Module, x: Any, hx: Any = None) -> Any:
    weights = module.each("weight_ih weight_hh bias_ih bias_hh")
    return cell(f"{cell_kind(kind, module)}_cell", weights, emit, module, x, hx)
