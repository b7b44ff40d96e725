"""Gives one module another `forward`, by moving it to a subclass of the same name.

A function stored on the module would stay bound to it in a shallow copy, such as a replica of
DataParallel. A subclass also leaves parameters, hooks and other modules of the class as they are.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from rapt._private import never_compiled_alone

# A piece, its module, and why it was left: "" if it was swapped.
Finding = tuple[str, nn.Module, str]
# Makes the new `forward` of a class. It is pickled by name.
Maker = Callable[[Any], Callable[..., Any]]


def own_class(module: nn.Module) -> Any:
    """The class that the module had before any swap."""
    kind = type(module)
    return kind.__base__ if "_rapt_maker" in vars(kind) else kind


def obstacle(module: nn.Module, maker: Maker) -> str:
    """Why `install` would not work, or ""."""
    if "forward" in vars(module) or is_parametrized(module):
        return "something else has wrapped this module"
    if getattr(type(module), "_rapt_maker", maker) is not maker:
        return "another piece of it was swapped"
    return ""


def install(module: nn.Module, maker: Maker) -> str:
    """Swaps `forward`, or returns the obstacle."""
    reason = obstacle(module, maker)
    if not reason and not hasattr(type(module), "_rapt_maker"):
        module.__class__ = _subclass(own_class(module), maker)
    return reason


@functools.cache
def _subclass(base: Any, maker: Maker) -> Any:
    original, fused = base.forward, maker(base)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the model's own code with its neighbours, which it cannot do with ours.
        if is_dynamo_compiling() or base.forward is not original:
            return base.forward(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        found = base.__reduce_ex__(self, max(protocol, 2))
        return (_revive, (base, maker), *found[2:]) if type(self) is kind else found

    # The compiler limits the versions of each code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace()
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": functools.wraps(original)(forward), "__reduce_ex__": reduce}
    kind = type(base)(base.__name__, (base,), members | {"_rapt_maker": staticmethod(maker)})
    return kind


def _revive(base: Any, maker: Maker) -> Any:
    return object.__new__(_subclass(base, maker))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _names_in(function: Any) -> set[str]:
    function = inspect.unwrap(function)
    codes = _codes(function.__code__) if isinstance(function, FunctionType) else ()
    names = (x for code in codes for x in (*code.co_names, *code.co_consts))
    return {x for x in names if isinstance(x, str) and x.isidentifier()}


@functools.cache
def names_used(kind: Any) -> frozenset[str]:
    """The attributes, globals and words in `forward`, and in the methods that it names."""
    found, pending = set(), {"forward"}
    while pending:
        found.add(name := pending.pop())
        for base in kind.__mro__:
            member = vars(base).get(name) if base is not nn.Module else None
            member = getattr(member, "fget", member)
            pending |= _names_in(member) - found if callable(member) else set()
    return frozenset(found)


def globals_used(kind: Any) -> dict[str, Any]:
    """The globals that `forward` itself names."""
    scope = getattr(inspect.unwrap(kind.forward), "__globals__", {})
    return {name: scope[name] for name in sorted(_names_in(kind.forward)) if name in scope}


class _Scope(dict[str, Any]):
    """A file's globals as they are at each moment, but with stand-ins for some of their values."""

    def __init__(self, real: dict[str, Any], stand_ins: dict[str, Any]) -> None:
        super().__init__({name: x for name, x in real.items() if name.startswith("__")})
        self.real = real
        self.pairs = {name: (real[name], x) for name, x in stand_ins.items()}

    def __missing__(self, name: str) -> Any:
        value, pair = self.real[name], self.pairs.get(name)
        return pair[1] if pair is not None and pair[0] is value else value


def rebound(function: Any, stand_ins: dict[str, Any]) -> Any:
    """A copy of a function, decorators included, that sees other values for these globals.

    None if it cannot be copied.
    """
    if not isinstance(function, FunctionType):
        return None
    code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        if any(x.opname == "STORE_GLOBAL" for c in _codes(code) for x in dis.get_instructions(c)):
            return None
        code, scope = code.replace(), _Scope(scope, stand_ins)
    else:
        holds = [_contents(cell) is inner for cell in cells]
        if not any(holds) or (inner := rebound(inner, stand_ins)) is None:
            return None
        cells = tuple(CellType(inner) if x else cell for x, cell in zip(holds, cells, strict=True))
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    return never_compiled_alone(copy) if inner is None else copy


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def install_rebound(module: nn.Module, maker: Maker) -> str:
    """`install`, for a maker that calls `rebound`."""
    if rebound(own_class(module).forward, {}) is None:
        return "its forward cannot be copied"
    return install(module, maker)
