"""The names in an exported file, as both its writer and its runner know them."""

import keyword
import re


def identifier(name: str) -> str:
    """A safe identifier. Torch puts names into Python source that it executes, and these come from untrusted files."""
    word = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"_{word}" if not word.isidentifier() or keyword.iskeyword(word) or word in ("self", "torch") else word


def is_layer_output(name: str) -> bool:
    return re.fullmatch(r"[\w.]+\.output(_\d+)?", name) is not None
