"""Turns a pickled GraphModule, or torch's own layers and containers, into a graph. Nothing in it is executed."""

from qconvert.folding.fx.calls import Module, Untranslatable
from qconvert.folding.fx.code import COMPILED, translate

__all__ = ["COMPILED", "Module", "Untranslatable", "translate"]
