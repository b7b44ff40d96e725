"""Draws the results of `rapt bench --json`: each shape's ratio to its fastest peer, by family."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

_PASSES = {"forward": ("Forward", -0.17), "training": ("Forward and backward", 0.17)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="written by rapt bench --json")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    shapes = [shape for shape in results["shapes"] if shape["ratio"]["forward"]]
    families = list(dict.fromkeys(shape["family"] for shape in shapes))

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.4 * len(families)), layout="constrained")
    for name, (label, shift) in _PASSES.items():
        timed = [shape for shape in shapes if shape["ratio"][name]]
        rows = [families.index(shape["family"]) + shift for shape in timed]
        axes.scatter([shape["ratio"][name] for shape in timed], rows, s=22, alpha=0.7, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("The fastest peer's time over Rapt's; a dot for each shape")
    axes.set_yticks(range(len(families)), families)
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right")
    figure.savefig(options.chart, metadata={"Creator": None})


if __name__ == "__main__":
    main()
