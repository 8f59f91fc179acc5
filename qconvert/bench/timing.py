"""Times whole calls. The contenders take turns, so that a change in the machine's load affects them all."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from qconvert.agreement import compare
from qconvert.bench.requests import Contender, Once, Request
from qconvert.errors import QconvertError, summary
from qconvert.runtime.fallback_record import NOT_IN_STOCK
from qconvert.script.values import map_leaves
from qconvert.tensors import flat_arrays, to_runtime

WARM_UPS = 3  # TorchScript optimizes on its second call
FEWEST_ROUNDS = 5
PAUSE_SECONDS = 0.01  # before a turn, since the idle threads of the previous contender spin for a while
TURN_SECONDS = 0.02
REQUESTS_PER_TURN = 10  # used only if the shapes change


@dataclass
class Timing:
    name: str
    milliseconds: float | None = None  # the median, or on changing shapes the mean
    ratio: float | None = None  # to the fastest peer, or with no peer to the first contender
    worst_error: float | None = None  # against the first contender, as a share of the output's range
    skipped: str | None = None
    calls: int = 0
    total_milliseconds: float | None = None
    p99_milliseconds: float | None = None
    p99_ratio: float | None = None


def race(
    makers: Mapping[str, Callable[[], Contender]],
    peers: set[str],
    device: torch.device,
    seconds: float,
    requests: Request | Iterator[Request],
) -> tuple[list[Timing], str]:
    """Returns the timings, and the name of the contender that their ratios refer to.

    If `requests` is a stream, every contender gets the same requests from it, and runs each one once.
    """
    timings = {name: Timing(name) for name in makers}
    warm_ups = [requests] * WARM_UPS if isinstance(requests, dict) else list(islice(requests, WARM_UPS))
    with warnings.catch_warnings():
        ready = _warmed_up(makers, warm_ups, timings)
    samples: dict[str, list[float]] = {name: [] for name in ready}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < FEWEST_ROUNDS or time.perf_counter() < end:
        rounds += 1
        turn = [] if isinstance(requests, dict) else list(islice(requests, REQUESTS_PER_TURN))
        for name, (contender, warm_up) in ready.items():
            samples[name] += _take_turn(warm_up, list(map(contender, turn)), device)
    average = statistics.median if isinstance(requests, dict) else statistics.fmean
    times = {name: (average(each), float(np.percentile(each, 99))) for name, each in samples.items()}
    baseline = min(peers & times.keys(), key=times.__getitem__, default=next(iter(times)))
    for name, (usual, p99) in times.items():
        timing = timings[name]
        timing.milliseconds, timing.ratio = usual, usual / times[baseline][0]
        timing.p99_milliseconds, timing.p99_ratio = p99, p99 / times[baseline][1]
        timing.calls, timing.total_milliseconds = len(samples[name]), sum(samples[name])
    return list(timings.values()), baseline


def _warmed_up(
    makers: Mapping[str, Callable[[], Contender]], requests: list[Request], timings: dict[str, Timing]
) -> dict[str, tuple[Contender, Once]]:
    """Returns the contenders that can run the model, each with its last call. Notes the errors in `timings`."""
    ready, first = {}, None
    for name, make in makers.items():
        try:
            calls = list(map(contender := make(), requests))
            outputs = [_arrays(once()) for once in calls][0]  # noqa: RUF015
        except Exception as error:  # a peer may raise any error for a model that it cannot run
            if first is None:
                raise
            timings[name].skipped = error.cause if isinstance(error, QconvertError) else _last_line(error)
            continue
        ready[name], first = (contender, calls[-1]), outputs if first is None else first
        warnings.filterwarnings("ignore", NOT_IN_STOCK)  # the others open the same model again
        agreement = compare(outputs, first)
        timings[name].worst_error = None if agreement.mismatch else agreement.worst_error
    return ready


def _take_turn(once: Once, others: list[Once], device: torch.device) -> list[float]:
    """Times each of `others`. If there are none, it repeats `once` for the length of a turn."""
    time.sleep(PAUSE_SECONDS)
    once()  # wakes its threads, and brings its weights back into the caches
    if others:
        return [timed(each, device)[0] for each in others]
    end, samples = time.perf_counter() + TURN_SECONDS, list[float]()
    while not samples or time.perf_counter() < end:
        samples.append(timed(once, device)[0])
    return samples


def timed(once: Once, device: torch.device) -> tuple[float, Any]:
    """The milliseconds that a call takes, and its result."""
    wait = (lambda: torch.cuda.synchronize(device)) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = once()
    wait()
    return (time.perf_counter() - start) * 1000, result


def _arrays(result: object) -> list[np.ndarray]:
    return flat_arrays(map_leaves(lambda leaf: to_runtime(leaf, torch.device("cpu")), result))


def _last_line(error: Exception) -> str:
    """The last line of the message, since TorchScript prints a trace before the cause."""
    return summary(Exception(str(error).strip().rpartition("\n")[2] or type(error).__name__))
