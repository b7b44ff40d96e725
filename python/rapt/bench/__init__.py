"""Races Rapt against other implementations. `rapt bench` is its command line."""

from rapt.bench.runner import Entry, load_suite, measure, precompile
from rapt.bench.timing import race
from rapt.bench.workload import Workload

__all__ = ["Entry", "Workload", "load_suite", "measure", "precompile", "race"]
