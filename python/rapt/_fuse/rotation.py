"""Swaps the functions with which attention layers apply rotary embeddings.

Such a function takes some tensors, then `cos` and `sin`, then perhaps options. Each kind of call is
probed when it is first made.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rapt import _composite
from rapt._call import Flat
from rapt._fuse import classes, probing, tables
from rapt._fuse.probing import MismatchError, is_ordinary, setting_of
from rapt._report import count_fallback
from rapt._rotary import rotary

ALLOWED = probing.ARITHMETIC | {
    *("shape", "size", "getitem", "unsqueeze", "chunk", "split", "unbind", "view", "reshape"),
    *("cat", "concat", "stack", "flatten", "unflatten", "repeat_interleave", "transpose"),
}
WIDEST_HEAD = 1024
_PATTERNS = (tables.HALVES, tables.PAIRS, tables.ONCE)


class _Call(NamedTuple):
    """What a probe needs to know of a call."""

    heads: Flat  # The number of axes, width and type of each tensor that is turned.
    table: Flat  # The same of cos and sin.
    pattern: str
    options: Flat = ()
    keywords: Flat = ()


def _tensor_count(function: Any) -> int:
    """How many arguments come before cos and sin. 0 if it is no such function."""
    if not isinstance(function, FunctionType):
        return 0
    names = list(inspect.signature(function).parameters)
    return next((i for i in (1, 2) if names[i : i + 2] == ["cos", "sin"]), 0)


def _as_tuple(results: Any, count: int) -> Flat:
    return results if count > 1 and type(results) is tuple else (results,)


def _matches(function: Any, call: _Call, heads_first: bool, interleaved: bool) -> bool:
    """Whether the function is this rotation, with heads before or after the tokens."""

    def run(xs: list[Tensor], cos: Tensor, sin: Tensor) -> Flat:
        mode, keywords = probing.Restricted(ALLOWED), dict(call.keywords)
        return _as_tuple(mode.run(function, *xs, cos, sin, *call.options, **keywords), len(xs))

    def formula(xs: list[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
        cos, sin = (tables.each_once(t, call.pattern) for t in (cos, sin))
        turned = (
            _composite.rotary(swapped(x).float(), cos, sin, None, None, interleaved, None)
            for x in xs
        )
        return list(map(swapped, turned))

    def swapped(x: Tensor) -> Tensor:
        return x.transpose(-3, -2) if heads_first else x

    def doubled(t: Tensor) -> Tensor:
        return (
            torch.cat([t, t], -1) if call.pattern == tables.HALVES else t.repeat_interleave(2, -1)
        )

    (axes, width, dtype), once = call.table, call.pattern == tables.ONCE
    shapes = [(2, 5, 3, size)[-n:] for n, size, _ in call.heads]
    *xs, cos, sin = probing.samples(*shapes, *[(2, 5, width if once else width // 2)[-axes:]] * 2)
    leaves, xs = [*xs, cos, sin], list(map(swapped, xs))
    cos, sin = (cos, sin) if once else (doubled(cos), doubled(sin))
    if not probing.agree(run(xs, cos, sin), formula(xs, cos, sin), leaves):
        return False
    typed = [x.to(head[2]) for x, head in zip(xs, call.heads, strict=True)]
    cos, sin = cos.to(dtype), sin.to(dtype)
    return probing.roughly_agree(run(typed, cos, sin), formula(typed, cos, sin))


@functools.lru_cache(1024)
@probing.isolated()
def _probe(function: Any, call: _Call) -> tuple[bool, bool] | str:
    """(heads_first, interleaved), or why the function is no rotation."""
    axes, width, _ = call.table
    turned = 2 * width if call.pattern == tables.ONCE else width
    if axes not in (2, 3) or not all(
        axes < n <= 4 and 0 < turned <= size <= WIDEST_HEAD for n, size, _ in call.heads
    ):
        return "its tables are not known to hold one angle for each pair of channels"
    reasons = []
    for form in itertools.product((True, False), (False, True)):
        try:
            if _matches(function, call, *form):
                return form[0], form[1]
            reasons.append(probing.DIFFERENT)
        except MismatchError as error:
            reasons.append(str(error))
    return min(reasons)


class _StandIn:
    def __init__(self, function: Any) -> None:
        self.function, self.count = function, _tensor_count(function)
        self.plans: dict[Flat, Flat | str] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outcome = self._run(args, kwargs)
        if isinstance(outcome, str):
            count_fallback("fused rotation", outcome)
        elif outcome is not None:
            return outcome[0] if self.count == 1 else tuple(outcome)
        return self.function(*args, **kwargs)

    def _run(self, args: Flat, kwargs: dict[str, Any]) -> list[Tensor] | str | None:
        tensors, options = args[: self.count + 2], args[self.count + 2 :]
        if [*map(type, tensors)] != [Tensor] * (self.count + 2) or not is_ordinary(tensors):
            return None
        for option in (*options, *kwargs.values()):
            if not isinstance(option, probing.PLAIN_VALUES):
                return "it is given a further tensor or object"
        *xs, cos, sin = tensors
        (pattern, cosines), (other, sines) = tables.mark_of(cos), tables.mark_of(sin)
        shape = cos.shape
        if pattern != other or shape != sin.shape or cos.dtype != sin.dtype or len(shape) < 2:
            return "its two tables are not alike"
        key: Flat = (
            tuple([(x.dim(), x.shape[-1], x.dtype) for x in xs]),
            (len(shape), shape[-1], cos.dtype),
            *(pattern, options, tuple(kwargs.items())),
            *(setting_of(cos), shape[-2] == 1, *[x.is_contiguous() for x in xs]),
        )
        if (plan := self.plans.get(key)) is None:
            plan = self.plans[key] = self._plan(_Call(*key[:5]), args, kwargs)
        if isinstance(plan, str):
            return plan

        heads_first, interleaved, results = plan
        for x in xs:
            sizes = x.shape
            if sizes[-2 if heads_first else -3] != shape[-2] or (
                len(shape) == 3 and shape[0] != 1 and shape[0] != sizes[0]
            ):
                return "its tables do not have a row for each token"
        turned = []
        for x, (dtype, contiguous) in zip(xs, results, strict=True):
            y = x.transpose(-3, -2) if heads_first else x
            y = y if dtype is None else y.float()
            y = rotary(y, cosines, sines, interleaved=interleaved)
            y = y if dtype is None else y.to(dtype)
            y = y.transpose(-3, -2) if heads_first else y
            turned.append(y.contiguous() if contiguous else y)
        return turned

    def _plan(self, call: _Call, args: Flat, kwargs: dict[str, Any]) -> Flat | str:
        """The form, then each result's type if it is new, and whether a `view` may rely on it."""
        if not probing.is_supported(*args[: self.count + 2]):
            return "Rapt does not take its types or device"
        if isinstance(form := _probe(self.function, call), str):
            return form
        with probing.unobserved():
            results = _as_tuple(self.function(*args, **kwargs), self.count)
        pairs = zip(args, results, strict=False)
        return *form, [
            (None if y.dtype == x.dtype else y.dtype, y.is_contiguous()) for x, y in pairs
        ]


