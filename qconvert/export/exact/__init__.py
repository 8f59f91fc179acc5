"""Writes each quantized operator with its engine's own rounding, so that a file gives the model's bits.

`backends/rounding.py` has the same formulas for tensors in memory. These use only what every format can hold.
"""
