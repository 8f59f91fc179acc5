"""The state dict of a TorchScript program: the one that its model had before it was scripted or traced."""

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np

from qconvert.formats.checkpoint.pickled_module import output_array
from qconvert.formats.checkpoint.state_dict import PACKED_LINEAR, Entries, current_versions
from qconvert.frontends.state_dict import set_versions, torch_entries
from qconvert.frontends.torchscript.calls import UNUSED, LiteralQParams, literal_qparams
from qconvert.frontends.torchscript.source import ScriptSource
from qconvert.frontends.torchscript.tree import Inlined, ModuleTree
from qconvert.messages import warn
from qconvert.migrate.flatten import DEFAULT_QPARAMS, RECURRENT_WEIGHTS, module_entries
from qconvert.model import Layer, RecurrentCell
from qconvert.model.tree import STORED, join, layer_name
from qconvert.script.program import ScriptClass
from qconvert.script.values import Instance, map_leaves
from qconvert.tensors import to_saved


def add_entries(source: ScriptSource, module: Instance, destination: dict[str, Any], prefix: str) -> None:
    tree, constants, versions = source.tree, source.constants, source.versions
    if tree.is_folded or tree.is_frozen:
        attributes = _of_graph(tree, constants, module, has_scales=bool(versions))
        versions = versions if module is tree.root else {}
    else:
        attributes, versions = _of_modules(tree, module)
        if module is tree.root:  # a trace may hold a packed weight as a constant
            held = _stored("CONSTANTS", _numbered(constants))
            attributes |= {key: value for key, value in held if not isinstance(value, np.ndarray)}
    destination.update({prefix + key: value for key, value in torch_entries(attributes).items()})
    set_versions(destination, prefix, versions)


def _of_modules(tree: ModuleTree, top: Instance) -> tuple[Entries, dict[str, int]]:
    attributes, versions, lacking = Entries(), dict[str, int](), list[str]()
    for path, module in tree.walk(top):
        if RECURRENT_WEIGHTS in path.split("."):
            continue
        declared = tree.class_of(module)
        arrays = Instance(module.class_name, map_leaves(to_saved, module.attributes))
        own, version, lacks_qparams = module_entries(arrays, declared)
        # Torch's own state dicts lack some of these, such as a PReLU's weight and an ELU's scale.
        if not any(isinstance(value, Layer | RecurrentCell) for value in own.values()):
            others = {name: value for name, value in arrays.attributes.items() if not isinstance(value, Instance)}
            own |= {key: value for key, value in _stored("", others) if not isinstance(value, np.ndarray)}
        if "scale" not in own and (lacks_qparams or ".quantized." in declared.name):
            qparams = _qparams(tree, arrays, module, declared)
            lacking += [path] * (lacks_qparams and qparams is None)
            own |= _named(qparams) if qparams else {}
        attributes |= {join(path, name): value for name, value in own.items()}
        versions |= {} if version is None else {path: version}
    if lacking:
        warn("", f"the state dict lacks the scale and zero point of {', '.join(lacking)}: tracing left them out.")
    return attributes, current_versions(attributes, versions)


def _qparams(tree: ModuleTree, arrays: Instance, module: Instance, declared: ScriptClass) -> LiteralQParams | None:
    """Finds a module's output scale and zero point, if its class does not save them or tracing wrote them into code."""
    if DEFAULT_QPARAMS.keys() <= arrays.attributes.keys():
        return arrays.attributes["scale"], arrays.attributes["zero_point"]
    found: set[LiteralQParams | None] = {qparams for _, qparams in _literals(declared)}
    if not found and isinstance(observer := module.attributes.get("activation_post_process"), Instance):
        # A trace has a QFunctional's operator in the parent's code, just before the call of this child.
        found = tree.calls.qparams_before[observer] - {UNUSED} or {UNUSED}
    return next(iter(found)) if len(found) == 1 else None


def _of_graph(tree: ModuleTree, constants: list[Any], module: Instance, has_scales: bool) -> Entries:
    """The entries of a frozen or folded model. A scale or zero point is named after its layer, or numbered as in FX."""
    if not (module is tree.root or isinstance(module, Inlined)):  # a submodule that freezing preserved
        return dict(_stored("", module))
    attributes = dict([*_stored("", tree.root), *_stored("CONSTANTS", _numbered(constants))])
    if not has_scales:  # only a pickled GraphModule that was converted still has the keys of its state dict
        attributes = {_packed_key(key, value): value for key, value in attributes.items()}
        layers = {layer_name(key) for key, value in attributes.items() if isinstance(value, Layer)}
        for number, (layer, qparams) in enumerate(_literals(tree.class_of(tree.root))):
            is_free = layer in layers and join(layer, "scale") not in attributes
            names = {name: join(layer, name) if is_free else f"_{name}_{number}" for name in DEFAULT_QPARAMS}
            attributes |= {names[name]: value for name, value in _named(qparams).items()}
    start = f"{module.path}." if isinstance(module, Inlined) else ""
    return {key.removeprefix(start): value for key, value in attributes.items() if key.startswith(start)}


def _packed_key(key: str, value: Any) -> str:
    """The key under which torch's own module would save this layer. Any other value keeps its key."""
    if not isinstance(value, Layer) or not (name := layer_name(key)):
        return key
    places = {"convolution": "_packed_params", "embedding": "_packed_params._packed_weight"}
    return join(name, places.get(value.kind, PACKED_LINEAR))


def _literals(declared: ScriptClass) -> Iterator[tuple[str, LiteralQParams]]:
    """Each scale and zero point that a class's code states, with the name of the layer that it belongs to."""
    calls = (node for node in ast.walk(declared.node) if isinstance(node, ast.Call))
    for call in sorted(calls, key=lambda node: (getattr(node, "lineno", 0), getattr(node, "end_col_offset", 0))):
        if qparams := literal_qparams(call):
            match call.args[1]:
                case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(key))]):
                    yield layer_name(key), qparams
                case ast.Attribute(ast.Name("CONSTANTS"), name):
                    yield f"CONSTANTS.{name}", qparams
                case _:
                    yield "", qparams


def _named(qparams: LiteralQParams) -> Entries:
    return {name: output_array(name, value) for name, value in zip(DEFAULT_QPARAMS, qparams, strict=True)}


def _numbered(constants: list[Any]) -> dict[str, Any]:
    return {f"c{index}": value for index, value in enumerate(constants)}


def _stored(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The arrays and layers within a value, by their paths."""
    if isinstance(value := to_saved(value), STORED):
        yield path, value
    elif isinstance(value, Instance):
        yield from _stored(path, value.attributes)
    elif isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _stored(join(path, str(name)), item)
