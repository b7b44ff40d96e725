"""Marks the tables of cosines and sines that hold each angle twice.

A model's rotation multiplies every channel by its own entry, while `rapt.rotary` has one for each
pair. Comparing the entries would wait for the GPU. So the module that makes the tables is watched,
and a table is marked if it is an elementwise function of a doubled tensor. A table that the model
slices, mixes or casts afterwards is a new tensor, without the mark.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rapt import _private
from rapt._fuse import classes
from rapt._fuse.probing import is_ordinary, operation_name

# Where a table holds the angle of pair i: at i alone, at i and i + R, or at 2i and 2i + 1.
ONCE, HALVES, PAIRS = "once", "halves", "pairs"

_JOINS = frozenset(("cat", "concat", "concatenate"))
_ELEMENTWISE = frozenset(("cos", "sin", "to", "float", "type_as"))
_READS = frozenset(("dtype", "device", "shape", "size", "dim", "ndim"))


def _doubling(name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    """The pattern that this operation gives its result, whatever its input."""
    if name in _JOINS and args and len(args[0]) == 2 and args[0][0] is args[0][1]:
        pattern, rest = HALVES, args[1:]
    elif name == "repeat_interleave" and len(args) > 1 and type(args[1]) is int and args[1] == 2:
        pattern, rest = PAIRS, args[2:]
    else:
        return None
    return pattern if (*rest, *kwargs.values()) == (-1,) else None


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.doubled: dict[int, tuple[Tensor, str]] = {}  # By `id`.

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), operation_name(function)
        if args and id(args[0]) in self.doubled:
            is_scaled = name in ("mul", "rmul") and isinstance(args[-1], int | float)
            if (is_scaled or name in _ELEMENTWISE) and "out" not in kwargs:
                self.doubled[id(result)] = result, self.doubled[id(args[0])][1]
            elif name not in _READS:  # It may write to the tensor, or return a view that can.
                self.doubled.clear()
        elif "out" in kwargs:
            self.doubled.clear()
        elif pattern := _doubling(name, args, kwargs):
            self.doubled[id(result)] = result, pattern
        return result


def each_once(table: Tensor, pattern: str) -> Tensor:
    if pattern == ONCE:
        return table
    return table[..., : table.shape[-1] // 2] if pattern == HALVES else table[..., ::2]


def mark_of(table: Tensor) -> tuple[str, Tensor]:
    """A table's pattern, and a view that has each angle once."""
    mark = vars(table).get("_rapt_angles")
    if mark is None or mark[0] != _private.version(table) or table.requires_grad:
        return ONCE, table
    return mark[1]


def _marked(table: Tensor, pattern: str) -> Tensor:
    if not is_ordinary((table,)):
        return table
    if table.is_inference():  # It does not count the writes that would void its mark.
        with torch.inference_mode(False):
            table = table.clone()
    once = each_once(table.detach(), pattern)  # A view of the table would keep it alive for ever.
    vars(table)["_rapt_angles"] = _private.version(table), (pattern, once)
    return table


def _forward_of(kind: Any) -> Callable[..., Any]:
    original = kind.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not is_ordinary(()):
            return original(*args, **kwargs)
        with _Watcher() as watcher:
            tables = original(*args, **kwargs)
        if type(tables) is not tuple:
            return tables
        found = watcher.doubled
        return tuple([_marked(x, found[id(x)][1]) if id(x) in found else x for x in tables])

    return forward


def makers(model: nn.Module) -> list[nn.Module]:
    """The modules that may make doubled tables, and can be watched."""

    def is_maker(module: nn.Module) -> bool:
        names = classes.names_used(classes.own_class(module))
        doubles = names >= {"cos", "sin"} and names & {*_JOINS, "repeat_interleave"}
        is_leaf = next(module.children(), None) is None
        return bool(doubles) and is_leaf and not classes.obstacle(module, _forward_of)

    return list(filter(is_maker, model.modules()))


def watch(module: nn.Module) -> None:
    classes.install(module, _forward_of)
