"""What a file shows of a model's inputs: their dtypes, the sizes that its code fixes, and examples that fit."""

from qconvert.shapes.example import ExampleCall, InputSpec
from qconvert.shapes.signature import InputSignature

__all__ = ["ExampleCall", "InputSignature", "InputSpec"]
