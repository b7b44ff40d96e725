"""Finds out what a mask function of transformers does, by calling it on symbolic indices.

The functions are nested closures, whose cells `torch.compile` cannot read. It can trace this.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


def _operator(template: str) -> Callable[..., "_Term"]:
    def record(*operands: Any) -> "_Term":
        return _term(template, operands)

    return record


class _Term:
    """An expression as text, in which "#" stands for the next of `values`."""

    device = None

    def __init__(self, text: str, values: tuple[Any, ...] = ()) -> None:
        self.text, self.values = text, values

    __le__, __ge__, __gt__ = _operator("{}<={}"), _operator("{}>={}"), _operator("{}>{}")
    __eq__ = _operator("{}=={}")  # type: ignore[assignment]
    __sub__, __floordiv__ = _operator("({}-{})"), _operator("({}//{})")
    __and__, __or__, __abs__ = _operator("{} & {}"), _operator("({}|{})"), _operator("abs{}")

    def __bool__(self) -> bool:
        raise TypeError("a symbolic index has no value")

    def to(self, device: None) -> "_Term":
        return self

    def new_ones(self, size: tuple[()], dtype: Any) -> "_Term":
        return _Term("true")

    def new_zeros(self, size: tuple[()], dtype: Any) -> "_Term":
        return _Term("false")


class _Lookups(TorchFunctionMode):
    """Lets terms index a tensor. The compiler would not find an override inside an index tuple."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_lookup = function.__name__ in ("__getitem__", "getitem")
        if is_lookup and isinstance(args[1], tuple) and len(args[1]) == 2:
            return _term("{}[{},{}]", (args[0], *args[1]))
        return _Term("?")


def _term(template: str, operands: tuple[Any, ...]) -> _Term:
    terms = [x if isinstance(x, _Term) else _Term("#", (x,)) for x in operands]
    values = tuple(value for term in terms for value in term.values)
    return _Term(template.format(*(term.text for term in terms)), values)


def recognise(function: Callable[..., Any]) -> tuple[int | None, int | None, Tensor | None] | None:
    """The (left, right, segments) of a `Pattern` that equals `function`, if there is one."""
    try:
        with _Lookups():
            term = function(_Term("b"), _Term("h"), _Term("q"), _Term("k"))
        text, values = term.text, term.values
    except (AttributeError, TypeError):  # It uses an operation that `_Term` lacks.
        return None

    lefts, rights, segments, by_position = [], [], None, False
    for clause in text.split(" & "):
        count = clause.count("#")
        operands, values = values[:count], values[count:]
        if clause == "#[b,q]==#[b,k]" and operands[0] is operands[1] and segments is None:
            segments = operands[0]
            continue
        # Positions differ as indices do, but only within a sequence.
        by_index = clause.replace("#[b,q]", "q").replace("#[b,k]", "k")
        by_position = by_position or by_index != clause
        number = operands[-1] if operands and isinstance(operands[-1], int) else None
        if by_index == "k<=q":
            rights.append(0)
        elif by_index == "k>(q-#)" and number is not None and number > 0:
            lefts.append(number - 1)
        elif by_index == "abs(q-k)<=#" and number is not None and number >= 0:
            lefts.append(number)
            rights.append(number)
        elif not (clause == "true" or (clause == "q>=#" and number == 0)):
            return None
    if by_position and segments is None:
        return None
    return min(lefts) if lefts else None, min(rights) if rights else None, segments
