"""The files of `torch.save`: state dicts, pickled modules, and the entries beside them."""
