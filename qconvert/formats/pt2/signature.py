"""Restores the nesting of a .pt2's inputs and outputs, which its graph takes and returns as flat lists."""

from collections.abc import Iterator
from typing import Any

from qconvert import limits
from qconvert.formats.pt2.container import parsed
from qconvert.formats.pt2.program import MISFIT
from qconvert.model.arrays import require
from qconvert.model.checks import checked, entry, fits
from qconvert.script.values import NamedValues, leaves, map_leaves


class Signature:
    def __init__(self, module: dict[str, Any]) -> None:
        calls = entry(module, "module_call_graph", list[dict[str, Any]])
        require(calls, MISFIT)
        self._saved = entry(calls[0], "signature", dict)
        self._tuples = checked(module.get("treespec_namedtuple_fields", {}), dict[str, dict[str, Any]], "a signature")

    def parameters(self, names: list[str]) -> dict[str, Any]:
        """Maps each parameter to the names of the graph inputs in it, nested in the same lists, tuples and dicts."""
        args, kwargs = checked(self._nested("in_spec", names), tuple[tuple, dict[str, Any]], "its signature")  # type: ignore[type-arg]
        given = checked(self._saved.get("forward_arg_names") or [], list[str], "its signature")[: len(args)]
        if len(given) < len(args):  # torch 2.5 saves no names, but names each input after its place
            given = [_common_name(each) for each in args]
        parameters: dict[str, Any] = {}
        for name, held in [*zip(given, args, strict=True), *kwargs.items()]:
            parameters[f"input_{len(parameters)}" if name in parameters or not name.isidentifier() else name] = held
        require(len(parameters) == len(args) + len(kwargs), MISFIT)
        return parameters

    def result(self, outputs: list[Any]) -> Any:
        return map_leaves(outputs.__getitem__, self._nested("out_spec", list(range(len(outputs)))))

    def _nested(self, key: str, flat: list[Any]) -> Any:
        _, spec = checked(parsed(entry(self._saved, key, str), "its signature"), tuple[int, Any], "its signature")
        nested = self._filled(spec, iter(flat), limits.Budget(limits.NESTING))
        require(list(leaves(nested)) == flat, MISFIT)
        return nested

    def _filled(self, spec: Any, flat: Iterator[Any], depth: limits.Budget) -> Any:
        """Fills a pytree spec from `flat`. A library's class becomes a dict if it names its fields, else a tuple."""
        if (kind := entry(checked(spec, dict, "its signature"), "type", str | None)) is None:
            return next(flat, None)
        depth.spend()
        items = [self._filled(each, flat, depth) for each in entry(spec, "children_spec", list)]
        depth.spend(-1)
        context = entry(spec, "context")
        if kind == "collections.namedtuple":
            fields = self._tuples.get(str(context), {}).get("field_names")
            return NamedValues(items, fields) if _are_keys(fields, items) else tuple(items)
        keys = parsed(context, "its signature") if isinstance(context, str) and context.startswith("[") else context
        if isinstance(keys, dict):  # a defaultdict
            keys = keys.get("dict_context")
        elif fits(keys, tuple[list[str], list[str]]):  # a dataclass: its fields, and those that were None
            keys = keys[0]
        if _are_keys(keys, items):
            return dict(zip(keys, items, strict=True))
        return items if kind == "builtins.list" else tuple(items)


def _are_keys(keys: Any, items: list[Any]) -> bool:
    return fits(keys, list[str] | list[int]) and len(set(keys)) == len(keys) == len(items)


def _common_name(held: Any) -> str:
    """Returns `pair` for the inputs `pair_0` and `pair_1`."""
    if isinstance(held, str):
        return held
    key, first = next(iter(held.items() if isinstance(held, dict) else enumerate(held)), ("", ""))
    return _common_name(first).removesuffix(f"_{key}".lower())
