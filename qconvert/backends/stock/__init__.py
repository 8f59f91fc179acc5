"""The backends `fast` and `legacy`, which call stock torch's own quantized CPU kernels."""
