"""What has run on Rapt in this process, and what `enable` has left to PyTorch."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from rapt import _core, _private

Counts = Counter[tuple[str, str]]


@dataclass(frozen=True, repr=False)
class Report:
    """Printed, it is a table. One report minus an earlier one covers the time between them."""

    calls: Counts = field(default_factory=Counter)  # By operation and kernel family.
    fallbacks: Counts = field(default_factory=Counter)  # By operation and reason.
    kernels_compiled: int = 0
    compile_seconds: float = 0.0

    def __sub__(self, earlier: "Report") -> "Report":
        return Report(
            self.calls - earlier.calls,
            self.fallbacks - earlier.fallbacks,
            self.kernels_compiled - earlier.kernels_compiled,
            self.compile_seconds - earlier.compile_seconds,
        )

    def __repr__(self) -> str:
        lines = _table("Ran on Rapt", self.calls) or ["Nothing ran on Rapt."]
        lines += _table("Left to PyTorch", self.fallbacks)
        if self.kernels_compiled:
            lines += [
                f"Compiled {self.kernels_compiled} kernel(s) in {self.compile_seconds:.1f} s."
            ]
        return "\n".join(lines)


def _table(title: str, counts: Counts) -> list[str]:
    rows = [f"{n:10}  {operation:20} {note}" for (operation, note), n in counts.most_common()]
    return [f"{title}:", *rows] if rows else []


_fallbacks: Counts = Counter()
_lock = threading.Lock()
_quick: dict[tuple[str, str], list[int]] = {}


@_private.constant_while_compiling
def count_fallback(operation: str, reason: str) -> bool:
    """Counts a call that is left to PyTorch. Compiled code counts once, when it is traced."""
    with _lock:
        _fallbacks[operation, reason] += 1
    return True


def fallback_count(operation: str, reason: str) -> list[int]:
    """A count for the caller to add to, as its one item, where `count_fallback` takes too long."""
    return _quick.setdefault((operation, reason), [0])


def report() -> Report:
    """Counts since the process started: of calls, of fallbacks to PyTorch, and of compilation."""
    with _lock:
        fallbacks = _fallbacks + Counter({key: count for key, (count,) in _quick.items()})
    compiled = _core.kernel_counts()[0]
    return Report(Counter(_core.call_counts()), fallbacks, compiled, _core.compile_seconds())
