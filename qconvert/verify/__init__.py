"""Checks a model step by step against onnxruntime, and end to end. `report` and `reports` never import torch."""
