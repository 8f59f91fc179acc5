"""Plants a fault in a target, for the self-check to find."""

from functools import partial

from qconvert.export.passes.rewrite import rewritten
from qconvert.export.targets import TARGETS


def plant(monkeypatch, suffix, rules, variant=None):
    """The rules become one more pass, just before the target's last. No other form is tried in its place."""
    *first, last = (target := TARGETS[suffix, variant]).passes
    passes = [*first, partial(rewritten, rules=rules), last]
    monkeypatch.setitem(TARGETS, (suffix, variant), target._replace(passes=passes, fallback=None))
