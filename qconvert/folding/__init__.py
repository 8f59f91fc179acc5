"""Turns a graph that only simulates quantization into one of quantized operators and packed layers.

Reference models, traces with fake quantization, PT2E programs and pickled FX graphs all become graphs without types,
share one pass, and are written out as TorchScript.
"""

import warnings

from qconvert.errors import QconvertWarning, printable
from qconvert.folding.fold import fold
from qconvert.folding.graphs import ModelGraphs
from qconvert.folding.inliner import NotStraight, inline
from qconvert.folding.quantizers import FAKE_QUANTIZE, MOVING_AVERAGE
from qconvert.folding.writer import as_model
from qconvert.model import Model, Origin, QuantizedArray
from qconvert.model.tree import FOLDED

__all__ = ["folded_graphs", "folded_program"]


def folded_graphs(graphs: ModelGraphs, origin: Origin) -> Model:
    if count := fold(graphs):
        origin.upgrades = origin.upgrades | {FOLDED: count}
    return as_model(graphs, origin)


def folded_program(model: Model) -> Model:
    """Folds a TorchScript model that applies quantized weights through float operators. Returns any other as it is."""
    assert model.program is not None
    operators = model.program.operators
    runs_only_folded = any(name.startswith(("quantized_decomposed::", MOVING_AVERAGE)) for name in operators)
    simulates = runs_only_folded or not operators.isdisjoint(FAKE_QUANTIZE)
    is_reference = any(".reference." in name or "._reference." in name for name in model.program.classes)
    is_frozen = "aten::dequantize" in operators and any(isinstance(each, QuantizedArray) for each in model.constants)
    if not (simulates or is_reference or is_frozen):
        return model
    try:
        graphs = inline(model)
    except NotStraight as reason:
        if simulates or is_reference:
            outcome = "A call that needs them is refused" if runs_only_folded else "They run as floats, as in torch"
            message = f"{model.path}: its layers cannot be found, since {reason}. {outcome}."
            warnings.warn(printable(message), QconvertWarning, stacklevel=1)
        return model
    if not (count := fold(graphs)) and not runs_only_folded:
        return model
    model.origin.upgrades = model.origin.upgrades | {FOLDED: count}
    folded = as_model(graphs, model.origin, model.program.version)
    folded.extra_files, folded.example = model.extra_files, model.example
    return folded
