"""Swaps a rotation that is defined inside the method that calls it, as in diffusers' Wan.

The method belongs to an object that a layer holds and calls: in diffusers, its processor. The
function takes (B, S, H, D), and tables of (B, S, 1, D) from which it reads one entry for each pair.
"""

import ast
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from rapt import _composite
from rapt._call import Flat
from rapt._fuse import classes, probing, rotation, source
from rapt._report import count_fallback
from rapt._rotary import rotary

_ALLOWED = rotation.ALLOWED | {"empty_like", "setitem"}


def _angles(table: Tensor, offset: int) -> Tensor:
    return table[:, :, 0, offset::2]


@probing.isolated()
def _probe(function: Any, width: int, dtypes: Flat) -> Flat | str:
    """Which entry of a pair it reads from each table, and its result's type. Or why it is left."""

    def run(*tensors: Tensor) -> Any:
        return probing.Restricted(_ALLOWED).run(function, *tensors)

    def formula(offsets: Flat, x: Tensor, *tables: Tensor) -> Tensor:
        cos, sin = map(_angles, tables, offsets)
        return _composite.rotary(x.float(), cos, sin, None, None, True, None)

    leaves = probing.samples((2, 5, 3, width), *[(2, 5, 1, width)] * 2)
    typed = [x.to(dtype) for x, dtype in zip(leaves, dtypes, strict=True)]
    try:
        for offsets in itertools.product((0, 1), repeat=2):
            if probing.agree([run(*leaves)], [formula(offsets, *leaves)], leaves):
                y = run(*typed)
                if probing.roughly_agree([y], [formula(offsets, *typed)]) and y.dtype == dtypes[0]:
                    return offsets
    except probing.MismatchError as error:
        return str(error)
    return probing.DIFFERENT


def _fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if x.dim() != 4 or not x.is_contiguous() or (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
        return False
    batch, tokens, _, width = x.shape
    has_rows = cos.shape in ((1, tokens, 1, width), (batch, tokens, 1, width))
    return has_rows and 0 < width <= rotation.WIDEST_HEAD and probing.is_supported(x, cos, sin)


_plans: dict[tuple[CodeType, Flat], Flat | str] = {}


def _turn(function: FunctionType, *args: Any, **kwargs: Any) -> Any:
    if kwargs or [*map(type, args)] != [Tensor] * 3 or not probing.is_ordinary(args):
        return function(*args, **kwargs)
    x, cos, sin = args
    plan: Flat | str = "Rapt does not take its types, shapes or device"
    if _fits(x, cos, sin):
        call = x.shape[-1], (x.dtype, cos.dtype, sin.dtype)
        if (key := (function.__code__, call)) not in _plans:
            _plans[key] = _probe(function, *call)
        plan = _plans[key]
    if isinstance(plan, str):
        count_fallback("fused rotation", plan)
        return function(*args)
    # The kernel reads adjacent angles in vectors, once for each head.
    cos, sin = (_angles(t, i).contiguous() for t, i in zip((cos, sin), plan, strict=True))
    return rotary(x, cos, sin, interleaved=True)


def _stand_in(function: FunctionType) -> Any:
    """One that reads a variable of the method may compute something else in each call."""
    return function if function.__closure__ else functools.partial(_turn, function)


def _rule(node: ast.AST, editor: source.Editor) -> ast.AST | None:
    match node:
        case ast.FunctionDef(args=ast.arguments(args=[_, cos, sin]), decorator_list=[]) if (
            cos.arg.endswith("cos") and sin.arg.endswith("sin")
        ):
            node.decorator_list = [editor.name_for(_stand_in)]
            return node
    return None


def _call_of(kind: Any) -> Callable[..., Any]:
    return source.rewritten(kind.__call__, (_rule,)) or kind.__call__


def _defines_one(kind: Any) -> bool:
    method = next((vars(x)["__call__"] for x in kind.__mro__ if "__call__" in vars(x)), None)
    if not isinstance(method, FunctionType) or issubclass(kind, nn.Module):
        return False
    names = (name for code in classes.codes(method.__code__) for name in code.co_varnames)
    return any(x.endswith("cos") for x in names) and source.applies(method, _rule)


def swap(model: nn.Module) -> Iterator[classes.Finding]:
    for module in model.modules():
        for name, held in list(vars(module).items()):
            if callable(held) and _defines_one(classes.own_class(held)):
                held = vars(module)[name] = copy.copy(held)  # Other models may share it.
                yield "rotation", module, classes.install(held, _call_of)
