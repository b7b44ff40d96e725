"""Runs a piece of a model on small CPU tensors, to learn which function it computes.

Equal results on samples do not rule out a clamp that the samples never reach, or a branch on their
values. So a piece may also use only a short list of smooth operations.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rapt import _core, _private
from rapt._call import Flat
from rapt._operation import is_eager
from rapt._private import is_autocasting

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DIFFERENT = "it computes another function"
ARITHMETIC = frozenset(
    {"add", "radd", "sub", "rsub", "mul", "rmul", "neg", "div", "truediv", "rdiv", "rtruediv"}
    | {"to", "float", "type", "type_as", "contiguous", "dtype", "dim", "ndim"}
)
PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype)


class MismatchError(Exception):
    """Says why a piece must be left."""


def is_ordinary(tensors: Flat) -> bool:
    """Whether this is an eager call on plain tensors. Any other runs the model's own code."""
    return _core.direct_route(tensors) is not None or is_eager(tensors)


def is_supported(*tensors: Tensor | None) -> bool:
    given = [x for x in tensors if x is not None]
    return all(x.dtype in FLOATS and (x.is_cpu or x.is_cuda) for x in given)


def setting_of(x: Tensor) -> Flat:
    """The device, and what autocast does there."""
    device = x.device
    if is_autocasting() and (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled(device.type):
        return device, torch.get_autocast_dtype(device.type)
    return device, None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For a call that only shows the types of its results. A checkpoint must not count it."""
    with _private.outside_modes_and_transforms(), torch.no_grad():
        yield


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """For a probe, which may run in the middle of a model's forward pass."""
    with (
        _private.outside_modes_and_transforms(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # Such as PyTorch's about a norm of mixed types.
        yield


def settings_of(module: nn.Module, names: Collection[str]) -> Flat:
    """Those of its attributes, as pairs. Raises `MismatchError` if a probe cannot copy one."""
    settings = tuple(x for x in vars(module).items() if x[0] in names)
    for name, value in settings:
        items = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(x, PLAIN_VALUES) for x in items):
            raise MismatchError(f"it depends on its {name}")
    return settings


def double(kind: Any, settings: Flat, **tensors: Any) -> nn.Module:
    """A module to probe. It has no hooks, and none of the real one's tensors."""
    module: nn.Module = object.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update(settings, **tensors)
    return module


def samples(*shapes: Sequence[int]) -> list[Tensor]:
    """Normal values that require gradients. The model's random numbers do not change."""
    generator = torch.Generator().manual_seed(len(shapes))
    options: dict[str, Any] = {"generator": generator, "dtype": torch.float32}
    return [torch.randn(shape, **options).requires_grad_() for shape in shapes]


def operation_name(function: Any) -> str:
    """Such as "mul" for `*`, and "shape" for that attribute."""
    name = getattr(function, "__name__", "")
    name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
    return name[2:-2] if name.startswith("__") else name


class Restricted(TorchFunctionMode):
    """Stops any operation but the allowed ones, and collects the floats that they are given."""

    def __init__(self, allowed: frozenset[str]) -> None:
        super().__init__()
        self.allowed = allowed
        self.floats: list[float] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := operation_name(function)) not in self.allowed:
            raise MismatchError(f"it uses {name}")
        self.floats += [x for x in (*args, *(kwargs or {}).values()) if type(x) is float]
        return function(*args, **kwargs or {})

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            with self:
                return function(*args, **kwargs)
        except MismatchError:
            raise
        except Exception as error:
            raise MismatchError("it does not take the probe's arguments") from error


def is_close(actual: Any, expected: Tensor, tolerance: float) -> bool:
    """Row by row, relative to the largest value."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    error, size = (torch.atleast_1d(x.detach()).abs() for x in (actual - expected, expected))
    return bool((error.amax(-1) <= tolerance * size.amax(-1)).all())


def agree(actual: Sequence[Any], expected: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether float32 results are the same but for rounding, and their gradients too."""
    pairs = zip(actual, expected, strict=False)
    if len(actual) != len(expected) or not all(is_close(x, y, 2e-5) for x, y in pairs):
        return False
    if not all(x.requires_grad for x in actual):
        return False
    cotangents = [x.detach() for x in samples(*(x.shape for x in expected))]
    theirs, ours = (
        torch.autograd.grad(x, inputs, cotangents, retain_graph=True, materialize_grads=True)
        for x in (actual, expected)
    )
    return all(is_close(x.flatten(), y.flatten(), 1e-4) for x, y in zip(theirs, ours, strict=True))


def roughly_agree(actual: Sequence[Any], expected: Sequence[Tensor]) -> bool:
    """For 16-bit types, in which a model rounds after every step."""
    return all(is_close(x, y, 0.05) for x, y in zip(actual, expected, strict=True))
