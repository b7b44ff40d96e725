"""The `rapt` command."""

import argparse
from collections.abc import Sequence

from rapt.bench import command as bench


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rapt")
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "Check Rapt's results, then race it against other implementations."
    bench_parser = commands.add_parser("bench", help=summary, description=summary)
    bench.add_arguments(bench_parser)
    try:
        return bench.run(parser.parse_args(arguments))
    except ValueError as error:
        bench_parser.error(str(error))
