"""Turns a pickled `torch.fx.GraphModule` into a graph. Its Python source is parsed, and never executed."""

from qconvert.folding.fx.calls import Module, Untranslatable
from qconvert.folding.fx.code import translate

__all__ = ["Module", "Untranslatable", "translate"]
