"""Compares the instructions of the kernels that two commits plan for the compile check's calls.

Each commit's own compile check plans them. It runs on the stand-in NVRTC, so that it only writes
out what it would compile, and kernels whose inputs are the same in both need no compiling.
"""

import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from .compiler import Compiler, Kernel, headers_of
from .trees import Failure, Report, Tree, run

PARAMETER = re.compile(r"c\[0x0\]\[[^]]*\]")


class Choice(NamedTuple):
    cards: list[str]
    calls: list[str] | None  # None for the covering set.
    every: int


class Listing(NamedTuple):
    entry: str
    path: Path
    text: str


def plan(tree: Tree, card: str, *calls: str) -> list[tuple[str, Kernel]]:
    """Each kernel, in order, with the first call that needs it. Empty for an unknown word."""
    planned = []
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder) / "kernels"
        env = {"RAPT_NVRTC": str(tree.programs / "libfake_nvrtc.so"), "OMP_NUM_THREADS": "1"}
        # Its status is 1, since it finds no entry point in the stand-in's report.
        command = tree.programs / "compile_check", "--cards", card, "--dump", dump, *calls
        run(*command, env=env, ok=(0, 1))
        for log in sorted(dump.glob("*.log"), key=lambda path: int(path.stem.split("-")[-1])):
            title, *options = log.read_text().splitlines()
            call, entry = re.findall(r"\[(.*)\] (\w+):", title)[0]
            text = log.with_suffix(".cu").read_bytes()
            planned.append(
                (call, Kernel(entry, text, tuple(options), headers_of(text, tree.files)))
            )
    return planned


def calls_to_compare(base: Tree, new: Tree, choice: Choice) -> list[tuple[str, str]]:
    chosen = []
    for card in choice.cards:
        calls = choice.calls or sorted({x for tree in (base, new) for x, _ in plan(tree, card)})
        if not calls:
            raise Failure(f"the compile check plans no kernel for {card}")
        chosen += [(card, call) for call in calls[:: choice.every]]
    return chosen


def unmatched(
    old: Sequence[Listing], new: Sequence[Listing]
) -> Iterator[tuple[Listing | None, Listing | None]]:
    """The kernels of one call that have no equal in the other commit, paired by name or order."""
    gone = [a for a in old if all(a.text != b.text for b in new)]
    come = [b for b in new if all(a.text != b.text for a in old)]
    for a in list(gone):
        if namesake := next((b for b in come if b.entry == a.entry), None):
            gone.remove(a)
            come.remove(namesake)
            yield a, namesake
    yield from zip_longest(gone, come)


def describe(old: Listing | None, new: Listing | None) -> str:
    if old is None or new is None:
        only = old or new
        assert only
        return f"{only.entry} is {'gone' if old else 'new'}: {only.path}"
    name = old.entry if old.entry == new.entry else f"{old.entry} -> {new.entry}"
    if PARAMETER.sub("", old.text) == PARAMETER.sub("", new.text):
        change = "only the offsets of parameters"
    else:
        change = " -> ".join(str(x.text.count("\n")) for x in (old, new)) + " instructions"
    return f"{name}: {change}\n      diff {old.path} {new.path}"


def compare(base: Tree, new: Tree, choice: Choice, cache: Path, pool: Executor) -> Report:
    compiler = Compiler(cache)

    def changed_kernels(card_and_call: tuple[str, str]) -> list[list[Kernel]]:
        before, after = ([x for _, x in plan(tree, *card_and_call)] for tree in (base, new))
        if not before and not after:
            raise Failure("neither commit plans a kernel for {} [{}]".format(*card_and_call))
        return [[x for x in before if x not in after], [x for x in after if x not in before]]

    calls = calls_to_compare(base, new, choice)
    changed = list(pool.map(changed_kernels, calls))
    kernels = list({kernel: None for sides in changed for side in sides for kernel in side})
    missing = sum(not compiler.path_of(kernel).exists() for kernel in kernels)
    print(f"\nCompiling {missing} kernels; {len(kernels) - missing} more are cached", flush=True)
    paths = dict(zip(kernels, pool.map(compiler.sass, kernels), strict=True))

    first_calls: dict[str, str] = {}
    differing = 0
    for (card, call), sides in zip(calls, changed, strict=True):
        before, after = (
            [Listing(x.entry, paths[x], paths[x].read_text()) for x in s] for s in sides
        )
        pairs = list(unmatched(before, after))
        differing += bool(pairs)
        for pair in pairs:
            first_calls.setdefault(describe(*pair), f"{card} [{call}]")
    return Report(
        f"{differing} of {len(calls)} calls differ, in {len(first_calls)} kernel(s)",
        [f"{call} {difference}" for difference, call in first_calls.items()],
    )
