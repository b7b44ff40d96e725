"""The command line. It exits with 0 if nothing differs, 1 if anything does, and 2 if it fails."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import calls, sass
from .trees import ROOT, Failure, Tree

PARTS = ("launches", "cpu", "sass")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tools.compare",
        description="Compares two commits by their SASS, their launches and the CPU's bits.",
    )
    add = parser.add_argument
    add("base", help="a commit")
    add("new", nargs="?", help="another (default: the working tree)")
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the comparisons to make")
    add("--calls", nargs="+", metavar="WORDS", help="for SASS, in place of the covering set")
    add("--every", type=positive, default=1, metavar="N", help="for SASS, take one call in N")
    add("--cards", nargs="+", default=["sm_90a"], help="for SASS (default: sm_90a)")
    add("--seeds", type=positive, default=2000, metavar="N", help="problems; a tenth on the CPU")
    add("--ignore", nargs="+", default=[], metavar="FIELD", help="of launches and results")
    add("--jobs", type=positive, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--folder", type=Path, default=ROOT / "build/compare", help="for builds and the cache")
    return parser.parse_args()


def main(arguments: argparse.Namespace) -> int:
    folder = arguments.folder.resolve()
    base, new = Tree(arguments.base, folder / "base"), Tree(arguments.new, folder / "new")
    for tree in base, new:
        print(f"Building {tree.name}", flush=True)
        tree.build(arguments.jobs)

    differs = False
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for part in arguments.only:
            if part == "launches":
                report = calls.compare_launches(base, new, arguments.seeds, arguments.ignore, pool)
            elif part == "cpu":
                seeds = max(arguments.seeds // 10, 1)
                report = calls.compare_bits(base, new, seeds, arguments.ignore, pool)
            else:
                choice = sass.Choice(arguments.cards, arguments.calls, arguments.every)
                report = sass.compare(base, new, choice, folder / "sass", pool)
            print(f"\n{part}: {report.summary}", *report.differences, sep="\n  ", flush=True)
            differs |= bool(report.differences)
    return int(differs)


try:
    sys.exit(main(parse_arguments()))
except Failure as failure:
    print(f"error: {failure}", file=sys.stderr)
    sys.exit(2)