def _functions(kind: Any) -> dict[str, Any]:
    return {name: x for name, x in classes.globals_used(kind).items() if _tensor_count(x)}


def _forward_of(kind: Any) -> Callable[..., Any]:
    stand_ins = {name: _StandIn(x) for name, x in _functions(kind).items()}
    return classes.rebound(kind.forward, stand_ins) or kind.forward


def _reason_against(functions: list[Any], has_makers: bool) -> str:
    """Why none of the usual calls of these functions would run on Rapt, or ""."""
    reasons = []
    for function, pattern, axes in itertools.product(functions, _PATTERNS, (4, 3)):
        heads = ((axes, 16, torch.float32),) * _tensor_count(function)
        table = (axes - 1, 8 if pattern == tables.ONCE else 16, torch.float32)
        found = _probe(function, _Call(heads, table, pattern))
        if isinstance(found, str):
            reasons.append(found)
        elif has_makers or pattern == tables.ONCE:
            return ""
        else:
            return "nothing shows that its tables hold each angle twice"
    return min(reasons, default="it calls no function of (q, k, cos, sin)")


def swap(model: nn.Module) -> Iterator[classes.Finding]:
    makers, is_needed = tables.makers(model), False
    for module in model.modules():
        kind = classes.own_class(module)
        functions = list(_functions(kind).values())
        names = (name for name, x in classes.globals_used(kind).items() if inspect.isfunction(x))
        if functions or any("rotary" in name or "_rope" in name for name in names):
            reason = _reason_against(functions, bool(makers))
            reason = reason or classes.install_rebound(module, _forward_of)
            is_needed = is_needed or not reason
            yield "rotation", module, reason
    for module in makers if is_needed else ():
        tables.watch(module)
