"""The modules of a TorchScript program as torch lists them, and whether a hook on one of them can fire."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from qconvert.errors import Unsupported, about
from qconvert.frontends.torchscript.calls import FORWARD, Calls
from qconvert.migrate.folded import is_folded_class
from qconvert.model.tree import join, layer_name
from qconvert.runtime.hooks import CANNOT_FIRE, inlined_by_fx
from qconvert.script.program import Program, ScriptClass
from qconvert.script.values import Instance
from qconvert.tensors import is_tensor

CONTAINERS = {"Sequential": nn.Sequential, "ModuleList": nn.ModuleList, "ModuleDict": nn.ModuleDict}
# Even in Python, classes with these endings and their children may never be called. It is no sign of inlining.
NEVER_CALLED = ("PackedParams", "PackedParameter", "Functional")
BARE_MODULE = re.compile(r"__torch__\.torch\.nn\.modules\.module\.(\w+\.)?Module")
FROM_BEFORE = "Load the file from before that was done, or its state dict with model=."


@dataclass(eq=False, repr=False)
class Inlined(Instance):
    """A submodule that was folded into the root's graph. It is known only from the dotted names of its attributes."""

    path: str = ""


class ModuleTree:
    def __init__(self, program: Program, root: Instance) -> None:
        self.program, self.root = program, root
        self.is_folded = is_folded_class(root.class_name)
        self.is_frozen = "training" not in root.attributes
        self._inlined: dict[str, dict[str, Instance]] = {"": {}}  # the children, by their parent's path
        for key in root.attributes if self.is_folded else ():
            self._add_inlined(key)

    def _add_inlined(self, key: str) -> None:
        owner, parent = layer_name(key) if layer_name(key) != key else key.rpartition(".")[0], ""
        for name in filter(None, owner.split(".")):
            path = join(parent, name)
            self._inlined.setdefault(parent, {}).setdefault(name, Inlined("Inlined", path=path))
            parent = path

    @cached_property
    def calls(self) -> Calls:
        return Calls(self.program, self.root)

    def class_of(self, module: Instance) -> ScriptClass:
        return self.program.class_named(module.class_name)

    def has_method(self, module: Instance, name: str) -> bool:
        is_attribute = isinstance(module, Inlined) or name in module.attributes
        return not is_attribute and name in self.class_of(module).methods

    def member_names(self, module: Instance, table: str) -> list[str]:
        """The names of its "modules", "parameters" or "buffers"."""
        if table == "modules":
            return list(self.children(module))
        listed = [] if isinstance(module, Inlined) else self.class_of(module).listed(f"__{table}__")
        return [name for name in listed if is_tensor(module.attributes.get(name))]

    def children(self, module: Instance) -> dict[str, Instance]:
        if self.is_folded:
            return self._inlined.get(module.path if isinstance(module, Inlined) else "", {})
        held = ((name, value) for name, value in module.attributes.items() if isinstance(value, Instance))
        return {name: value for name, value in held if self.class_of(value).base == "Module"}

    def walk(self, module: Instance, path: str = "") -> Iterator[tuple[str, Instance]]:
        yield path, module
        for name, child in self.children(module).items():
            yield from self.walk(child, join(path, name))

    def container_type(self, module: Instance) -> type[nn.Module] | None:
        """The file does not name a class's base, so numbered children are taken as a subclass of Sequential."""
        package, _, name = module.class_name.rpartition(".")
        if package.startswith("__torch__.torch.nn.") and name in CONTAINERS:
            return CONTAINERS[name]
        names = list(self.children(module))
        return nn.Sequential if names and names == list(map(str, range(len(names)))) else None

    def require_hooks_to_fire(self, module: Instance) -> None:
        """Raises if a hook would fire in Python but not here. One on a module that nothing ever called is allowed."""
        path, lineage = self._lineages.get(module, ("", [module]))
        with about(layer=path):
            if self.is_folded:
                raise Unsupported(
                    f"{CANNOT_FIRE}: the file is a graph whose layers are folded into one forward",
                    "Load a converted model's TorchScript file, or its state dict with model=.",
                )
            methods = self.class_of(module).methods
            called = [methods[name] for name in self.calls.methods.get(module, ()) if FORWARD.fullmatch(name)]
            if called and not any(map(_takes_or_gives_values, called)):
                raise Unsupported(
                    f"{CANNOT_FIRE}: it passed its input on unchanged, so tracing kept no input or output of it",
                    "Hook the module before it. In a loop over all modules, catch this QconvertError.",
                )
            if called:
                return
            if self.is_frozen:
                raise Unsupported(f"{CANNOT_FIRE}: freezing inlined its code", FROM_BEFORE)
            if BARE_MODULE.fullmatch(module.class_name) and self.children(module) and not methods:
                raise inlined_by_fx()
            if self._may_be_inlined(lineage):
                raise Unsupported(f"{CANNOT_FIRE}: its code was inlined, and the file never calls it", FROM_BEFORE)

    def _may_be_inlined(self, lineage: list[Instance]) -> bool:
        """Whether the innermost of these modules that runs at all does so without calling any of its submodules."""
        running = next((each for each in reversed(lineage) if self.calls.methods.get(each)), self.root)
        is_holder = self.container_type(lineage[-1]) in (nn.ModuleList, nn.ModuleDict)
        if is_holder or running is lineage[-1] or any(each.class_name.endswith(NEVER_CALLED) for each in lineage[-2:]):
            return False
        return not any(self.calls.methods.get(each) for path, each in self.walk(running) if path)

    @cached_property
    def _lineages(self) -> dict[Instance, tuple[str, list[Instance]]]:
        """For each module, its path and the modules from the root down to it."""
        found = {self.root: ("", [self.root])}
        for _, parent in self.walk(self.root):
            path, lineage = found[parent]
            for name, child in self.children(parent).items():
                found.setdefault(child, (join(path, name), [*lineage, child]))
        return found


def _takes_or_gives_values(method: ast.FunctionDef) -> bool:
    return len(method.args.args) > 1 or not method.returns or ast.unparse(method.returns) not in ("None", "NoneType")
