"""The `rapt` command."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from rapt import _run, system
from rapt.bench import Entry
from rapt.bench import command as bench


def _info(_options: argparse.Namespace) -> int:
    print(system.describe())
    return 0


def _compile(shape: str) -> None:
    Entry("warm", shape, shape).build(torch.device("cpu")).compile()


def _warm(options: argparse.Namespace) -> int:
    failed = False
    for gpu in dict.fromkeys(options.gpu):
        before = system.kernel_counts().compiled
        with system.warm(gpu), ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
            errors = [job.exception() for job in [pool.submit(_compile, x) for x in options.shapes]]
        for shape, error in zip(options.shapes, errors, strict=True):
            if error:
                failed = True
                print(f"rapt warm: {gpu}: {shape!r}: {error}", file=sys.stderr)
        compiled = system.kernel_counts().compiled - before
        print(f"{gpu}: {errors.count(None)} shape(s) ready, {compiled} kernel(s) compiled")
    return int(failed)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rapt")
    commands = parser.add_subparsers(required=True, dest="command")

    def add(
        name: str, run: Callable[[argparse.Namespace], int], summary: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    add("info", _info, "Show the GPUs, NVRTC and the kernel cache, and how to get what is missing.")
    warm = add("warm", _warm, "Compile kernels into the cache for a GPU that need not be present.")
    warm.add_argument(
        "shapes",
        nargs="+",
        metavar="SHAPE",
        help="a call in the words of `rapt bench --shape`, such as 'b=4 h=16 s=2048 d=128 causal'",
    )
    warm.add_argument(
        "--gpu",
        action="append",
        required=True,
        type=str.lower,
        help="the GPU that will run the kernels, such as a100 or h100; may be repeated",
    )
    bench.add_arguments(
        add("bench", bench.run, "Check Rapt's results, then race it against other implementations.")
    )
    summary = "Run a Python program with Rapt switched on, then report what ran on it."
    run = commands.add_parser("run", help=summary, description=summary)
    _run.add_arguments(run)
    options = parser.parse_args(arguments)
    if options.command == "run":  # A ValueError from the program is no error of usage.
        return _run.run(options, run)
    try:
        return options.run(options)
    except ValueError as error:
        commands.choices[options.command].error(str(error))
