"""The `native` backend: the C kernels in `programs/`, with the bits and the strides of `exact`.

backend.py runs one operator at a time. lowering.py and subgraphs.py compile a run of a graph's nodes into one call.
"""

from qconvert.backends.native.subgraphs import Native

__all__ = ["Native"]
