"""The operators and their adapters, in one file for each family. Importing a file registers what it defines."""

from qconvert.runtime.operators import (  # noqa: F401
    activations,
    arithmetic,
    conversion,
    detection,
    embedding,
    fallbacks,
    movement,
    norms,
    pooling,
    prim_ops,
    recurrent,
    weighted,
)
