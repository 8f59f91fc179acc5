"""Runs a file's own TorchScript."""
