"""`rapt bench`: its options, and the loop over the chosen shapes."""

import argparse
import fnmatch
import json
from pathlib import Path

import torch

from rapt.bench import report
from rapt.bench.runner import PEERS, Entry, Result, load_suite, measure, precompile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        help="families or shapes of the built-in suite, with * as a wildcard (default: all)",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        help="a shape of your own, such as 'b=4 h=16 s=2048 d=128 causal'; may be repeated",
    )
    parser.add_argument(
        "--peers",
        default="sdpa",
        help=f"'none', or any of {','.join(PEERS)} (default: %(default)s)",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is one")
    parser.add_argument("--runs", type=int, choices=range(1, 5), default=1, help="keep the best")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--list", action="store_true", help="print the chosen shapes and stop")


def _choose(options: argparse.Namespace, device: torch.device) -> list[Entry]:
    suite = load_suite(device)
    chosen = {}
    for pattern in options.names or ([] if options.shape else ["*"]):
        found = {x.name: x for x in suite if fnmatch.filter([x.family, x.name], pattern)}
        if not found:
            families = ", ".join(dict.fromkeys(entry.family for entry in suite))
            raise ValueError(f"{pattern!r} names no shape (see --list) and no family: {families}")
        chosen.update(found)
    return [*chosen.values(), *(Entry("custom", shape, shape) for shape in options.shape)]


def run(options: argparse.Namespace) -> int:
    """The exit status is 1 if Rapt failed on any shape. Bad options raise ValueError."""
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch finds no GPU")
    rivals = [] if options.peers == "none" else list(dict.fromkeys(options.peers.split(",")))
    if not set(rivals) <= set(PEERS):
        raise ValueError(f"--peers is {options.peers!r}, but must be none or of {','.join(PEERS)}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise ValueError(f"--json is {options.json}, but must be a file in an existing folder")
    entries = _choose(options, device)
    if options.list:
        print("\n".join(f"{x.family:14} {x.name:24} {x.shape}" for x in entries))
        return 0

    table = report.Table(rivals, recorded=any(entry.recorded for entry in entries))
    print(report.machine(device), table.header(), sep="\n", flush=True)
    precompile(entries, device)
    families: dict[str, list[Result]] = {entry.family: [] for entry in entries}
    for family, results in families.items():
        for entry in (entry for entry in entries if entry.family == family):
            results.append(measure(entry, device, rivals, options.runs))
            print(table.row(results[-1]), flush=True)
        print(table.summary(family, results), flush=True)
    if options.json:
        options.json.write_text(json.dumps(report.as_json(families, device), indent=2) + "\n")
    return int(any("rapt" in result.failed for results in families.values() for result in results))
