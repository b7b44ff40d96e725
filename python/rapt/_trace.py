"""Turns a Python score function into the instructions of `rapt::ScoreMod`.

The function is called on stand-ins that record what is done to them. That takes microseconds, so it
is done in every call, and no number or tensor that the function has captured can be stale. Types
are promoted and derivatives taken in C++; here the wider torch API is reduced to its instructions.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import SymFloat, SymInt, Tensor

MAX_TENSORS = 8
MAX_ROW = 32
IDENTITY = "score;sequence;head;query;key;to_float 0"
OWN_DERIVATIVE = "an autograd.Function or no_grad (use detach)"

# In the order of promotion, with the instruction that makes a number of each type.
_NUMBERS = {torch.bool: "int", torch.int32: "int", torch.int64: "long", torch.float32: "float"}
_RANKS = {dtype: rank for rank, dtype in enumerate(_NUMBERS)}
_LOADABLE = (*_NUMBERS, torch.float16, torch.bfloat16)
# attn-gym's tanh.approx. It comes in an autograd.Function that gives it the derivative of tanh.
APPROXIMATE_TANH = "approx.tanh"


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"score_mod uses {what}, which is not supported")


def why_not(error: Exception) -> str:
    """For a notice that is given once. Other messages may hold sizes or addresses, which vary."""
    is_ours = isinstance(error, NotImplementedError)
    return str(error) if is_ours else f"its function or block mask raised {type(error).__name__}"


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        _refuse("a complex type")
    return torch.float32 if dtype.is_floating_point else dtype if dtype in _RANKS else torch.int32


class Program(NamedTuple):
    """The results of a `Trace`. It can stand for the function in a call."""

    code: str
    numbers: list[float]
    tensors: list[Tensor]


class Trace:
    """What a function did: `code` and `numbers` as in C++, and the tensors that it indexed."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        if not callable(function):
            raise TypeError(
                f"score_mod must be a function, but is of type {type(function).__name__}"
            )
        self.device = device
        self.instructions: list[str] = []
        self.numbers: list[float] = []
        self.tensors: list[Tensor] = []
        self.captured: list[Any] = []  # The same, as the function had them.
        self._symbols: dict[Any, Tensor] = {}
        self.has_gradients = torch.is_grad_enabled()
        positions = (self.emit(x, torch.int32) for x in ("sequence", "head", "query", "key"))
        result = function(self.emit("score", torch.float32), *positions)
        if not isinstance(result, (_Traced, Tensor, numbers.Real)):
            raise TypeError(f"score_mod must return a score, but returned {result!r}")
        self.emit("to_float", torch.float32, self.lift(result))
        self.code = ";".join(self.instructions)

    def emit(self, name: str, dtype: torch.dtype, *operands: "Value") -> "Value":
        self.instructions.append(" ".join([name, *[x.index for x in operands]]))
        return Value(self, str(len(self.instructions) - 1), dtype)

    def run(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """Every operation on real tensors goes through this, for a compiler to record."""
        return function(*arguments, **options)

    def lift(self, x: Any) -> "Value":
        if isinstance(x, Value):
            if x.trace is not self:
                _refuse("a value that it kept from an earlier call")
            return x
        if isinstance(x, Tensor):
            return self.load(
                self.run(Tensor.reshape, x, ()) if x.dim() and x.numel() == 1 else x, ()
            )
        if isinstance(x, (SymInt, SymFloat)):
            return self.lift_symbol(x)
        if isinstance(x, _Row):
            _refuse("a row of numbers where it needs one")
        if isinstance(x, _Indexed):
            return self.load(x.tensor, x.indices)
        if not isinstance(x, numbers.Real):
            _refuse(f"an operand of type {type(x).__name__}")
        dtype = torch.bool if isinstance(x, bool) else torch.float32
        if dtype != torch.bool and isinstance(x, numbers.Integral):
            dtype = torch.int32 if -(2**31) <= int(x) < 2**31 else torch.int64
        self.numbers.append(float(x))
        return self.emit(_NUMBERS[dtype], dtype)

    def lift_symbol(self, x: Any) -> "Value":
        """A number that varies between runs of a compiled program travels as a tensor."""
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        if (tensor := self._symbols.get(x.node)) is None:
            is_narrow = not torch.compiler.is_exporting() and guard_or_false(abs(x) < 2**31)
            integer = torch.int32 if is_narrow else torch.int64
            dtype = integer if isinstance(x, SymInt) else torch.float32
            # `torch.full` would make the compiler specialise on a float.
            one = self.run(torch.ones, (), dtype=dtype, device=self.device)
            tensor = self._symbols[x.node] = self.run(torch.mul, one, x)
        return self.load(tensor, ())

    def load(self, tensor: Tensor, indices: Sequence[Any]) -> "Value":
        if len(indices) != tensor.dim():
            _refuse(f"a tensor of shape {tuple(tensor.shape)} with {len(indices)} indices")
        slot = next((i for i, x in enumerate(self.captured) if x is tensor), len(self.tensors))
        if slot == MAX_TENSORS:
            _refuse(f"more than {MAX_TENSORS} tensors")
        dtype = _working_dtype(tensor.dtype)
        if slot == len(self.tensors):
            self.captured.append(tensor)
            tensor = tensor if tensor.dtype in _LOADABLE else self.run(Tensor.to, tensor, dtype)
            # As in PyTorch, a tensor of no axes may be on the CPU.
            self.tensors.append(
                tensor if tensor.dim() else self.run(Tensor.to, tensor, self.device)
            )
        lifted = [self.lift(index) for index in indices]
        if any(index.dtype == torch.bool for index in lifted):
            _refuse("a boolean index")
        return self.emit(f"load {slot}", dtype, *lifted)


def _trace_of(arguments: Any) -> Any:
    for x in arguments:
        trace = _trace_of(x) if isinstance(x, (tuple, list)) else None
        if trace or isinstance(x, _Traced):
            return trace or x.trace
    return None


def is_traced(arguments: Any) -> bool:
    return _trace_of(arguments) is not None


def _index(tensor: Tensor, indices: tuple[Any, ...]) -> "Value | _Indexed":
    trace = _trace_of(indices)
    if any(x is None or x is ... or isinstance(x, (slice, list)) for x in indices):
        _refuse("a slice, or another index that is not one integer")
    if len(indices) < tensor.dim():
        return _Indexed(trace, tensor, indices)
    return trace.load(tensor, indices)


class _Traced:
    """Receives the calls of torch functions, and of a tensor's operators, that involve it."""

    trace: Trace

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = function.__name__
        if name == "__getitem__":
            return _index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        if str(function) == APPROXIMATE_TANH:
            return _do["tanh"](*args)
        if hasattr(function, "overloads") and not str(function).startswith("aten."):
            _refuse(f"the custom operator {function}")
        if function is Tensor.where:
            args = (args[1], args[0], *args[2:])
        return _call(name, args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _call(name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        _refuse("Python's if, and, or, not, min or max on its arguments (use torch.where, & and |)")

    def __index__(self) -> NoReturn:
        _refuse("one of its arguments as a Python number or list index (index a tensor instead)")


class _Indexed(_Traced):
    """A tensor with only some of its indices, as in `bias[b][h]`."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices

    def __getitem__(self, index: Any) -> "Value | _Indexed":
        return _index(self.tensor, self.indices + (index if isinstance(index, tuple) else (index,)))

    def __iter__(self) -> Any:
        return (self[i] for i in range(self.tensor.shape[len(self.indices)]))


class _Row(_Traced):
    """Stands in for a short tensor of one axis. Operations on it are unrolled."""

    def __init__(self, items: list["Value"]) -> None:
        self.trace, self.items = items[0].trace, items

    def __iter__(self) -> Any:
        return iter(self.items)


class Value(_Traced):
    """Stands in for a tensor of no axes."""

    shape = torch.Size()
    ndim = 0

    def __init__(self, trace: Trace, index: str, dtype: torch.dtype) -> None:
        self.trace, self.index, self.dtype = trace, index, dtype

    @property
    def device(self) -> torch.device:
        return self.trace.device

    def where(self, condition: Any, other: Any) -> Any:
        return _call("where", (condition, self, other), {})


def _call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name not in _FUNCTIONS and name not in _OF_ROWS:
        _refuse(name)
    trace = _trace_of(args) or _trace_of(kwargs.values())
    try:
        if name in _OF_ROWS:
            return _OF_ROWS[name](*args, **kwargs)
        if any(isinstance(x, (_Indexed, _Row)) for x in args):
            if name in ("min", "max") and type(args[-1]) is int:
                _refuse(f"{name} along a row")
            return _Row([_call(name, operands, kwargs) for operands in _unrolled(args)])
        function, count = _FUNCTIONS[name]
        result = function(*map(trace.lift, args[:count]), *args[count:], **kwargs)
    except TypeError as error:
        _refuse(f"{name} with these arguments ({error})")
    if trace.has_gradients and not torch.is_grad_enabled() and result.dtype == torch.float32:
        _refuse(OWN_DERIVATIVE)
    return result


def _unrolled(operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The operands at each place along the rows among them."""
    rows = []
    for x in operands:
        if isinstance(x, _Indexed) and not 0 < x.tensor.shape[-1] <= MAX_ROW:
            _refuse(f"a row of {x.tensor.shape[-1]} numbers (at most {MAX_ROW} are unrolled)")
        if isinstance(x, _Indexed) and len(x.indices) + 1 < x.tensor.dim():
            x.trace.lift(x)  # It refuses.
        rows.append(list(x) if isinstance(x, (_Indexed, _Row)) else [x])
    length = max(map(len, rows))
    if any(len(row) not in (1, length) for row in rows):
        _refuse("rows of different lengths")
    return list(zip(*(row * (length // len(row)) for row in rows), strict=True))


def _reduction(combine: Callable[[Any, Any], Any], cast: str) -> Callable[..., Any]:
    def reduce(row: Any, dim: int | None = None) -> Any:
        if dim not in (None, 0, -1):
            _refuse(f"axis {dim} of a row")
        items = (
            x if x.dtype == torch.float32 and cast == "long" else getattr(x, cast)()
            for (x,) in _unrolled([row])
        )
        return functools.reduce(combine, items)

    return reduce


def _unsqueeze(x: Any, dim: int) -> _Row:
    return _Row([x.trace.lift(x)]) if dim in (0, -1) else _refuse(f"axis {dim} of a row")


_OF_ROWS: dict[str, Callable[..., Any]] = {
    "any": _reduction(operator.or_, "bool"),
    "all": _reduction(operator.and_, "bool"),
    "sum": _reduction(operator.add, "long"),
    "dot": lambda a, b: (a * b).sum(),
    "unsqueeze": _unsqueeze,
}


def _instruction(name: str, dtype: torch.dtype | None = None) -> Callable[..., Value]:
    """Without a `dtype`, the result has the widest type among the operands."""

    def emit(*operands: Any) -> Value:
        trace = _trace_of(operands)
        lifted = [trace.lift(x) for x in operands]
        widest = max((x.dtype for x in lifted[name == "where" :]), key=_RANKS.__getitem__)
        if widest == torch.bool and name == "add":
            return trace.emit("bitwise_or", widest, *lifted)
        return trace.emit(name, dtype or widest, *lifted)

    return emit


_FLOAT_OF_ONE = "sqrt exp exp2 expm1 log log1p sin cos atan tanh sigmoid erf"
_OF_TWO = "add sub mul fmod remainder floor_divide trunc_divide minimum maximum bitwise_and"
_OF_TWO += " bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
_do = {name: _instruction(name) for name in f"{_OF_TWO} abs floor round detach where".split()}
FLOAT_INSTRUCTIONS = f"{_FLOAT_OF_ONE} div pow".split()
_do |= {name: _instruction(name, torch.float32) for name in FLOAT_INSTRUCTIONS}
_do |= {name: _instruction(name, torch.bool) for name in ("lt", "le", "eq", "ne")}


def _to(x: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Any:
    """Floats of every type are float32, as in compiled FlexAttention."""
    dtype = next((getattr(y, "dtype", y) for y in targets if not _is_device(y)), dtype)
    if dtype in (torch.int8, torch.uint8, torch.int16):
        _refuse(f"a cast to {dtype}")
    dtype = x.dtype if dtype is None else _working_dtype(dtype)
    if dtype == x.dtype:
        return x
    return x != 0 if dtype == torch.bool else x.trace.emit(f"to_{_NUMBERS[dtype]}", dtype, x)


def _is_device(x: Any) -> bool:
    return isinstance(x, (str, torch.device))


def _full(like: Any, value: Any, dtype: Any = None, device: Any = None) -> Any:
    return _to(like.trace.lift(value), dtype or like.dtype)


def _new(like: Any, size: Any, value: Any, **options: Any) -> Any:
    return _full(like, value, **options) if size in ((), []) else _refuse("a new tensor with axes")


def _pow(x: Any, exponent: Any) -> Any:
    if type(exponent) is int and 2 <= exponent <= 4:
        return x * (x if exponent == 2 else _pow(x, exponent - 1))
    exponent = x.trace.lift(exponent)
    power = _do["pow"](x, exponent)
    if torch.float32 in (x.dtype, exponent.dtype):
        return power
    _refuse("an integer power other than 2, 3 or 4 (use << or a float base)")


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return _do[f"{rounding_mode}_divide" if rounding_mode else "div"](a, b)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _do["maximum"](x, min)
    return x if max is None else _do["minimum"](x, max)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    y = x * beta
    return _do["where"](y > threshold, x, y.clamp(max=threshold).exp().log1p() / beta)


def _rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if x.dtype == torch.float32 else x


_OF_ONE_VALUE: dict[str, Callable[..., Any]] = {
    **{name: _do[name] for name in f"{_FLOAT_OF_ONE} abs detach".split()},
    "floor": _rounding(_do["floor"]),
    "round": _rounding(_do["round"]),
    "ceil": _rounding(lambda x: -(-x).floor()),
    "trunc": _rounding(lambda x: _do["where"](x < 0, x.ceil(), x.floor())),
    "neg": lambda x: x * -1,
    "sign": lambda x: _to(_to(x > 0, torch.int32) - _to(x < 0, torch.int32), x.dtype),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "tan": lambda x: x.sin() / x.cos(),
    "relu": lambda x, inplace=False: _do["maximum"](0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x.where(x > 0, x * negative_slope),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "gelu": lambda x: x * (1 + (x * math.sqrt(0.5)).erf()) * 0.5,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "logical_not": lambda x: x == 0,
    "bitwise_not": lambda x: x == 0 if x.dtype == torch.bool else x ^ -1,
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "pow": _pow,
    "to": _to,
    "type_as": _to,
    "clone": lambda x: x,
    "zeros_like": lambda x, **options: _full(x, 0, **options),
    "ones_like": lambda x, **options: _full(x, 1, **options),
    "full_like": lambda x, fill_value, **options: _full(x, fill_value, **options),
    "new_zeros": lambda x, size, **options: _new(x, size, 0, **options),
    "new_ones": lambda x, size, **options: _new(x, size, 1, **options),
    "new_full": _new,
    "new_tensor": _full,
    "masked_fill": lambda x, mask, value: _do["where"](mask, _full(x, value), x),
    "where": lambda condition, input, other: _do["where"](condition, input, other),
    **{
        name: lambda x, name=name: _to(x, getattr(torch, name))
        for name in ("bool", "int", "long", "float", "double", "half", "bfloat16")
    },
}
_OF_TWO_VALUES: dict[str, Callable[..., Any]] = {
    **{name: _do[name] for name in f"{_OF_TWO} lt le eq ne".split()},
    "div": _div,
    "gt": lambda a, b: b < a,
    "ge": lambda a, b: b <= a,
    "min": _do["minimum"],
    "max": _do["maximum"],
    "logical_and": lambda a, b: a.bool() & b.bool(),
    "logical_or": lambda a, b: a.bool() | b.bool(),
    "logical_xor": lambda a, b: a.bool() ^ b.bool(),
}
# By name: the function, and how many of its first arguments are values.
_FUNCTIONS = {name: (function, 1) for name, function in _OF_ONE_VALUE.items()}
_FUNCTIONS |= {name: (function, 2) for name, function in _OF_TWO_VALUES.items()}
_ALIASES = {"clip": "clamp", "absolute": "abs", "true_divide": "div", "divide": "div"}
_FUNCTIONS |= {alias: _FUNCTIONS[name] for alias, name in _ALIASES.items()}

_OPERATORS = {
    **{
        name: name
        for name in ["add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"]
    },
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "invert": "bitwise_not"},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "pos": "clone"},
}


def _add_operator(method: str, name: str) -> None:
    _FUNCTIONS[f"__{method}__"] = _FUNCTIONS[name]
    setattr(_Traced, f"__{method}__", lambda *args: _call(name, args, {}))
    setattr(_Traced, f"__r{method}__", lambda a, b: _call(name, (b, a), {}))


for _operator, _name in _OPERATORS.items():
    _add_operator(_operator, _name)
