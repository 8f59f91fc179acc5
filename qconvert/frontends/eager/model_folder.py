"""Builds the float architecture of a Hugging Face model from its folder, without weights.

config.json is data. It chooses among the classes that transformers itself has, and never names code to fetch or import.
"""

import importlib
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import numpy as np
from torch import nn

from qconvert.errors import BadInput, Unsupported, about, summary
from qconvert.formats.checkpoint.prepared import outline
from qconvert.formats.containers.files import CONFIG, GENERATION_CONFIG
from qconvert.frontends.eager.fitting import tied_names
from qconvert.frontends.eager.older_transformers import with_current_keys
from qconvert.matching import fitting_prefixes, unwrapped
from qconvert.messages import listed, quietly, warn
from qconvert.model import Layer, Model
from qconvert.model.tree import join, layer_name

# These settings say how to load the weights, or with which kernels to run them. qconvert decides both.
LOADING = re.compile(
    r"quantization_config|(torch_)?dtype|use_pretrained_backbone|checkpoint_path|\w*_implementation\w*|__\w+__"
)
BUILT_IN_KERNELS = ("eager", "sdpa")
GIVE_FOLDER = "Give the folder that save_pretrained wrote for this model. Nothing is downloaded."
GIVE_CLASS = "Write a function that makes the float model, and give that: --model package.module:name, or model=make()."
_building = threading.Lock()


class Misfit(NamedTuple):
    """How far a class is from the file. The fields are in the order in which they count."""

    lacks_weights: bool
    unused: int
    misshapen: int
    prefix_length: int
    needs_ties: bool


def from_folder(path: str | os.PathLike[str], saved: Model | None, has_weights: bool = False) -> nn.Module:
    """The class that the folder names, or else the one of its model type that fits the keys of the `saved` model.

    Unless it `has_weights`, its parameters are on the meta device. Its buffers always have their values.
    """
    file = Path(path) if os.path.isfile(path) else Path(path, CONFIG)
    if not os.path.isfile(file):
        raise BadInput(f"{path} is not a folder with a {CONFIG}", GIVE_FOLDER)
    with about(file=file):
        settings = _settings(file)
        transformers = _transformers()
        with _running_transformers():
            config = _config(transformers, settings, file)
            module, doubt = _chosen(transformers, config, saved)
            module = type(module)(config) if has_weights else module
            if module.can_generate() and (generation := file.with_name(GENERATION_CONFIG)).is_file():
                module.generation_config = type(module.generation_config).from_dict(_settings(generation))
            elif module.can_generate():  # older releases kept these settings in config.json
                module.generation_config.update(**settings)
    if doubt:
        warn("", f"{file}: {doubt}, so the model is taken to be transformers' own {type(module).__name__}")
    if (adapter := file.with_name("adapter_config.json")).is_file():  # `from_pretrained` would apply it
        warn("", f"{adapter}: the adapter is not applied. To use it, merge it into the float model before quantizing")
    return module.eval()


def _settings(file: Path) -> dict[str, Any]:
    def kept(entries: dict[str, Any]) -> Any:
        if entries.keys() == {"__float__"}:  # how transformers writes infinity
            return float(entries["__float__"])
        return {key: value for key, value in entries.items() if not LOADING.fullmatch(key) or is_plain(key, value)}

    def is_plain(key: str, value: Any) -> bool:
        return key == "cache_implementation" or (key.endswith("_implementation") and value in BUILT_IN_KERNELS)

    with about(file=file):
        try:
            settings = json.loads(file.read_bytes(), object_hook=kept)
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise BadInput(f"it cannot be read as JSON ({summary(error)})", GIVE_FOLDER) from error
        if not isinstance(settings, dict):
            raise BadInput("it does not hold a JSON object", GIVE_FOLDER)
    return settings


def _transformers() -> Any:
    try:
        with quietly():  # it imports torchao and others, which log what they find
            importlib.import_module("transformers.modeling_utils")
        return importlib.import_module("transformers")
    except ImportError as error:
        cause = f"a Hugging Face model needs transformers, which cannot be imported ({summary(error)})"
        raise Unsupported(cause, "Install it: pip install transformers") from error


@contextmanager
def _running_transformers() -> Iterator[None]:
    """Meanwhile nothing comes from the hub or its cache of code, whatever a config or a class asks for."""
    with _building, ExitStack() as undo:
        for module, name, value in (
            ("huggingface_hub.constants", "HF_HUB_OFFLINE", True),  # a detector's config may only name its backbone
            ("transformers.dynamic_module_utils", "TIME_OUT_REMOTE_CODE", 0),  # or it offers to run a part's auto_map
            ("transformers.integrations.hub_kernels", "get_kernel", _no_kernel),
            ("kernels", "get_kernel", _no_kernel),
        ):
            with suppress(ImportError, AttributeError):  # not installed, or not in this release
                undo.enter_context(patch.object(importlib.import_module(module), name, value))
        try:
            yield
        except (BadInput, Unsupported):
            raise
        except Exception as error:  # a constructor may raise anything for a setting that it does not expect
            if "trust_remote_code" in str(error):
                raise _needs_remote_code() from error
            if type(error).__name__ in ("OfflineModeIsEnabled", "LocalEntryNotFoundError"):
                raise Unsupported("a part of the model is described only on the hub", GIVE_CLASS) from error
            cause = f"transformers cannot build the model from it ({type(error).__name__}: {summary(error)})"
            raise Unsupported(cause, f"Use the release of transformers that wrote it. {GIVE_CLASS}") from error


