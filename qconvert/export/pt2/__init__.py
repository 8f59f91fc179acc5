""".pt2 files of torch.export, in core ATen operators or in the PT2E form."""
