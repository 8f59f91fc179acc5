"""Makes a copy of the user's module with a state dict's layers and tensors in it."""

import copy
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qconvert.errors import BadInput, Unsupported, about, summary
from qconvert.frontends.eager import ambiguities, quantized_modules
from qconvert.frontends.eager.dry_run import check_scales_by_dry_run
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.quantized_modules import Quantize, QuantizedModule, Weighted, is_static
from qconvert.frontends.eager.rewrites import rewritten
from qconvert.frontends.eager.rules import CPU, RULES, ModuleInfo
from qconvert.frontends.eager.sparse import take_tensor
from qconvert.frontends.eager.torchao_modules import in_float32, torchao_module
from qconvert.frontends.eager.weight_norm import match_weight_norm
from qconvert.model import Layer
from qconvert.model.tree import join
from qconvert.tensors import to_runtime
from qconvert.torch_compat import (
    COMPILED_MODULE,
    buffers_of,
    children_of,
    hook_tables,
    parameters_of,
    unsaved_buffers_of,
)

ModulePath = tuple[str, ...]
OBSERVERS = ("activation_post_process", "observer", "weight_fake_quant")


class Assembled(NamedTuple):
    root: nn.Module
    names: dict[nn.Module, str]  # each module's name in the file
    prefixes: list[tuple[nn.Module, str]]  # each module with the prefix of its keys. A shared one has several.


def assemble(root: nn.Module, entries: Entries) -> Assembled:
    assembler = _Assembler(entries)
    assembler.visit(root, (), "")
    assembler.check()
    return assembler.build()


