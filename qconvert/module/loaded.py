"""What `qconvert.load` returns for a file that holds its own program."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, Self, cast
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from qconvert.backends import device_after
from qconvert.engines import Engine
from qconvert.errors import Unsupported, about
from qconvert.frontends import tracers
from qconvert.frontends.state_dict import are_equal, cannot_load, set_versions
from qconvert.frontends.torchscript.source import ScriptSource
from qconvert.model import Model
from qconvert.module.members import TABLES, Members, added_members, added_names, with_additions
from qconvert.module.state_dict import add_entries
from qconvert.runtime.hooks import Hook
from qconvert.runtime.model import CompiledModel
from qconvert.script.source import printed
from qconvert.script.values import Instance
from qconvert.tensors import map_tree
from qconvert.torch_compat import (
    children_of,
    load_own_tensors,
    outside_dynamo,
    run_state_dict_post_hooks,
    run_state_dict_pre_hooks,
)

NOT_SAVED = "Write its artifact with qconvert.save(model, path). `qconvert unpack` makes TorchScript of that."
# What only a ScriptModule of torch has, with what to do instead.
SCRIPT_ONLY = {
    **dict.fromkeys(["save", "save_to_buffer", "_save_for_lite_interpreter"], NOT_SAVED),
    **dict.fromkeys(["graph", "inlined_graph", "graph_for", "_c"], "Print its graph with `qconvert inspect --graph`."),
}


class NoSuchAttribute(Unsupported, AttributeError):
    """Being an AttributeError, it makes `hasattr` false."""


class LoadedModule(nn.Module):
    """Has the methods, attributes and submodules of the saved module. It always runs as in evaluation."""

    _compiled: CompiledModel  # not `_model`, which would hide a submodule of that common name
    _instance: Instance  # the source's own module
    _wrappers: "_Wrappers"

    def __init__(
        self, model: CompiledModel, inner: Instance | None = None, wrappers: "_Wrappers | None" = None
    ) -> None:
        # This is set first, so that `deepcopy` finishes copying it before it follows a hook back to a submodule.
        vars(self)["_compiled"] = model
        super().__init__()
        inner, wrappers = _source(model).root if inner is None else inner, _Wrappers() if wrappers is None else wrappers
        wrapped, assign = partial(_wrapped, model, wrappers), partial(_assign, model, inner)
        vars(self).update({f"_{table}": Members(_source(model), inner, table, wrapped, assign) for table in TABLES})
        vars(self).update(_instance=inner, _wrappers=wrappers, training=False)
        wrappers.by_id[id(inner)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._wrappers.by_id.setdefault(id(self._instance), self)

    def _refuse(self, cause: str, remedy: str, kind: type[Unsupported] = Unsupported) -> NoReturn:
        with about(file=self._compiled.path):
            raise kind(cause, remedy)

    # Calls

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call("forward", args, kwargs)

    @outside_dynamo(tracers.NO_FULL_GRAPH)
    def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self._compiled
        if tracers.may_be_followed(args, kwargs):
            with about(file=model.path):
                if tracers.is_followed_by_make_fx(args, kwargs):
                    return tracers.call_for_make_fx(model, method, args, kwargs, self._instance)
        return model.call(method, args, kwargs, self._instance)

    def __prepare_scriptable__(self) -> NoReturn:
        self._refuse(*tracers.NOT_SCRIPTED)

    def _replicate_for_data_parallel(self) -> NoReturn:
        self._refuse(*tracers.NOT_REPLICATED)

    # Attributes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_instance" not in self.__dict__:
            return super().__getattr__(name)
        return self._attribute(name)

    @outside_dynamo(tracers.NO_FULL_GRAPH)
    def _attribute(self, name: str) -> Any:
        source = _source(self._compiled)
        if name in ("keys", "values", "items") and source.tree.container_type(self._instance) is nn.ModuleDict:
            return getattr(self._container(), name)
        if name in children_of(self):
            return children_of(self)[name]
        if source.tree.has_method(self._instance, name):
            return lambda *args, **kwargs: self._call(name, args, kwargs)
        try:
            value = source.get_attribute(self._instance, name)
            return map_tree(partial(_wrapped, self._compiled, self._wrappers), value)
        except AttributeError:
            if name == "original_name":
                return _class_name(self._instance)
            if name == "code" and source.tree.has_method(self._instance, "forward"):
                return printed(source.tree.class_of(self._instance).methods["forward"]) + "\n"
            if name not in SCRIPT_ONLY:
                return super().__getattr__(name)
        self._refuse(f"a loaded model is no ScriptModule, and has no {name}", SCRIPT_ONLY[name], NoSuchAttribute)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name == "training"
            or "_instance" not in vars(self)
            or name in added_names(self)
            or not _assign(self._compiled, self._instance, name, value)
        ):
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        model, name = self._compiled, _class_name(self._instance)
        if self._instance is not _source(self._compiled).root:
            return name
        return f"{name}, engine={model.engine.describe()}, backend={model.backend.name}, device={model.device}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Torch calls this from `to`, `cuda` and `half`."""
        if (device := device_after(fn, self._compiled.device)) != self._compiled.device:
            self._compiled.move_to(device)
        return self

    # Sequential, ModuleList and ModuleDict

    @outside_dynamo(tracers.NO_FULL_GRAPH)
    def _container(self) -> Any:
        """Builds the Sequential, ModuleList or ModuleDict that has this module's children."""
        if (kind := _source(self._compiled).tree.container_type(self._instance)) is None:
            raise TypeError(f"{_class_name(self._instance)} cannot be indexed or iterated; use named_children()")
        children_of(container := kind()).update(children_of(self).items())
        return container

    def __getitem__(self, key: Any) -> Any:
        return self._container()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._container())

    def __len__(self) -> int:
        return len(self._container())

    def __bool__(self) -> bool:
        return True  # or `if model:` would ask for its length

    # Hooks

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> RemovableHandle:
        return self._add_hook(nn.Module.register_forward_hook, hook, options)

    def register_forward_pre_hook(self, hook: Callable[..., Any], **options: Any) -> RemovableHandle:
        return self._add_hook(nn.Module.register_forward_pre_hook, hook, options)

    def _add_hook(self, register: Callable[..., Any], hook: Callable[..., Any], options: dict[str, Any]) -> Any:
        if self._instance is _source(self._compiled).root:
            return register(self, hook, **options)
        # A parent calls its submodule directly, so a hook on this wrapper of the submodule would never fire.
        with about(file=self._compiled.path):
            target = _source(self._compiled).hook_target(self._instance)
        handle = register(target, Hook(hook, self), **options)
        self._compiled.watch_hooks(target)
        return handle

    # Saving

    def _as_model(self) -> tuple[Model, Engine]:
        source = _source(self._compiled)
        if self._instance is not source.root:
            self._refuse("a submodule cannot be saved alone", "Give the model that qconvert.load returned.")
        for prefix, module in with_additions(self, ""):
            cause = f"{prefix}{min(added_names(module))} was added after loading, and the model's code does not know it"
            self._refuse(cause, "Delete it first, or save the state_dict() with torch.save.")
        return source.as_model(), self._compiled.engine

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """The entries are copies, under the keys that the quantized model has in stock torch."""
        tracers.refuse_old_onnx_exporter(self._compiled)  # which asks for a state dict before it traces
        if destination is None:
            destination = OrderedDict()
            set_versions(destination, "", {}, create=True)
        run_state_dict_pre_hooks(self, prefix, keep_vars)
        with about(file=self._compiled.path):
            add_entries(_source(self._compiled), self._instance, destination, prefix)
        for start, module in with_additions(self, prefix):
            added_members(module).state_dict(destination=destination, prefix=start, keep_vars=keep_vars)
        run_state_dict_post_hooks(self, destination, prefix)
        return destination

    def _load_from_state_dict(
        self, given: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """Accepts only the values that the model already has, so that a module around it can load its checkpoint."""
        added = tuple(f"{start}{name}." for start, each in with_additions(self, prefix) for name in added_names(each))

        def is_the_models(key: str) -> bool:
            return key.startswith(prefix) and not f"{key}.".startswith(added)

        # Taking the entries out keeps torch from passing them on to each submodule.
        offered = {key: given.pop(key) for key in list(given) if is_the_models(key)}
        if here := tuple(f"{prefix}{name}." for name in added_names(self)):
            entries = {key: value for key, value in given.items() if f"{key}.".startswith(here)}
            load_own_tensors(added_members(self), entries, prefix, metadata, strict, missing, *rest)
        # Torch next calls this on each submodule, with the same `missing` list. Their entries are checked only here.
        earlier, start = self._wrappers.latest_load
        if earlier is missing and prefix.startswith(start):
            return
        self._wrappers.latest_load = missing, prefix
        own, unexpected = self.state_dict(prefix=prefix), rest[0]
        if changed := [key for key in offered if key in own and not are_equal(offered[key], own[key])]:
            self._refuse(*cannot_load(changed[0]))
        missing += [key for key in own if key not in offered and is_the_models(key)]
        unexpected += [key for key in offered if key not in own]


class _Wrappers:
    """The `LoadedModule` of each of the source's modules, so that a shared one has only one.

    Each is kept alive by its parent. The references here are weak, or `del model` would not free the weights at once.
    """

    def __init__(self) -> None:
        self.by_id: WeakValueDictionary[int, LoadedModule] = WeakValueDictionary()
        self.latest_load: tuple[list[str] | None, str] = None, ""  # the `missing` list and the outermost prefix

    def __reduce__(self) -> Any:
        return _Wrappers, ()  # a copy starts empty, and `LoadedModule.__setstate__` fills it


def _source(model: CompiledModel) -> ScriptSource:
    return cast(ScriptSource, model.source)


def _class_name(module: Instance) -> str:
    return module.class_name.rpartition(".")[2]


def _wrapped(model: CompiledModel, wrappers: _Wrappers, value: Any) -> Any:
    if not isinstance(value, Instance):
        return value
    return wrappers.by_id.get(id(value)) or LoadedModule(model, value, wrappers)


def _assign(model: CompiledModel, module: Instance, name: str, value: Any) -> bool:
    plain = vars(value)["_instance"] if isinstance(value, LoadedModule) else value
    with about(file=model.path):
        return _source(model).set_attribute(module, name, plain)
