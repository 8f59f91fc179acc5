"""An oracle for each of the runtime's operators: the same computation through onnxruntime.

An oracle takes a `Context` and the operator's own arguments, as NumPy arrays. It imports neither torch nor the
runtime, so the two share no arithmetic. What onnxruntime has no operator for is written in NumPy.
"""

from qconvert.verify.oracles import arithmetic, detection, embedding, norms, pooling, recurrent, weighted  # noqa: F401
from qconvert.verify.oracles.answer import ORACLES

__all__ = ["ORACLES"]
