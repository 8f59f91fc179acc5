"""The tables of forms. `FORMS` apply to any call; `ON_QUANTIZED` replace torch's operator if a tensor is quantized."""

from qconvert.runtime.calls import Form
from qconvert.runtime.operators import (
    activations,
    adapted,
    arithmetic,
    conversion,
    embedding,
    movement,
    norms,
    pooling,
    recurrent,
    weighted,
)

FORMS: dict[str, Form] = {
    name: form
    for family in (
        activations,
        adapted,
        arithmetic,
        conversion,
        embedding,
        movement,
        norms,
        pooling,
        recurrent,
        weighted,
    )
    for name, form in family.FORMS.items()
}
ON_QUANTIZED: dict[str, Form] = {
    name: form for family in (activations, arithmetic, movement, pooling) for name, form in family.ON_QUANTIZED.items()
}
