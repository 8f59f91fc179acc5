"""The .pt2 files of `torch.export.save`."""
