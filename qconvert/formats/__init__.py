"""From bytes to `Model` and back, without torch."""

from qconvert.formats.reader import read

__all__ = ["read"]
