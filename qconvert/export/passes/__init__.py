"""The passes that turn a captured graph into one of operators that torch.export can trace. A target lists its own.

A pass knows each value's dtype and qparams. The values that it adds have no shapes, which only the trace works out.
"""
