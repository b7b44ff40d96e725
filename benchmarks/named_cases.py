"""The command line of the benchmarks that time named cases on a GPU."""

import argparse
import fnmatch
import sys
from collections.abc import Collection

import torch


def parse_options(description: str | None, cases: Collection[str]) -> argparse.Namespace:
    """`names` are the chosen cases. Exits if there are none, or if there is no GPU."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=["*"], help="cases, with * as a wildcard")
    parser.add_argument("--explain", action="store_true", help="also print each plan")
    options = parser.parse_args()
    names = [x for x in cases if any(fnmatch.fnmatch(x, pattern) for pattern in options.names)]
    if not names:
        parser.error(f"{' '.join(options.names)} names none of {', '.join(cases)}")
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and PyTorch finds none.")
    options.names = names
    return options
