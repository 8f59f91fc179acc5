"""The archives of `torch.jit.save`."""
