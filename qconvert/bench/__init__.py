"""Times every backend beside stock torch and onnxruntime, in one run."""

from qconvert.bench.contenders import Job, contenders
from qconvert.bench.timing import LayerTime, Timing, race, time_layers

__all__ = ["Job", "LayerTime", "Timing", "contenders", "race", "time_layers"]
