"""The TorchScript language. It knows numbers, lists and strings; a host supplies the tensor operators."""
