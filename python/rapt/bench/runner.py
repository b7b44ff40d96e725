"""The built-in suites, and the measurement of one of their entries."""

import csv
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import resources

import torch

from rapt.bench import fused_rows, peers, rows
from rapt.bench.attention import AttentionWorkload
from rapt.bench.shape import AttentionShape
from rapt.bench.tangent import TangentWorkload
from rapt.bench.timing import Call, race
from rapt.bench.workload import Workload, check_fields, parse_shape

PASSES = ("forward", "training")

# A shape names its operation with `op=`; attention is the default.
OPERATIONS: dict[str, Callable[..., Workload]] = {
    "attention": AttentionWorkload,
    "jvp": TangentWorkload,
    "rotary": fused_rows.RotaryWorkload,
    "cross_entropy": fused_rows.CrossEntropyWorkload,
    "softmax": rows.SoftmaxWorkload,
    "norm": rows.NormWorkload,
    "fused_norm": fused_rows.FusedNormWorkload,
}
PEERS = [*peers.PEERS, *rows.PEERS]


@dataclass(frozen=True)
class Recorded:
    """Microseconds that one pass takes on an H100 SXM, as the suite lists them."""

    peer: str
    peer_us: float
    cudnn_us: float | None
    floor_us: float


@dataclass(frozen=True)
class Entry:
    family: str
    name: str
    shape: str
    recorded: dict[str, Recorded] = field(default_factory=dict)  # By pass.

    def build(self, device: torch.device) -> Workload:
        fields = parse_shape(self.shape)
        if (operation := fields.pop("op", "attention")) not in OPERATIONS:
            raise ValueError(f"op is {operation!r}, but must be one of {', '.join(OPERATIONS)}")
        check_fields(fields, AttentionShape if operation == "attention" else OPERATIONS[operation])
        return OPERATIONS[operation](device, **fields)


@dataclass
class Result:
    entry: Entry
    measured_us: dict[str, dict[str, float]] = field(default_factory=dict)  # By pass, contender.
    flops: dict[str, float] = field(default_factory=dict)
    # By contender, why it has no time or why its time does not count.
    unsupported: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def rival(self, name: str) -> tuple[str, float] | None:
        """The fastest right peer in this pass, and its time. A * marks a recorded one."""
        times = self.measured_us.get(name, {})
        rivals = {peer: us for peer, us in times.items() if peer not in ("rapt", *self.failed)}
        if recorded := self.entry.recorded.get(name):
            rivals[f"{recorded.peer}*"] = recorded.peer_us
        return min(rivals.items(), key=lambda item: item[1], default=None)

    def ratio(self, name: str) -> float | None:
        """How many times faster Rapt is than that peer, if Rapt's results were right."""
        ours, rival = self.measured_us.get(name, {}).get("rapt"), self.rival(name)
        return rival[1] / ours if ours and rival and "rapt" not in self.failed else None


def load_suite(device: torch.device) -> list[Entry]:
    """The suite for this kind of device. Recorded times come with it only on a Hopper GPU."""
    comparable = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)

    def recorded(row: dict[str, str], name: str) -> Recorded:
        us, cudnn, floor = (row[f"{name}_{column}"] for column in ("us", "cudnn_us", "floor_us"))
        return Recorded(
            row[f"{name}_peer"], float(us), float(cudnn) if cudnn else None, float(floor)
        )

    text = resources.files("rapt.bench").joinpath(f"{device.type}.csv").read_text()
    return [
        Entry(
            row["family"],
            row["name"],
            row["shape"],
            {name: recorded(row, name) for name in PASSES if comparable and row[f"{name}_us"]},
        )
        for row in csv.DictReader(text.splitlines())
    ]


def precompile(entries: Iterable[Entry], device: torch.device) -> None:
    """Compiles the GPU kernels of all entries at once. Any error is left for `measure` to meet."""
    if device.type == "cuda":
        with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
            for entry in entries:
                pool.submit(lambda entry: entry.build(device).compile(), entry)
        torch.cuda.empty_cache()


def _describe(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def measure(
    entry: Entry, device: torch.device, rivals: Sequence[str] = (), runs: int = 1
) -> Result:
    """Checks, then times, Rapt and each of `rivals`. What goes wrong is noted in the result."""
    result = Result(entry)
    try:
        workload = entry.build(device)
        result.flops = workload.flops
        calls: dict[str, dict[str, Call]] = {}
        for contender in ("rapt", *rivals):
            try:
                # SDPA explains a refusal in many warnings before it raises.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    forward = workload.forward(contender)
                    if wrong := workload.check(contender, forward):
                        result.failed[contender] = "\n".join(wrong)
            except Exception as error:
                refused = contender != "rapt" or isinstance(error, NotImplementedError)
                (result.unsupported if refused else result.failed)[contender] = _describe(error)
                continue
            for name, call in workload.passes(forward).items():
                calls.setdefault(name, {})[contender] = call
        for name, contenders in calls.items():
            result.measured_us[name] = race(contenders, device, runs)
    except (RuntimeError, TypeError, ValueError) as error:
        result.failed.setdefault("rapt", _describe(error))
    return result
