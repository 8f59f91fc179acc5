"""Plants a fault in a target, for the self-check to find."""

from functools import partial

from qconvert.export.passes.rewrite import rewritten
from qconvert.export.targets import TARGETS


def plant(monkeypatch, suffix, rules):
    """The rules become one more pass, just before the target's last."""
    *first, last = (target := TARGETS[suffix, None]).passes
    monkeypatch.setitem(
        TARGETS, (suffix, None), target._replace(passes=[*first, partial(rewritten, rules=rules), last])
    )
