"""Exports torchvision's detectors, and compares onnxruntime's boxes and time with stock torch's at two image sizes.

usage: python benchmarks/detectors.py MODEL script|trace|state-dict [OPTIONS OF EXPORT]

MODEL is a function of this file, such as `ssdlite`. Its weights are random, FX quantizes its backbone, and its linear
layers are dynamic. Needs torchvision, and a torch that can still quantize.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
import warnings

import numpy as np
import onnxruntime
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torchvision.models import detection

RANDOM = {"weights": None, "weights_backbone": None}
SIZES = (300, 451), (480, 375)


def ssdlite():
    return detection.ssdlite320_mobilenet_v3_large(**RANDOM)


def faster_rcnn():
    return detection.fasterrcnn_mobilenet_v3_large_320_fpn(**RANDOM, box_score_thresh=0.01)


def retinanet():
    return detection.retinanet_resnet50_fpn(**RANDOM, min_size=320, max_size=480, score_thresh=0.011)


def mask_rcnn():
    options = {"rpn_post_nms_top_n_test": 150, "box_detections_per_img": 20, "box_score_thresh": 0.01}
    return detection.maskrcnn_resnet50_fpn(**RANDOM, min_size=320, max_size=480, **options)


class OneImage(nn.Module):
    """A trace cannot return a list of dicts."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, images_0):
        return tuple(self.detector([images_0])[0].values())


def quantized(model, images):
    batch = model.eval().transform(images)[0].tensors
    for each in model.modules():
        if isinstance(each, nn.BatchNorm2d):  # without statistics, every image gives the same scores
            each.train().momentum = None
    model.head(list(model.backbone(batch).values())) if hasattr(model, "head") else model.backbone(batch)
    owner, name = (model.backbone, "body") if hasattr(model.eval().backbone, "body") else (model, "backbone")
    observed = quantize_fx.prepare_fx(getattr(owner, name), quantization.get_default_qconfig_mapping("fbgemm"), batch)
    observed(batch)
    setattr(owner, name, quantize_fx.convert_fx(observed))
    return quantization.quantize_dynamic(model, {nn.Linear})


def saved(model, source, image, path):
    """The model as a function of one image, in the form that was saved."""
    if source == "state-dict":
        torch.save(model.state_dict(), path)
        return OneImage(model)
    program = torch.jit.script(model) if source == "script" else torch.jit.trace(OneImage(model).eval(), image)
    program.save(path)
    return program if source == "trace" else lambda image: tuple(program([image])[1][0].values())


def main(name, source, *options):
    torch.manual_seed(0)
    images = [nn.functional.interpolate(torch.rand(1, 3, 24, 24), size, mode="bilinear")[0] for size in SIZES]
    stock = saved(quantized(globals()[name](), images), source, images[0], "model.pt")
    np.savez("image.npz", images[0])
    shutil.copy(__file__, "detectors.py")  # for --model to import
    options += ("--model", f"detectors:{name}") if source == "state-dict" else ()
    free = "--dynamic images_0:1 --dynamic images_0:2 --engine fbgemm --like-torch".split()
    command = "export", "model.pt", "--input", "image.npz", "-o", "model.onnx", *free, torch.__version__[:4], *options
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "qconvert", *command], check=True)
    print(f"exported in {time.perf_counter() - start:.0f} s")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession("model.onnx", settings)
    for image in images:
        calls = lambda x=image: session.run(None, {"images_0": x.numpy()}), lambda x=image: stock(x)
        got, wanted = (np.column_stack(call()[:3]) for call in calls)
        distances = np.abs(got[:, None] - wanted).max(2).min(0, initial=np.inf)
        ours, theirs = (min(timeit.repeat(call, number=1, repeat=3)) for call in calls)
        print(
            f"{tuple(image.shape)}: {(distances < 0.5).sum()} of stock's {len(wanted)} detections are among "
            f"onnxruntime's {len(got)}, within half a pixel. The median distance is {np.median(distances):.1g}. "
            f"It takes {ours / theirs:.2f} times as long."
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.backends.quantized.engine = "fbgemm"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), torch.no_grad():
        main(*sys.argv[1:])
