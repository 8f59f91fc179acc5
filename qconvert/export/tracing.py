"""Lets torch.export trace a model as the runtime interprets it."""

import inspect
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from qconvert.errors import QconvertError, Unsupported, summary
from qconvert.export.branches.conds import with_conds
from qconvert.export.branches.input_checks import FAILED, SizeCheck, checked
from qconvert.export.branches.paths import Paths
from qconvert.export.layer_outputs import LayerNames, marked, with_first_tensor
from qconvert.export.lowerings.base import Lowering
from qconvert.export.lowerings.packed import PackingMode
from qconvert.export.lowerings.rules import lower, new_tensor
from qconvert.export.signature import Axis, Example, identifier, unique_name
from qconvert.export.sizes.shared_axes import assume_shared
from qconvert.export.sizes.symbolic import SymbolicSizes
from qconvert.export.state.search import attributes_read
from qconvert.export.state.snapshot import Attribute, TracedWrites
from qconvert.export.state.values import FROM_SIZES, MoreState, UnfitState
from qconvert.ir import Node
from qconvert.runtime.executor import GraphInterpreter, with_tensors
from qconvert.runtime.tensors import SYMBOLS, QTensor, data_of, is_tensor, storage_of, tensors_in
from qconvert.script.values import leaves, named_leaves
from qconvert.torch_compat import depends_on_values, is_data_dependent_error, is_fake, untraced

# These operators cannot be traced, so their arguments must be constant. Each maps to the error for when they are not.
CONSTANT_ONLY = {
    "packing": "it packs a weight that depends on the input",
    "choose_qparams": "it chooses a scale from the input, outside a dynamic layer",
    "embedding_prepack": "it quantizes a table that depends on the input",
    "tolist": "it reads a list from the values of its input",
}
FOLDED = {*CONSTANT_ONLY, "item", "quantize_per_channel"}
LIBRARIES = ("torch", "sympy", "onnx", "onnx_ir", "onnxscript", "onnxruntime")
OTHER_PARTS = "Export the other parts with --module or --method, or run the model with qconvert."


@dataclass
class Trace:
    program: ExportedProgram
    inputs: list[str]
    outputs: list[str]
    labels: dict[str, tuple[str, str]]  # the layer and role of each buffer
    left_out: list[str]  # the results that no tensor can hold, such as strings
    paths: int  # through its branches on values
    raising_paths: int  # of those paths, how many end in an error that the model raises
    resized_state: set[tuple[int, int]]  # as `State.growing`, for fixed axes to which some path gives another size


def trace(
    example: Example,
    lowering: Lowering,
    axes: Collection[Axis],
    may_branch: bool = True,
    shared: Sequence[set[Axis]] = (),
    size_checks: Sequence[SizeCheck] = (),
) -> Trace:
    """Each of `axes` stays symbolic unless the model fixes it."""
    tracer = _Tracer(example, lowering, may_branch)

    class Exported(torch.nn.Module):
        def forward(self, *inputs: Tensor) -> Any:
            assume_shared(shared, named := dict(zip(example.inputs, inputs, strict=True)))
            return tracer.forward(inputs, [each.condition(named) for each in size_checks])

    # Torch names a program's inputs after the parameters of `forward`.
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", *example.inputs)]
    Exported.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    shapes = tuple({index: Dim.AUTO for owner, index in axes if owner == name} for name in example.inputs)
    inputs = tuple(each.detach() for each in example.inputs.values())  # a failed trace leaves its marks on them
    with tracer.explaining_errors():
        program = torch.export.export(Exported().eval(), inputs, dynamic_shapes=shapes if axes else None, strict=False)
        labels, paths = _as_buffers(program, lowering.names), tracer.paths
        if paths.count > 1:
            program = program.run_decompositions({})
            changed = {
                storage_of(program.state_dict[name]) for name in program.graph_signature.buffers_to_mutate.values()
            }
            # Another path may read what this one only writes, unless it is the first call's or ends in an error.
            has_others = paths.count - paths.raising > 1 + (example.state.before_first_call is not None)
            if names := {*(tracer.written if has_others else ()), *tracer.snapshot.holding(changed)}:
                raise MoreState(names)
            program = with_conds(program)
    if read := attributes_read(example, list(tracer.written_from_values)):
        raise MoreState([each.name for each in read])
    if read := attributes_read(example, list(tracer.written_from_sizes)):
        raise UnfitState([each.name for each in read], FROM_SIZES)
    return Trace(
        program,
        list(example.inputs),
        tracer.outputs,
        labels,
        tracer.left_out,
        paths.count,
        paths.raising,
        tracer.resized_state,
    )


