"""Compares what two builds do with the same random calls, as `record_calls` prints it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import zip_longest
from operator import itemgetter

from .trees import Report, Tree, run

INSTRUCTION_SETS = ("generic", "avx2", "avx512", "avx512_bf16", "amx")

Fields = dict[str, str]


@dataclass
class Call:
    title: str
    operation: str
    results: Fields = field(default_factory=dict)
    launches: list[Fields] = field(default_factory=list)


def parse_launch(text: str) -> Fields:
    entry, *words = text.split()
    fields = {"entry": entry} | dict(word.split("=") for word in words)
    # These stay the same when a parameter's members are rearranged.
    addresses = {word for word in fields["parameters"].split(",") if "+" in word}
    return fields | {"addresses": ",".join(sorted(addresses))}


def parse(record: str) -> dict[str, list[Call]]:
    """The calls of each problem."""
    problems: dict[str, list[Call]] = {}
    for line in record.splitlines():
        kind, text = line.split("\t", 1)
        if kind == "problem":
            name, calls = text, problems.setdefault(text, [])
        elif kind == "call":
            calls.append(Call(f"{name}, {text}", text.split(":")[0]))
        elif kind == "error":
            calls.append(Call(text, "an error"))
        elif kind == "launch":
            calls[-1].launches.append(parse_launch(text))
        else:
            result, value = text.split("=")
            calls[-1].results[result] = value
    return problems


def gains_and_losses(old: list[str], new: list[str]) -> str:
    lost, gained = Counter(old) - Counter(new), Counter(new) - Counter(old)
    return " ".join([f"-{x}" for x in sorted(lost)] + [f"+{x}" for x in sorted(gained)])


def show_change(name: str, old: str, new: str) -> str:
    if name == "addresses":
        return gains_and_losses(old.split(","), new.split(","))
    if max(len(old), len(new)) <= 40:
        return f"{old} -> {new}"
    words = enumerate(zip_longest(old.split(","), new.split(","), fillvalue=""))
    return next(f"word {i}: {a or 'none'} -> {b or 'none'}" for i, (a, b) in words if a != b)


def changes(old: Call, new: Call, ignored: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each kind of difference between two runs of a call, with its values."""

    def of_fields(owner: str, before: Fields, after: Fields) -> Iterator[tuple[str, str]]:
        for name in before | after:
            a, b = before.get(name, "none"), after.get(name, "none")
            if a != b and name not in ignored:
                yield f"{owner}: {name}", show_change(name, a, b)

    if old.operation != new.operation:
        yield f"{old.operation} became {new.operation}", new.title
        return
    yield from of_fields(old.operation, old.results, new.results)
    before, after = ([launch["entry"] for launch in call.launches] for call in (old, new))
    if before != after and sorted(before) == sorted(after):
        yield f"{old.operation}: order", f"{' '.join(before)} -> {' '.join(after)}"
        old_launches, new_launches = (
            sorted(call.launches, key=itemgetter("entry")) for call in (old, new)
        )
    else:
        old_launches, new_launches = old.launches, new.launches
    if len(before) == len(after):
        for a, b in zip(old_launches, new_launches, strict=True):
            yield from of_fields(a["entry"], a, b)
    else:
        kind = f"{old.operation}: {gains_and_losses(before, after)}"
        yield kind, f"{len(before)} -> {len(after)} launches"


def compare_records(old: str, new: str, ignored: Collection[str] = ()) -> Report:
    """Lists each kind of difference once, with the first call that shows it."""
    before, after = parse(old), parse(new)
    examples: dict[str, list[str]] = defaultdict(list)
    total = differing = 0
    for problem, calls in before.items():
        for a, b in zip_longest(calls, after[problem], fillvalue=Call(problem, "nothing")):
            found = dict(changes(a, b, ignored))
            total += 1
            differing += bool(found)
            for kind, values in found.items():
                examples[kind].append(f"{values}\n      {a.title}")
    return Report(
        f"{differing} of {total} calls differ",
        [f"{kind}, in {len(x)} calls. First: {x[0]}" for kind, x in sorted(examples.items())],
    )


def compare_launches(
    base: Tree, new: Tree, seeds: int, ignored: Collection[str], pool: Executor
) -> Report:
    def record(tree: Tree) -> str:
        return run(tree.programs / "record_calls", "gpu", 0, seeds).decode()

    before, after = pool.map(record, (base, new))
    return compare_records(before, after, ignored)


def compare_bits(
    base: Tree, new: Tree, seeds: int, ignored: Collection[str], pool: Executor
) -> Report:
    def record(tree: Tree, isa: str) -> str:
        env = {"RAPT_CPU_ISA": isa, "OMP_WAIT_POLICY": "passive"}
        text = run(tree.programs / "record_calls", "cpu", 0, seeds, env=env).decode()
        return text.replace("problem\t", f"problem\tRAPT_CPU_ISA={isa} ")

    records = [[pool.submit(record, tree, x) for x in INSTRUCTION_SETS] for tree in (base, new)]
    before, after = ("".join(part.result() for part in parts) for parts in records)
    return compare_records(before, after, ignored)
