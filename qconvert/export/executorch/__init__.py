""".pte files, for ExecuTorch and its XNNPACK delegate."""
