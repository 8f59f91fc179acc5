"""What every format is built from: files, zip archives, pickles, and the tensors and packed layers in them."""
