"""A module that runs a traced graph. Unlike a GraphModule it generates no code, and is pickled without tracing."""

from functools import partial, reduce
from typing import Any, NoReturn

from torch import fx, nn

from qconvert.frontends.eager.architecture import parameters_of
from qconvert.ir import Node, Value
from qconvert.runtime.hooks import inlined_by_fx
from qconvert.script.values import map_leaves
from qconvert.torch_compat import children_of


class ConvertedGraph(nn.Module):
    def __init__(self, traced: fx.GraphModule, original: nn.Module, functions: list[str]) -> None:
        """`functions` names the submodules that stand for function calls, and so for no module of the user's."""
        super().__init__()
        self._functions = functions
        for name, child in children_of(traced).items():
            self.add_module(name, child)
        for name, parameter in traced.named_parameters(recurse=False, remove_duplicate=False):
            self.register_parameter(name, parameter)
        for name, buffer in traced.named_buffers(recurse=False, remove_duplicate=False):
            self.register_buffer(name, buffer)  # a state dict has them all, since the graph registered them
        values, self._nodes = {node: Value() for node in traced.graph.nodes}, list[Node]()
        for node, value in values.items():
            arguments = _substituted(fx.Node, values, {"args": node.args, "kwargs": node.kwargs})
            self._nodes.append(Node(node.op, arguments | {"target": node.target}, [value], ""))
        self._with_relu = [str(node.target) for node in values if node.meta.get("has_relu")]
        self.declared_parameters = parameters_of(original.forward)

    def functions(self) -> list[nn.Module]:
        return [getattr(self, name) for name in self._functions]

    def show_only_the_users_modules(self, names: dict[nn.Module, str]) -> None:
        vars(self).update({name: children_of(self).pop(name) for name in self._functions})
        for module in self.modules():
            if type(module) is nn.Module:
                refusal = partial(_refuse_hook, names[module])
                vars(module).update(register_forward_hook=refusal, register_forward_pre_hook=refusal)

    def layers_with_relu(self) -> list[nn.Module]:
        return list(map(self.get_submodule, self._with_relu))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        names = [node.args["target"] for node in self._nodes if node.op == "placeholder"]
        if len(inputs) > len(names) or not named.keys() <= set(names[len(inputs) :]):
            raise TypeError(f"it takes {', '.join(names)}")
        given, values = dict(zip(names, inputs, strict=False)) | named, dict[Value, Any]()
        for node in self._nodes:
            op, target, result = node.op, node.args["target"], node.result
            args, kwargs = _substituted(Value, values, [node.positional, node.keywords])
            if op == "placeholder":
                if target not in given and not args:
                    raise TypeError(f"its argument {target} is missing")
                values[result] = given[target] if target in given else args[0]
            elif op == "call_function":
                values[result] = target(*args, **kwargs)
            elif op == "call_method":
                values[result] = getattr(args[0], target)(*args[1:], **kwargs)
            elif op != "output":
                held = reduce(getattr, target.split("."), self)
                values[result] = held(*args, **kwargs) if op == "call_module" else held
        return args[0]


def _refuse_hook(name: str, *_: Any, **__: Any) -> NoReturn:
    raise inlined_by_fx(name)


def _substituted(kind: type, table: dict[Any, Any], arguments: Any) -> Any:
    """A copy of the arguments, in which each object of this class is looked up in the table, even inside a slice."""

    def substitute(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(*_substituted(kind, table, [leaf.start, leaf.stop, leaf.step]))
        return table[leaf] if isinstance(leaf, kind) else leaf

    return map_leaves(substitute, arguments)