class _Assembler:
    """`visit` collects the changes by module path, and `build` applies them to a copy of the user's module."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
        self.infos: dict[ModulePath, ModuleInfo] = {}
        self.replacements: dict[ModulePath, nn.Module] = {}
        self.values: dict[ModulePath, dict[str, Any]] = {}
        self.prefixes: dict[ModulePath, str] = {}
        self.rewrites: set[ModulePath] = set()
        self.folded: list[ModuleInfo] = []
        self.fused_in_float: list[ModulePath] = []  # layers that were fused with a ReLU, but not quantized
        self.biased: Counter[int] = Counter()  # layers that a batch norm may be folded into, by channel count
        self._first_names: dict[tuple[int, str], str] = {}

    def visit(self, module: Any, path: ModulePath, name: str) -> None:
        entries, given = self.entries, module
        with about(layer=name):
            module = rewritten(given, name, entries)
        info = ModuleInfo.of(name, module)
        if module is not given:
            self.rewrites.add(path)
        if "module" not in children_of(module) and entries.holds(join(name, "module")):
            info.name = name = join(name, "module")  # the module was saved inside a DataParallel
        self.infos[path] = info
        with about(layer=name):
            made = torchao_module(info, entries) or (RULES[info.kind](info, entries) if info.kind in RULES else None)
        if made is not None:
            self.replacements[path] = made
            entries.ignore(name, *OBSERVERS)
            if isinstance(made, Weighted) and made.layer.bias is not None:
                self.biased[len(made.layer.bias)] += 1
        elif info.is_converted and info.kind in RULES and not entries.holds(join(name, "layers")):
            entries.miss(name, "as a quantized layer")
        elif info.kind.startswith("BatchNorm") and info.whole is info.module and entries.has_folded(name, module):
            self.replacements[path] = nn.Identity()
            self.folded.append(info)
        else:
            self._take_tensors(info, path)
            self._visit_children(module, path, name)

    def _visit_children(self, module: nn.Module, path: ModulePath, name: str) -> None:
        for key, child in children_of(module).items():
            if child is None:
                continue
            if key in OBSERVERS and type(child).__module__.startswith("torch."):
                self.replacements[(*path, key)] = nn.Identity()
                continue
            is_wrapper = key == COMPILED_MODULE or (key == "module" and not self.entries.holds(join(name, key)))
            child_name = name if is_wrapper else join(name, key)
            first = self._first_names.setdefault((id(module), key), child_name)
            self.visit(child, (*path, key), child_name)
            if first != child_name and not self.entries.are_alike(first, child_name):
                self.entries.differ(child_name, f"unlike {first}", "the same module")

    def _take_tensors(self, info: ModuleInfo, path: ModulePath) -> None:
        entries, module, name = self.entries, info.whole, info.name
        is_weighted = info.kind.startswith(("Conv", "Linear")) and module is info.module
        if info.kind and module is info.module and entries.holds(name, "0.weight"):
            name = join(name, "0")
            self.fused_in_float.append(path)
        values = self.values[path] = {}
        self.prefixes[path] = name
        match_weight_norm(module, name, entries)
        for key, own in (parameters_of(module) | buffers_of(module)).items():
            is_folded_bias = own is None and is_weighted and key == "bias"
            tensor = take_tensor(entries, name, key) if own is not None or is_folded_bias else None
            if tensor is not None:
                if own is not None and not nn.parameter.is_lazy(own):
                    entries.fits(join(name, key), tensor.shape, own.shape)
                    if tensor.layout != own.layout:
                        entries.differ(join(name, key), tensor.layout, own.layout)
                values[key] = nn.Parameter(tensor, requires_grad=False) if key in parameters_of(module) else tensor
            elif own is not None and key == "num_batches_tracked":  # only training reads it
                values[key] = torch.tensor(0)
            elif own is not None and key not in unsaved_buffers_of(module):
                entries.miss(join(name, key))
            elif own is not None and own.is_meta:
                raise BadInput(
                    f"the architecture's buffer {key} is on the meta device, and no state dict holds a buffer "
                    "that is not persistent",
                    "Build the architecture on the CPU, or give that buffer its values.",
                    layer=name,
                )
        for key, own in vars(module).items():
            if isinstance(own, Tensor) and entries.holds(name, key):  # such as weight_norm's, in a pickled module
                values[key] = to_runtime(entries.take(name, key, np.ndarray), CPU)
            elif isinstance(own, torch.ScriptObject) and not isinstance(module, torch.jit.ScriptModule):
                values[key] = entries.take(name, key, Layer)  # an FX graph holds packed weights itself
                if values[key] is None:
                    entries.miss(join(name, key))
        values |= entries.extra_state(name, module)
        if is_weighted and "bias" in values:
            self.biased[values["bias"].numel()] += 1

    def check(self) -> None:
        for info in self.folded:
            self.biased[info.module.num_features] -= 1
            if self.biased[info.module.num_features] < 0:
                self.entries.miss(info.name, "a batch norm that no layer can have folded in")
        made = [each for each in self.replacements.values() if isinstance(each, QuantizedModule)]
        stubs = [(each, self.infos[path].module) for path, each in self.replacements.items() if type(each) is Quantize]
        if not stubs and any(isinstance(each, Weighted) and is_static(each) for each in made):
            for info in self.infos.values():
                if info.kind == "QuantStub":
                    self.entries.miss(info.name)
        self.entries.check()
        ambiguities.choose_dtypes(stubs, made, self.infos[()].whole)

    def build(self) -> Assembled:
        modules: dict[ModulePath, Any] = self._copy({path: self.infos[path].whole for path in {(), *self.rewrites}})
        for path in sorted((self.infos.keys() | self.replacements.keys()) - {()}, key=len):
            children = children_of(modules[path[:-1]])
            modules[path] = children[path[-1]] = self.replacements.get(path, modules.get(path, children[path[-1]]))
        modules[()].eval()
        for path, values in self.values.items():
            for key, value in values.items():
                if key == "_extra_state":
                    modules[path].set_extra_state(value)
                else:
                    setattr(modules[path], key, value)
        first_infos = {modules[path]: info for path, info in reversed(self.infos.items())}
        for module, info in first_infos.items():
            _prepare_module(module, info)
        for path in self.infos:
            if path and COMPILED_MODULE in children_of(modules[path]):
                children_of(modules[path[:-1]])[path[-1]] = children_of(modules[path])[COMPILED_MODULE]
        root = modules[()].requires_grad_(False)
        unscaled = {module: info.name for module, info in first_infos.items() if info.has_lost_scale}
        check_scales_by_dry_run(root, unscaled)
        relus = {module: info.name for module, info in first_infos.items() if info.kind == "ReLU"}
        ambiguities.watch_relus(root, relus, [modules[path] for path in self.fused_in_float])
        names = {module: first_infos[module].name for module in root.modules() if module in first_infos}
        prefixes = [(modules[path], self.prefixes.get(path, info.name)) for path, info in self.infos.items()]
        return Assembled(in_float32(root), names, prefixes)

    def _copy(self, roots: dict[ModulePath, nn.Module]) -> dict[ModulePath, nn.Module]:
        """A `deepcopy` whose memo already holds the replacements, so that the user's weights are never copied."""
        memo: dict[int, Any] = {}
        # An overridden `train` may change weights in place, as LoRA layers do, so it must see copies of the file's.
        may_rewrite = any(type(info.whole).train is not nn.Module.train for info in self.infos.values())
        kept = {id(self.infos[path].whole) for path in self.values}
        for path, info in self.infos.items():
            if path in self.replacements and id(info.whole) not in kept:
                memo.setdefault(id(info.whole), self.replacements[path])
            for key, value in self.values.get(path, {}).items():
                if (own := getattr(info.whole, key, None)) is not None:
                    memo.setdefault(id(own), copy.deepcopy(value) if may_rewrite else value)
            for own in vars(info.whole).values():
                if isinstance(own, Tensor) and not own.is_leaf:  # left by weight_norm or pruning; deepcopy fails
                    memo[id(own)] = own.detach().clone()
        try:
            for path, made in self.replacements.items():
                if isinstance(made, QuantizedModule):
                    _keep_hooks(self.infos[path].whole, made, memo)
            return copy.deepcopy(roots, memo)
        except Exception as error:  # the user's own __deepcopy__ or __reduce__ may raise anything
            raise Unsupported(
                f"the architecture cannot be copied ({summary(error)})", "Give a module that copy.deepcopy can copy."
            ) from error


def _keep_hooks(original: nn.Module, made: nn.Module, memo: dict[int, Any]) -> None:
    """Copies the user's hooks, as `convert` does. Drops torch's own, which calibrate or compute a float weight."""
    pre_hooks, hooks, *_ = hook_tables(original)
    hooks = pre_hooks | hooks
    users = {key for key, hook in hooks.items() if not (getattr(hook, "__module__", None) or "").startswith("torch.")}
    for table, new_table in zip(hook_tables(original), hook_tables(made), strict=True):
        new_table.update(copy.deepcopy({key: value for key, value in table.items() if key in users}, memo))


def _prepare_module(module: Any, info: ModuleInfo) -> None:
    if isinstance(module, torch.jit.ScriptModule):  # a ScriptModule takes no hooks
        return
    vars(module).pop("qconfig", None)  # no longer needed, and not always picklable
    if info.has_lost_scale:
        module.register_forward_pre_hook(partial(quantized_modules.refuse_quantized, info.name))
    if isinstance(module, nn.DataParallel):
        module.device_ids = []
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0  # this turns off its fused kernel, which reads float weights
    is_encoder = isinstance(module, nn.TransformerEncoder)
    if is_encoder and any(isinstance(each, QuantizedModule) for each in module.modules()):
        module.use_nested_tensor = False  # the nested-tensor fast path reads float weights
