"""Times calls against each other, fairly and at the clock rate that short bursts get."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]

_BURST_SECONDS = 0.01
_BURST_CALLS = 10
_REST_SECONDS = 0.02
_ROUNDS = 5
_CYCLES_PER_SECOND = 2e9


class _CpuTimer:
    def __init__(self, call: Call) -> None:
        self.call = call

    def seconds(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        return (time.perf_counter() - start) / calls


class _GpuTimer:
    """Queues the calls behind a sleeping kernel, so that the GPU never waits for the host."""

    def __init__(self, call: Call, rest_seconds: float) -> None:
        self.rest_seconds = rest_seconds
        self.host = _CpuTimer(call)
        self.host_seconds = self.host.seconds(1)

    def seconds(self, calls: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(3):
            torch.cuda.current_stream().synchronize()
            time.sleep(self.rest_seconds)
            torch.cuda._sleep(int((2 * calls * self.host_seconds + 1e-3) * _CYCLES_PER_SECOND))
            start.record()
            self.host_seconds = min(self.host.seconds(calls), _BURST_SECONDS)
            end.record()
            if not start.query():  # Otherwise the sleep ended before the burst was queued.
                break
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls


def race(
    calls: Mapping[str, Call], device: torch.device, runs: int = 1, pace: float = 1
) -> dict[str, float]:
    """Microseconds for each call: the median of five interleaved bursts, in the best of `runs`.

    Bursts and rests are `pace` times shorter than usual.
    """
    for call in calls.values():
        call()
    timers = {
        name: _GpuTimer(call, _REST_SECONDS / pace) if device.type == "cuda" else _CpuTimer(call)
        for name, call in calls.items()
    }
    bursts = {
        name: max(1, min(_BURST_CALLS, round(_BURST_SECONDS / pace / timer.seconds(1))))
        for name, timer in timers.items()
    }

    def run() -> dict[str, float]:
        rounds = [
            {name: timers[name].seconds(bursts[name]) for name in calls} for _ in range(_ROUNDS)
        ]
        return {name: statistics.median(times[name] for times in rounds) for name in calls}

    medians = [run() for _ in range(runs)]
    return {name: 1e6 * min(times[name] for times in medians) for name in calls}
