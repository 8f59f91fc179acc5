"""Exports a model to ONNX or .pt2, with its weights still in 8 bits."""

from qconvert.export.exporter import SUFFIXES, Exported, export

__all__ = ["SUFFIXES", "Exported", "export"]
