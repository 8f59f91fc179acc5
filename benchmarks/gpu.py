"""Checks the triton backend on a GPU against the CPU's bits, and times it beside float16 on cuDNN.

usage: make gpu

It needs a torch that can still quantize, its Triton, and torchvision. The models have random weights.
Under TRITON_INTERPRET=1 it runs its comparisons on the CPU, on small inputs, and nothing else.
"""

import copy
import io
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import triton
from graphs import plan_of
from kernel_checks import CHECKS, DEVICE, assert_identical, run_seeds
from torch import nn
from torch.ao import quantization
from torch.nn import functional
from torchvision.models import quantization as quantizable

import qconvert
from qconvert.backends.triton.cuda_graphs import CALLS_FOR_A_GRAPH, Captured
from qconvert.backends.triton.fusion import Triton
from qconvert.engines import ENGINES

warnings.simplefilter("ignore")
warnings.filterwarnings("error", "a CUDA graph")
IS_ON_GPU = DEVICE.type == "cuda"
IMAGE, TOKENS = (224, 128) if IS_ON_GPU else (32, 4)
BATCHES = {"resnet50": (1, 64), "mobilenet_v2": (1, 64), "distilbert": (32,)}
WORKERS = min(len(os.sched_getaffinity(0)), 8)
SEEDS = 2 * WORKERS  # each may compile a kernel, which takes up to a second
SANITIZER_SECONDS = 180
WARM_UPS = CALLS_FOR_A_GRAPH + 2  # the first call captures the model, and the last is a replay


