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

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from rapt._private import has_hooks, never_compiled_alone

# A piece, its module, and why it was left: "" if it was swapped.
Finding = tuple[str, nn.Module, str]
# Makes the new `forward` of a class. It is pickled by name.
Maker = Callable[[Any], Callable[..., Any]]
Body = tuple[CodeType, dict[str, Any]]  # A function's code and its globals.

NOT_COPIED = "its forward cannot be copied"


def own_class(module: Any) -> Any:
    """The class that the module had before any swap."""
    kind = type(module)
    return kind.__base__ if "_rapt_maker" in vars(kind) else kind


def obstacle(module: Any, maker: Maker) -> str:
    """Why `install` would not work, or ""."""
    if "forward" in vars(module) or is_parametrized(module):
        return "something else has wrapped this module"
    if getattr(type(module), "_rapt_maker", maker) is not maker:
        return "another piece of it was swapped"
    return ""


def install(module: Any, maker: Maker) -> str:
    """Swaps `forward`, or `__call__` if it is not a module. Or returns the obstacle."""
    reason = obstacle(module, maker)
    if not reason and not hasattr(type(module), "_rapt_maker"):
        module.__class__ = _subclass(own_class(module), maker)
    return reason


def is_observed(module: Any) -> bool:
    """Whether a call runs more than the `forward` of the module's class."""
    is_wrapped = "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__
    return is_wrapped or has_hooks(module)


def of_one_tensor(original: Any, typed: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` from `typed(module, x, dtype)`, where a type of None means the module's own."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(args[0]) is not Tensor:
            return original(self, *args, **kwargs)
        return typed(self, args[0], None)

    vars(forward)["typed"] = typed
    return forward


def typed_forward(module: Any) -> Any:
    """The module's `typed`, if it has one and nothing would notice a call of that in its place."""
    kind = type(module)
    original, typed = vars(kind).get("_rapt_typed", (None, None))
    if typed is None or own_class(module).forward is not original or is_observed(module):
        return None
    return typed


@functools.cache
def _metaclass(base: Any) -> Any:
    """Its classes equal the ones they stand in for, since libraries keep tables of classes."""

    def key(kind: Any) -> Any:
        return kind.__base__ if "_rapt_maker" in vars(kind) else kind

    def equals(kind: Any, other: Any) -> bool:
        return isinstance(other, type) and key(kind) is key(other)

    members = {"__eq__": equals, "__hash__": lambda kind: type.__hash__(key(kind))}
    return type(base.__name__, (base,), members)


@functools.cache
def _subclass(base: Any, maker: Maker) -> Any:
    method = "forward" if issubclass(base, nn.Module) else "__call__"
    original, fused = getattr(base, method), maker(base)
    is_compiling = is_dynamo_compiling  # `forward` will not have this file's globals.

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the model's own code with its neighbours, which it cannot do with ours.
        if is_compiling() or getattr(base, method) is not original:
            return getattr(base, method)(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        found = base.__reduce_ex__(self, max(protocol, 2))
        return (_revive, (base, maker), *found[2:]) if type(self) is kind else found

    # The compiler limits the versions of each code object, so classes must not share one.
    # TorchScript compiles the original's source, but looks for its globals here.
    scope = getattr(original, "__globals__", globals())
    own = FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__)
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {method: functools.wraps(original)(own), "__reduce_ex__": reduce}
    members["_rapt_typed"] = original, getattr(fused, "typed", None)
    members["_rapt_maker"] = staticmethod(maker)
    metaclass: Any = type(base)
    kind = _metaclass(metaclass)(base.__name__, (base,), members)
    return kind


def _revive(base: Any, maker: Maker) -> Any:
    return object.__new__(_subclass(base, maker))


def codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def _names_in(function: Any) -> set[str]:
    function = inspect.unwrap(function)
    found = codes(function.__code__) if isinstance(function, FunctionType) else ()
    names = (x for code in found for x in (*code.co_names, *code.co_consts))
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
    """A `copied` function that sees other values for these globals."""

    def change(inner: FunctionType) -> Body | None:
        code = inner.__code__
        if any(x.opname == "STORE_GLOBAL" for c in codes(code) for x in dis.get_instructions(c)):
            return None
        return code.replace(), _Scope(inner.__globals__, stand_ins)

    return copied(function, change)


def copied(function: Any, change: Callable[[FunctionType], Body | None]) -> Any:
    """A copy of a function, decorators included, with another body for the innermost.

    None if it cannot be copied.
    """
    if not isinstance(function, FunctionType):
        return None
    code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        if (body := change(function)) is None:
            return None
        code, scope = body
    else:
        holds = [_contents(cell) is inner for cell in cells]
        if not any(holds) or (inner := copied(inner, change)) is None:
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
        return NOT_COPIED
    return install(module, maker)
