"""The table of engines, and the choice of one for a model."""

from qconvert.engines.base import Engine
from qconvert.engines.cuda import Cuda
from qconvert.engines.fbgemm import Fbgemm
from qconvert.engines.made_for import is_made_for_qnnpack
from qconvert.engines.onednn import Onednn
from qconvert.engines.qnnpack import Qnnpack
from qconvert.engines.x86 import X86
from qconvert.errors import Unsupported, about
from qconvert.model import Layer, Model

__all__ = ["ENGINES", "Engine", "choose_engine", "unsupported_layers"]

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (X86(), Fbgemm(), Qnnpack(), Onednn(), Cuda())}
PREFERRED = ("x86", "fbgemm", "qnnpack", "cuda")


def unsupported_layers(engine: Engine, layers: dict[str, Layer]) -> dict[str, str]:
    """Returns the layers that the engine does not support, each with the reason."""
    return {name: reason for name, layer in layers.items() if (reason := engine.unsupported_reason(layer))}


def choose_engine(model: Model, name: str | None = None, like_torch: str | None = None) -> Engine:
    """Returns the named engine, else the one that an artifact was packed for, else the default for the layers.

    The engine rounds float inputs like the release `like_torch`, or if that is None, like the artifact's release.
    """
    layers = model.layers
    name = name or model.engine or _default_engine(model, layers)
    if name not in ENGINES:
        raise Unsupported(f"there is no engine {name!r}", f"Choose one of {', '.join(ENGINES)}.")
    if refused := unsupported_layers(ENGINES[name], layers):
        capable = [other for other, engine in ENGINES.items() if not unsupported_layers(engine, layers)]
        (layer, reason), *others = refused.items()
        more = f" ({len(others)} more layers are unsupported too)" if others else ""
        with about(file=model.path, layer=layer):
            raise Unsupported(f"{name} cannot run it, because {reason}{more}", f"Use --engine {' or '.join(capable)}.")
    return ENGINES[name].like(model.like_torch if like_torch is None else like_torch)


def _default_engine(model: Model, layers: dict[str, Layer]) -> str:
    """Prefers qnnpack for a model that was evidently made for it, so that it keeps the rounding it was tested with."""
    preferred = ("qnnpack", *PREFERRED) if is_made_for_qnnpack(model, layers) else PREFERRED
    return next(name for name in preferred if not unsupported_layers(ENGINES[name], layers))
