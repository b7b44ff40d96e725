"""Runs every architecture in transformers on Rapt, from a tiny config, and compares with "eager".

It prints a line for each and then the counts, and fails if any is wrong.
"""

import argparse
import collections
import functools
import gc
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs name a checkpoint.

import tiny_models
import torch
import transformers
import verdicts


def prepare_process():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    gc.freeze()  # Each full collection would otherwise visit all of PyTorch and transformers.


def timed_verdict(name, device, switch):
    start = time.process_time()
    return name, verdicts.judge(name, device, switch), time.process_time() - start


def results(names, device, switch, jobs):
    work = functools.partial(timed_verdict, device=device, switch=switch)
    if jobs == 1:
        prepare_process()
        yield from map(work, names)
    else:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(jobs, context, prepare_process) as pool:
            yield from pool.map(work, names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llama; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--fuse", action="store_true", help="apply rapt.fuse to each model")
    parser.add_argument("-j", "--jobs", type=int, default=1, help="the number of processes")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(tiny_models.architectures()):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")

    outcomes, scenarios = collections.Counter(), collections.Counter()
    names = arguments.names or tiny_models.architectures()
    switch = verdicts.Fusion() if arguments.fuse else verdicts.Integration()
    for name, verdict, seconds in results(names, arguments.device, switch, arguments.jobs):
        if verdict is not None:
            outcomes[verdict.outcome] += 1
            scenarios.update(verdict.scenarios)
            print(f"{name:32} {verdict.outcome:9} {seconds:4.1f} s {verdict.detail}", flush=True)

    print("compared:", ", ".join(f"{name} {count}" for name, count in scenarios.items()))
    counts = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in verdicts.OUTCOMES)
    print(f"transformers {transformers.__version__}: {counts}")
    return 1 if outcomes[verdicts.WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
