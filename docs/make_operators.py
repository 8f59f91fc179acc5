"""Writes operators.md from the catalog and the runtime's adapters. A test fails when the page is out of date."""

from pathlib import Path

from qconvert.model import catalog
from qconvert.model.packing import PACKING
from qconvert.runtime.registry import QUANTIZED_ADAPTERS
from qconvert.script.builtins import BUILTINS

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """\
# Operators

A program may name only the operators on this page. None touches files, the network or the process. `inspect` lists
every other one that a file names. Such a file still packs, unpacks and migrates, and runs unless a call reaches one.

Of custom C++ operators, torchvision's `nms` and `roi_align` run, on float or quantized tensors, and torchvision need
not be installed. A scripted detection model may also name `box_iou_rotated`, which only its training code calls.

`python docs/make_operators.py` writes this page.
"""


def listed(names):
    """Grouped by namespace, which is said once."""
    spaces = {}
    for name in sorted(names):
        space, _, short_name = name.partition("::")
        spaces.setdefault(space, []).append(f"`{short_name}`")
    return "<br>".join(f"**{space}**: {', '.join(short_names)}" for space, short_names in spaces.items())


def table(heading, columns, rows):
    lines = (f"| {left} | {listed(names)} |" for left, names in rows.items())
    return "\n".join([f"## {heading}\n", f"| {columns} | Operators |", "|---|---|", *lines, ""])


def page():
    quantized = {
        "Quantized layers and functions, with every overload": catalog.QUANTIZED_ONLY,
        "Packing, unpacking, and the methods of packed objects": PACKING,
        "Float operators that also take quantized tensors": QUANTIZED_ADAPTERS,
    }
    others = catalog.FLOAT_GROUPS | {
        "Detection": catalog.TORCHVISION,
        "With a rule of our own": catalog.WITH_OWN_RULE,
        "Numbers, lists, dicts, strings": BUILTINS,
    }
    tables = [
        table("Quantized", "Kind", quantized),
        table("Quantized, and left out", "Reason", catalog.LEFT_OUT),
        table("Float and other", "Kind", others),
    ]
    return "\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    PAGE.write_text(page())
