"""Results as a table, printed row by row, and as JSON."""

import dataclasses
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

import rapt
from rapt.bench.runner import PASSES, Result

_NAME_WIDTH = 24


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return f"{name}, Rapt {rapt.__version__}, PyTorch {torch.__version__}"


def means(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    """For each pass, the geometric mean and the least of the ratios, and how many there are."""
    found = {}
    for name in PASSES:
        if ratios := [ratio for result in results if (ratio := result.ratio(name))]:
            mean = statistics.geometric_mean(ratios)
            found[name] = {"mean": mean, "least": min(ratios), "shapes": len(ratios)}
    return found


def as_json(families: dict[str, list[Result]], device: torch.device) -> dict[str, Any]:
    def shape(result: Result) -> dict[str, Any]:
        fields = dataclasses.asdict(result)
        return fields.pop("entry") | fields | {"ratio": {x: result.ratio(x) for x in PASSES}}

    return {
        "machine": machine(device),
        "shapes": [shape(result) for results in families.values() for result in results],
        "families": {family: means(results) for family, results in families.items()},
    }


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


class Table:
    """A line for each shape, with the forward pass on the left and training on the right."""

    def __init__(self, rivals: Sequence[str], recorded: bool) -> None:
        self.rivals = rivals
        self.recorded = recorded
        self.titles = ["rapt", "TFLOP/s", *rivals, *["cudnn*", "floor*"] * recorded]

    def _line(self, name: str, halves: list[list[str]]) -> str:
        widths = [*(max(7, len(title)) for title in self.titles), 16, 6]
        texts = [" ".join(map(str.rjust, cells, widths)) for cells in halves]
        return " |".join([name.ljust(_NAME_WIDTH), *texts])

    def header(self) -> str:
        legend = "Microseconds, measured in this run. Ratio: the fastest peer's time over Rapt's."
        if self.recorded:
            legend += "\n* Not measured here: recorded on an H100 SXM (see docs/benchmarking.md)."
        titles = self._line("", [[*self.titles, "fastest peer", "ratio"]] * 2)
        width = len(titles.split("|")[1])
        passes = "|".join([" " * (_NAME_WIDTH + 1), *(name.center(width) for name in PASSES)])
        return "\n".join([legend, "", passes.rstrip(), titles])

    def _half(self, result: Result, name: str) -> list[str]:
        times, flops = result.measured_us.get(name, {}), result.flops.get(name)
        ours, rival = times.get("rapt"), result.rival(name)
        figures = [
            ours,
            flops / ours / 1e6 if flops and ours else None,
            *map(times.get, self.rivals),
        ]
        if self.recorded:
            recorded = result.entry.recorded.get(name)
            figures += [recorded.cudnn_us, recorded.floor_us] if recorded else [None, None]
        ratio = result.ratio(name)
        return [
            *map(_number, figures),
            f"{_number(rival[1])} {rival[0]}" if rival else "-",
            f"{ratio:.2f}x" if ratio else "-",
        ]

    def row(self, result: Result) -> str:
        lines = [self._line(result.entry.name, [self._half(result, name) for name in PASSES])]
        for verdict, notes in (("FAILED", result.failed), ("unsupported", result.unsupported)):
            for contender, text in notes.items():
                lines.append(textwrap.indent(f"{contender} {verdict}: {text}", "    "))
        return "\n".join(lines)

    def summary(self, family: str, results: Sequence[Result]) -> str:
        parts = [
            f"{name} {x['mean']:.2f}x (least {x['least']:.2f}x, {x['shapes']} of {len(results)})"
            for name, x in means(results).items()
        ]
        return f"{family}, geometric mean: {', '.join(parts)}\n" if parts else ""