def _no_kernel(name: str, *_: Any, **__: Any) -> NoReturn:
    raise FileNotFoundError(f"qconvert does not load the kernel {name}")  # so a class takes its plain PyTorch code


def _config(transformers: Any, settings: dict[str, Any], file: Path) -> Any:
    kind = settings.get("model_type")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[kind].from_dict(deepcopy(settings) | {"name_or_path": str(file.parent)})
    if "auto_map" in settings:
        raise _needs_remote_code()
    if kind is None:
        raise BadInput("it has no model_type, so it does not describe a model of transformers", GIVE_FOLDER)
    raise Unsupported(f"transformers {transformers.__version__} has no model type {kind!r}", "Install a newer one.")


def _needs_remote_code() -> Unsupported:
    return Unsupported("the model needs the remote code that its auto_map names, which qconvert never runs", GIVE_CLASS)


def _chosen(transformers: Any, config: Any, saved: Model | None) -> tuple[Any, str]:
    """Returns the module, and the reason to tell the user of its class, if there is one."""
    classes, named = _classes(transformers, config), str(next(iter(config.architectures or ()), ""))
    is_foreign, has_remote_code = bool(named) and named not in dir(transformers), hasattr(config, "auto_map")
    if is_foreign and has_remote_code:
        raise _needs_remote_code()
    modules = {named: _without_weights(classes.pop(named), config)} if named in classes else {}
    if saved and (not modules or any(_misfit(modules[named], saved))):
        for name, cls in classes.items():
            with suppress(Exception), quietly():  # a head may need settings that this config lacks
                modules[name] = _without_weights(cls, config)
    if not modules:
        raise Unsupported("its architectures name no class of its model type", f"Name one of {listed(classes)}.")
    misfits = {name: _misfit(module, saved) for name, module in modules.items()}
    least = min(misfits.values())
    best = [name for name in modules if misfits[name] == least]
    if named in best or (named in modules and least.lacks_weights):
        return modules[named], "its auto_map is not followed" * has_remote_code
    if least.lacks_weights or least.misshapen:  # assembling it will list the differences
        return modules[best[-1]], ""
    if is_foreign or len(best) > 1:
        # A user's class may have the weights of one of transformers', and compute something else with them.
        cause = f"transformers has no class {named}" if is_foreign else "several classes fit the file's keys"
        raise Unsupported(cause, f"If the model is a {' or a '.join(best)}, put that into architectures. {GIVE_CLASS}")
    return modules[best[0]], f"its {named} does not fit the file's keys" if named else "it names no architectures"


def _classes(transformers: Any, config: Any) -> dict[str, type]:
    """The public models that take this config. They are in the file beside that of its class."""
    source = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    public = {name: getattr(source, name) for name in sorted(source.__all__) if not name.endswith("PreTrainedModel")}
    return {
        name: cls
        for name, cls in public.items()
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    }


def _without_weights(cls: type, config: Any) -> nn.Module:
    """Under `torch.device("meta")` the buffers that no file holds would be lost too, so only parameters go there."""
    thread = threading.get_ident()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:  # one that is tied stays the same object
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        return cls(deepcopy(config))


def _shapes(entries: Mapping[str, Any]) -> dict[str, tuple[int, ...] | None]:
    """The file's modules that have tensors, each with the shape of its `weight` if it has one."""
    shapes: dict[str, tuple[int, ...] | None] = {}
    for key, value in entries.items():
        owner, _, last = unwrapped(key).rpartition(".")
        if isinstance(value, Layer):
            shapes[layer_name(unwrapped(key))] = getattr(getattr(value, "weight", None), "shape", None)
        elif isinstance(value, np.ndarray):
            shapes[owner] = value.shape if last == "weight" else shapes.get(owner)
    return shapes


def _misfit(module: nn.Module, model: Model | None) -> Misfit:
    shapes = _shapes(with_current_keys(outline(model), module).root.attributes if model else {})
    modules = dict(module.named_modules(remove_duplicate=False))
    groups = [[name.rpartition(".")[0] for name in names] for names in tied_names(module)]
    # A batch norm may have been folded away, and a parametrized weight has other keys in older files.
    groups = [x for x in groups if "BatchNorm" not in type(modules[x[0]]).__name__ and "parametrizations" not in x[0]]
    prefixes = fitting_prefixes(shapes, {group[0] for group in groups if len(group) == 1})
    prefix = prefixes[0] if prefixes else ""
    saved = {name: shapes[join(prefix, name)] for name in modules if join(prefix, name) in shapes}
    own = {name: getattr(getattr(modules[name], "weight", None), "shape", None) for name in saved}
    return Misfit(
        lacks_weights=any(saved.keys().isdisjoint(group) for group in groups),
        unused=len(shapes) - len(saved),
        misshapen=sum(shape is not None and shape != own[name] for name, shape in saved.items()),
        prefix_length=len(prefix),
        needs_ties=any(name not in saved for group in groups for name in group),
    )
