"""Tells cheaply that a Python function would do the same again.

It cannot tell that of the values in tensors: PyTorch does not count every write.
"""

import builtins
import dis
import functools
import math
import operator
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rapt._private import version
from rapt._trace import is_traced

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_PURE = (torch, torch.nn.functional, math, operator, abs, bool, float, int, len, max, min, range)
_PURE_IDS = frozenset(map(id, _PURE))
_REACH_FURTHER = ("IMPORT_NAME", "LOAD_NAME", "STORE_GLOBAL")
_DESCRIBE = (Tensor.dim, Tensor.numel, Tensor.size, Tensor.__len__)
_CONVERT = (Tensor.to, Tensor.int, Tensor.long, Tensor.bool, Tensor.float, Tensor.contiguous)
_ATTRIBUTES: Any = (Tensor.shape, Tensor.ndim, Tensor.dtype, Tensor.device)
_READ_NO_VALUE = frozenset((*_DESCRIBE, *(x.__get__ for x in _ATTRIBUTES)))


class ValueReads(TorchFunctionMode):
    """Notices if a traced function reads real tensors itself.

    Then the trace has their values of that moment, as with `x.long()[i]` or `int(x)`.
    """

    happened = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_unconverted = func in _CONVERT and result is args[0]
        if not (func in _READ_NO_VALUE or is_unconverted or is_traced((result,))):
            self.happened = True
        return result


@functools.lru_cache(256)
def _global_names(code: CodeType) -> frozenset[str] | None:
    """Those that the code and the functions inside it read. None if it can reach other state."""
    instructions = list(dis.get_instructions(code))
    if any(x.opname in _REACH_FURTHER for x in instructions):
        return None
    names = frozenset(x.argval for x in instructions if x.opname == "LOAD_GLOBAL")
    for inner in (_global_names(x) for x in code.co_consts if isinstance(x, CodeType)):
        if inner is None:
            return None
        names |= inner
    return names


class Watch:
    """Follows numbers, tensors, tuples and plain functions, through closures and globals.

    Anything else, such as a list or an object with attributes, could change unseen. A watch that
    meets one always reports a change. So does one of an inference tensor, which has no version.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self._cells: list[tuple[CellType, Any]] = []
        self._names: list[tuple[dict[str, Any], str, Any]] = []
        self._functions: list[tuple[FunctionType, CodeType, Any]] = []
        self._tensors: list[tuple[Tensor, int, Tensor]] = []  # With its version, and an alias.
        self._sees_all = all(map(self._follow, values))

    def is_unchanged(self) -> bool:
        if not self._sees_all:
            return False
        for x, then, alias in self._tensors:
            if version(x) != then or not x.is_set_to(alias) or x.dtype != alias.dtype:
                return False
        for cell, value in self._cells:
            if cell.cell_contents is not value:
                return False
        for names, name, value in self._names:
            if names.get(name) is not value:
                return False
        for function, code, defaults in self._functions:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                return False
        return True

    def _follow(self, x: Any) -> bool:
        if type(x) in _CONSTANTS or id(x) in _PURE_IDS:
            return True
        if type(x) is tuple:
            return all(map(self._follow, x))
        if type(x) is FunctionType:
            return any(x is seen[0] for seen in self._functions) or self._follow_function(x)
        if type(x) not in (Tensor, torch.nn.Parameter) or x.is_inference() or vars(x):
            return False
        self._tensors.append((x, version(x), x.detach()))
        return True

    def _follow_function(self, function: FunctionType) -> bool:
        names = _global_names(function.__code__)
        if names is None or vars(function):
            return False
        self._functions.append((function, function.__code__, function.__defaults__))
        try:
            cells = [(cell, cell.cell_contents) for cell in function.__closure__ or ()]
        except ValueError:  # A variable that has no value yet.
            return False
        keywords, scope = function.__kwdefaults__ or {}, function.__globals__
        self._cells += cells
        self._names += [(keywords, name, value) for name, value in keywords.items()]
        self._names += [(scope, name, scope.get(name)) for name in names]
        read = (scope.get(name, getattr(builtins, name, None)) for name in names)
        closed = (value for _, value in cells)
        return self._follow((function.__defaults__, *keywords.values(), *closed, *read))
