"""How far a model that torch converts in eager mode, and cannot run, is from the float model. FX is the peer.

usage: python benchmarks/float_operators.py yolo|efficientnet

`yolo` has random weights, and batch norm statistics from the photographs. `efficientnet` is timm's pretrained B0. Needs
scikit-image for its photographs, torchvision, timm, and a torch that can still quantize.
"""

import copy
import io
import sys
import timeit
import warnings
from functools import partial

import torch
from skimage import data
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torchvision import transforms

import qconvert

PHOTOGRAPHS = "astronaut chelsea coffee rocket camera coins clock brick".split()
CROPS = 4  # of each photograph, for calibrating and again for measuring


class Conv(nn.Sequential):
    def __init__(self, inputs, outputs, kernel=1, stride=1):
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs, momentum=None), nn.SiLU(inplace=True))


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs, depth=1):
        super().__init__()
        half = outputs // 2
        self.left, self.right, self.join = Conv(inputs, half), Conv(inputs, half), Conv(outputs, outputs)
        self.blocks = nn.ModuleList(nn.Sequential(Conv(half, half), Conv(half, half, 3)) for _ in range(depth))

    def forward(self, x):
        y = self.left(x)
        for block in self.blocks:
            y = y + block(y)
        return self.join(torch.cat([y, self.right(x)], 1))


class Yolo(nn.Module):
    """A backbone, a pooling pyramid, one step of upsampling, and heads at two strides."""

    def __init__(self):
        super().__init__()
        self.early = nn.Sequential(
            Conv(3, 16, 3, 2), Conv(16, 32, 3, 2), CrossStage(32, 32), Conv(32, 64, 3, 2), CrossStage(64, 64, 2)
        )
        self.late = nn.Sequential(Conv(64, 128, 3, 2), CrossStage(128, 128, 2), Conv(128, 64))
        self.pool, self.pyramid = nn.MaxPool2d(5, 1, 2), Conv(192, 64)
        self.up, self.neck = nn.Upsample(scale_factor=2.0), CrossStage(128, 64)
        self.fine_head, self.coarse_head = nn.Conv2d(64, 85, 1), nn.Conv2d(64, 85, 1)

    def forward(self, x):
        fine = self.early(x)
        coarse = self.late(fine)
        pooled = self.pool(coarse)
        coarse = self.pyramid(torch.cat([coarse, pooled, self.pool(pooled)], 1))
        fine = self.neck(torch.cat([self.up(coarse), fine], 1))
        return torch.cat([self.fine_head(fine).flatten(2), self.coarse_head(coarse).flatten(2)], 2)


def yolo(images=None):
    model = Yolo()
    if images is not None:
        model.train()(images)
    for each in model.eval().modules():
        if isinstance(each, Conv):
            quantization.fuse_modules(each, ["0", "1"], inplace=True)
    return model


def efficientnet(images=None):
    import timm

    return timm.create_model("efficientnet_b0.ra_in1k", pretrained=images is not None).eval()


def crops():
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    crop = transforms.RandomResizedCrop(224, (0.5, 1))
    images = [transforms.ToTensor()(getattr(data, name)()).expand(3, -1, -1) for name in PHOTOGRAPHS]
    return torch.stack([normalize(crop(image)) for image in images for _ in range(CROPS)])


def calibrated(prepared, images):
    for batch in images.split(8):
        prepared(batch)
    return prepared


def in_eager_mode(model, images):
    wrapped = quantization.QuantWrapper(copy.deepcopy(model)).eval()
    wrapped.qconfig = quantization.get_default_qconfig("x86")
    return quantization.convert(calibrated(quantization.prepare(wrapped), images))


def through_fx(model, images):
    mapping = quantization.get_default_qconfig_mapping("x86")
    return quantize_fx.convert_fx(calibrated(quantize_fx.prepare_fx(copy.deepcopy(model), mapping, images[:1]), images))


def with_other_rule(model, converted, rounds_results=False, reduce_range=False):
    """Simulates in floats a rule that qconvert does not follow."""

    def rounded_input(module, args):
        return torch.quantize_per_tensor_dynamic(args[0], torch.quint8, reduce_range).dequantize()

    def rounded_result(layer, module, args, result):
        return torch.fake_quantize_per_tensor_affine(result, layer.scale, layer.zero_point, 0, 255)

    model = copy.deepcopy(model)
    layers = [(name, each) for name, each in model.named_modules() if type(each) in (nn.Conv2d, nn.Linear)]
    for index, (name, module) in enumerate(layers):
        layer = converted.module.get_submodule(name)
        module.weight.copy_(layer.weight().dequantize())
        if index:
            module.register_forward_pre_hook(rounded_input)
        if rounds_results or not index:
            module.register_forward_hook(partial(rounded_result, layer))
    return lambda x: model(converted.quant(x).dequantize())


def main(name):
    torch.manual_seed(0)
    calibration, images = crops(), crops()
    model = globals()[name](calibration)
    converted, state_dict, archive = in_eager_mode(model, calibration), io.BytesIO(), io.BytesIO()
    torch.save(converted.state_dict(), state_dict)
    torch.jit.save(torch.jit.script(converted), archive)
    state_dict.seek(0)
    archive.seek(0)
    timed = {
        "qconvert, state dict": qconvert.load(state_dict, model=model),
        "qconvert, scripted": qconvert.load(archive),
        "stock torch, FX": through_fx(model, calibration),
    }
    simulated = {
        "simulated, with results rounded": with_other_rule(model, converted, rounds_results=True),
        "simulated, with 7-bit inputs": with_other_rule(model, converted, reduce_range=True),
    }

    def outputs(run):
        return torch.cat([run(x) for x in images.split(1)])

    def seconds(run):
        return min(timeit.repeat(partial(run, images[:1]), number=1, repeat=20))

    want = outputs(model)
    for title, run in (timed | simulated).items():
        got = outputs(run)
        line = f"{title}: mean error {(got - want).abs().mean() / (want.max() - want.min()):.2%} of the range"
        line += f", relative L2 error {(got - want).norm() / want.norm():.3f}"
        if want.ndim == 2:
            line += f", same top class for {(got.argmax(1) == want.argmax(1)).sum()} of {len(want)}"
        print(line + (f", {seconds(run) / seconds(model):.2f} times the float model's time" if title in timed else ""))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", qconvert.QconvertWarning)
    with torch.no_grad():
        main(sys.argv[1])