class Block(nn.Module):
    def __init__(self, width=768, heads=12):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x):
        parts = (
            layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        x = self.norms[0](x + self.output(functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.feed_forward(x))


class DistilBert(nn.Module):
    """It has that model's layers and sizes."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, 768), nn.Parameter(torch.randn(TOKENS, 768))
        self.blocks = nn.Sequential(nn.LayerNorm(768), *(Block() for _ in range(6 if IS_ON_GPU else 1)))

    def forward(self, tokens):
        return self.blocks(self.words(tokens) + self.positions)


def example(name, batch):
    return torch.randint(30522, (batch, TOKENS)) if name == "distilbert" else torch.randn(batch, 3, IMAGE, IMAGE)


def build(name):
    """The float model, with its batch norms folded, and the bytes of its quantized trace."""
    torch.manual_seed(0)
    x = example(name, 4)
    if name == "distilbert":
        floats = DistilBert().eval()
        quantized = quantization.quantize_dynamic(floats, {nn.Linear})
    else:
        floats = getattr(quantizable, name)(weights=None)
        for norm in (each for each in floats.modules() if isinstance(each, nn.BatchNorm2d)):
            norm.momentum = 1.0  # so that one batch sets its statistics, and no layer's output is all zeros
        floats.train()(x)
        floats.eval().fuse_model()
        quantized = copy.deepcopy(floats)
        quantized.qconfig = quantization.get_default_qconfig("x86")
        quantization.prepare(quantized, inplace=True)(x)
        quantization.convert(quantized, inplace=True)
    torch.jit.save(torch.jit.trace(quantized, x[:1], check_trace=False), file := io.BytesIO())
    return floats, file.getvalue()


def load(file, device, backend):
    return qconvert.load(io.BytesIO(file), device, backend=backend)


def check_model(name):
    """A GPU's float operators differ from a CPU's in their last bits, so the transformer is held to `exact` there."""
    file, reference_device = build(name)[1], DEVICE if name == "distilbert" else "cpu"
    model, reference = load(file, DEVICE, "triton"), load(file, reference_device, "exact")
    exact = load(file, DEVICE, "exact")
    for batch in (1, 3) if IS_ON_GPU else (1,):
        inputs = [example(name, batch) for _ in range(WARM_UPS if IS_ON_GPU else 2)]
        results = [model(x.to(DEVICE)) for x in inputs]  # a later call must leave each of them as it is
        for x, result in zip(inputs, results, strict=True):
            expected = reference(x.to(reference_device)).cpu()
            assert expected.unique().numel() > 10, "the model's output is too plain to show a fault"
            assert_identical(result, expected)
        assert_identical(exact(x.to(DEVICE)), expected)
    if IS_ON_GPU:
        check_replays(model, [example(name, 3).to(DEVICE) for _ in range(2)], lambda x: exact(x).cpu())


def check_replays(model, inputs, reference):
    """Two streams call the model at once, and each is still busy with its input when it does."""
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    for _ in range(WARM_UPS + 8):  # a shape that stays gets a plan of its own
        model(inputs[0])
    assert_replayed(model, inputs[0])
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                late = torch.zeros_like(x)
                torch.cuda._sleep(50_000_000)
                results.append(model(late.copy_(x)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    for x, result in zip(inputs, results, strict=True):
        assert_identical(result, reference(x))


def assert_replayed(model, x):
    """A plan that is not captured gives the same results, only more slowly."""
    with mock.patch.object(Captured, "replay", autospec=True, side_effect=Captured.replay) as replay:
        model(x)
    assert replay.call_count == 1, "the call was not replayed as a CUDA graph"


def check_call_that_waits():
    """Its capture must not be tried, since a failed one breaks the random number generator."""

    def program(call, x):
        return call("aten::masked_fill", x, call("aten::gt", x, 0), call("aten::min", x))

    x = torch.randn(8, device=DEVICE)
    plan = plan_of(program, Triton(ENGINES["x86"], DEVICE), x)
    for _ in range(WARM_UPS):
        assert torch.equal(plan.run([x.normal_()])[0], x.masked_fill(x > 0, x.min()))


def attempt(function, *args):
    """The error's text, or None."""
    torch.set_num_threads(2)
    try:
        function(*args)
    except Exception:
        return traceback.format_exc(limit=-6)


def run_checks():
    jobs = {name: (check_model, name) for name in BATCHES} | (
        {"a call that waits": (check_call_that_waits,)} if IS_ON_GPU else {}
    )
    jobs |= {check.__name__: (run_seeds, check, range(SEEDS)) for check in CHECKS}
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        futures = {name: pool.submit(attempt, *job) for name, job in jobs.items()}
        for name, future in futures.items():
            print(f"{name}: {future.result() or 'equal'}")
    return not any(future.result() for future in futures.values())


def start_sanitizers():
    if not (program := IS_ON_GPU and shutil.which("compute-sanitizer")):
        print("compute-sanitizer: not run, since it is not installed or there is no GPU")
        return {}
    code = "import kernel_checks as k; [k.run_seeds(check, range(2)) for check in k.CHECKS]"
    # Torch's allocator would hide an access past the end of a tensor within its own larger block.
    options = {"env": os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "start_new_session": True}
    options |= {"stdout": subprocess.PIPE, "text": True}
    return {
        tool: subprocess.Popen(
            [program, "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", code], **options
        )
        for tool in ("memcheck", "racecheck")
    }


def finish_sanitizer(tool, process, deadline):
    try:
        output = process.communicate(timeout=max(deadline - time.monotonic(), 1))[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # with its child, which would disturb the benchmark
        output = process.communicate()[0]
        has_errors = "========= Invalid" in output or "========= Error" in output
        print(f"compute-sanitizer {tool}: {output[-3000:] if has_errors else 'NOT FINISHED, and no error until then'}")
        return not has_errors
    print(f"compute-sanitizer {tool}: {'clean' if process.returncode == 0 else output[-3000:]}")
    return process.returncode == 0


def as_cuda_graph(model, x):
    """As qconvert does, each call copies its input in and its result out."""
    own, graph = x.clone(), torch.cuda.CUDAGraph()
    for _ in range(3):  # in which cuDNN picks its fastest kernels
        model(own)
    with torch.cuda.graph(graph):
        result = model(own)

    def call():
        own.copy_(x)
        graph.replay()
        return result.clone()

    return call


def milliseconds(calls, rounds=10, repeats=20):
    """The median of each, in turns."""
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1000 / repeats)
    return [statistics.median(times) for times in samples]


def benchmark():
    torch.backends.cudnn.benchmark = True
    print("\n| Model | Batch | float16, ms | triton, ms | Ratio |\n|---|--:|--:|--:|--:|")
    for name, batches in BATCHES.items():
        floats, file = build(name)
        half = floats.to(DEVICE, torch.float16, memory_format=torch.channels_last)
        for batch in batches:
            model, x = load(file, DEVICE, "triton"), example(name, batch).to(DEVICE)
            for _ in range(WARM_UPS):
                model(x)
            assert_replayed(model, x)
            given = x.to(torch.float16, memory_format=torch.channels_last) if x.is_floating_point() else x
            peer, ours = milliseconds([as_cuda_graph(half, given), lambda: model(x)])  # noqa: B023
            print(f"| {name} | {batch} | {peer:.3f} | {ours:.3f} | {ours / peer:.2f} |")


@torch.no_grad()
def main():
    if not (IS_ON_GPU or triton.knobs.runtime.interpret):
        sys.exit("This torch sees no GPU. With TRITON_INTERPRET=1 the comparisons run on the CPU.")
    start, device = time.monotonic(), torch.cuda.get_device_name(DEVICE) if IS_ON_GPU else "Triton's interpreter"
    print(f"{device}, torch {torch.__version__}, Triton {triton.__version__}")
    sanitizers = start_sanitizers()
    passed = [run_checks()]
    deadline = max(time.monotonic(), start + SANITIZER_SECONDS)
    passed += [finish_sanitizer(tool, process, deadline) for tool, process in sanitizers.items()]
    if IS_ON_GPU:
        benchmark()
    print(f"\n{'Passed' if all(passed) else 'FAILED'} on {device}, in {time.monotonic() - start:.0f} s")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
