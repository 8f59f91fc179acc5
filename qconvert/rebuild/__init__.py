"""Runs a state dict in the user's float module."""

from qconvert.rebuild.architecture import import_architecture
from qconvert.rebuild.module import RebuiltModule
from qconvert.rebuild.runner import Rebuilt

__all__ = ["Rebuilt", "RebuiltModule", "import_architecture"]