def _as_buffers(program: ExportedProgram, names: dict[int, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Turn the program's constant tensors into named buffers, or later passes would fold int8 weights into floats."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    labels: dict[str, tuple[str, str]] = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR and spec.target:
            tensor: Any = program.constants.pop(spec.target)
            layer, role = names.get(storage_of(tensor), ("", "constant"))
            name = unique_name(identifier(f"{layer or 'model'}_{role}"), labels)
            spec.kind, spec.target, spec.persistent = InputKind.BUFFER, name, True
            program.state_dict[name], labels[name] = tensor.detach(), (layer, role)
            nodes[spec.arg.name].meta["val"].constant = None
    return labels


class _Tracer(GraphInterpreter):
    """Lowers each node and runs it on torch.export's fake tensors."""

    def __init__(self, example: Example, lowering: Lowering, may_branch: bool) -> None:
        super().__init__(lowering)
        self.example, self.lowering, self.constants = example, lowering, GraphInterpreter(example.model.backend)
        self.sizes, self.snapshot = SymbolicSizes(self.constants.evaluate), example.snapshot()
        self.packings, self.layer_names = PackingMode(), LayerNames()
        self.paths = Paths(self._one_path, self._deciding_layer, may_branch)
        self.outputs: list[str] = []
        self.left_out: list[str] = []
        self.written: set[str] = set()  # the attributes besides the state that any path writes
        self.written_from_values: set[Attribute] = set()
        self.written_from_sizes: set[Attribute] = set()
        self.resized_state: set[tuple[int, int]] = set()
        self._inputs: tuple[Tensor, ...] = ()
        self._last_item_layer: str | None = None  # the last layer to call `item()` on input-dependent data

    def forward(self, inputs: tuple[Tensor, ...], size_conditions: list[Tensor]) -> Any:
        self._inputs = inputs
        outputs = self.paths.trace()
        for condition in size_conditions:
            outputs = checked(outputs, condition, f"{FAILED}: it does not take these sizes")
        self.outputs = list(outputs)
        return next(iter(outputs.values())) if len(outputs) == 1 else tuple(outputs.values())

    def _one_path(self) -> dict[str, Tensor]:
        example, self.layer_names = self.example, LayerNames()
        try:
            with self.lowering.tracing(), self.packings, TracedWrites(self.snapshot):
                found = list(named_leaves("output", example.run(self._inputs, self.lowering, self)))
            state = example.state.read(example.model, self.lowering.dequantize)
            with untraced():
                written = self.snapshot.written()
            self._note_writes(example.state.without(written, self._inputs))
        finally:
            with untraced():
                self.snapshot.restore()  # or the model would keep fake tensors
        self._note_sizes(state)
        outputs: dict[str, Tensor] = {}
        for name, leaf in (*found, *zip(map("next_{}".format, example.state_inputs), state, strict=True)):
            if isinstance(leaf, (int, float, *SYMBOLS)):
                leaf = new_tensor(self.lowering, leaf, None)
            if not isinstance(leaf, Tensor | QTensor | None):
                self.left_out.append(name)
            if isinstance(leaf, Tensor | QTensor):
                value = self.lowering.dequantize(leaf) if isinstance(leaf, QTensor) else leaf
                outputs[unique_name(identifier(name), [*example.inputs, *outputs])] = value
        return outputs

    def _note_writes(self, attributes: list[Attribute]) -> None:
        """A number that depends on the input is a symbol here, even if the example leaves its value unchanged."""
        for each in attributes:
            self.written.add(each.name)
            if any(map(depends_on_values, leaves(each.value))):
                self.written_from_values.add(each)
            elif any(isinstance(leaf, SYMBOLS) for leaf in leaves(each.value)):
                self.written_from_sizes.add(each)

    def _note_sizes(self, state: list[Tensor]) -> None:
        for place, (old, new) in enumerate(zip(self._inputs[len(self.example.own_inputs) :], state, strict=True)):
            for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True)):
                are_fixed = isinstance(before, int) and isinstance(after, int)
                is_other = before != after if are_fixed else depends_on_values(after)
                if is_other and (place, axis) not in self.example.state.growing:
                    self.resized_state.add((place, axis))

    def _deciding_layer(self) -> str:
        return self.lowering.layer if self._last_item_layer is None else self._last_item_layer

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        self.lowering.layer = node.layer
        if node.op in FOLDED and node.is_constant:
            with untraced():
                return self.constants.run_node(node, with_tensors(node, self.constants.evaluate))
        if node.op == "tolist" and (packing := self.packings.of(args["x"])):
            return packing
        if node.op in CONSTANT_ONLY:
            raise Unsupported(f"{CONSTANT_ONLY[node.op]}, which cannot be exported", OTHER_PARTS)
        if node.op == "item":
            if (number := self.sizes.number_in(args["x"])) is not None:
                return number
            self._last_item_layer = node.layer
        changed = [x for x in tensors_in([args.get(name) for name in node.writes]) if not is_fake(data_of(x))]
        if changed:
            raise MoreState(self.snapshot.holding(set(map(storage_of, changed))) or ["a constant"])
        for role, value in args.items():
            if is_tensor(value) and not is_fake(data_of(value)):
                self.lowering.label(data_of(value), role)
        result = lower(self.lowering, node, args)
        self.sizes.track(node, args, result)
        is_folded = node.is_constant and self.example.inputs  # in a model without inputs every node is constant
        if (name := self.layer_names.next(node)) and not (is_folded or self.paths.has_branched):
            return with_first_tensor(result, partial(marked, name=name))
        return result

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn tracing errors into `Unsupported`. The example has already run, so the input is not at fault."""
        try:
            yield
        except Exception as error:
            chain = list(causes(error))
            if any(map(is_data_dependent_error, chain)):
                layer = self._deciding_layer()
                place = "it" if layer else f"the model's own {self.example.call.method}"
                raise Unsupported(
                    f"{place} makes a size or a Python number from a tensor's values, which cannot be traced",
                    OTHER_PARTS,
                    layer=layer or None,
                ) from error
            if isinstance(error, Unsupported):
                raise
            reraise_own_bug(error)
            cause = error.cause if isinstance(error, QconvertError) else summary(error)
            layer = getattr(error, "layer", None) or self.lowering.layer
            raise Unsupported(f"torch.export cannot trace it: {cause}", OTHER_PARTS, layer=layer or None) from error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def reraise_own_bug(error: Exception) -> None:
    """Raises the root cause of `error` if qconvert's code failed, and not a library's or the user's module."""
    *_, root = causes(error)
    # Torch's C++ leaves no Python frames. Its errors are RuntimeErrors, or mention a SymInt that it cannot accept.
    if isinstance(root, QconvertError | RuntimeError) or "Sym" in str(root):
        return
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(root.__traceback__)]
    known = [name for name in modules if name.partition(".")[0] in ("qconvert", *LIBRARIES)]
    if known and known[-1].startswith("qconvert.") and known[-1] != "qconvert.frontends.eager.calls":
        raise root from None
