"""An attention call, as every layer below the public functions sees it: two flat tuples.

The extension's tables give their order: src/core/operand_table.hpp that of the tensors, and
python/binding/attention.cpp that of the options. `Tensors` and `Options` name the items. The eager
route builds plain tuples, since naming them would cost a tenth of its time.
"""

from collections import namedtuple
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt import _core
from rapt._private import is_autocasting

Flat = tuple[Any, ...]

is_deterministic = torch.are_deterministic_algorithms_enabled


class Operand(NamedTuple):
    name: str
    required: bool
    differentiable: bool
    request_in_forward: bool  # Backward can give its gradient only if forward was told of it.
    batches: bool  # vmap's axis can go in front of its axes, as one more batch axis.


def parameter_name(declaration: str) -> str:
    """For example "mask" from "Tensor? mask=None"."""
    return declaration.split()[1].split("=")[0]


OPERANDS = tuple(Operand(*row) for row in _core.OPERANDS)
_named_tuple: Any = namedtuple  # A type checker cannot know these fields.
Tensors: Any = _named_tuple("Tensors", [x.name for x in OPERANDS])
Options: Any = _named_tuple("Options", map(parameter_name, _core.OPTIONS))
TENSOR_COUNT = len(OPERANDS)
# The tensors that can have a gradient, in the order of `needs` and of the results of backward.
DIFFERENTIABLE = tuple(x.name for x in OPERANDS if x.differentiable)


@dataclass(frozen=True, eq=False)
class PackedMask:
    """A mask after `rapt.pack_mask`. Its contents are private."""

    bits: Tensor
    shape: tuple[int, ...]
    sparse: tuple[int, int] | None = None  # As in `rapt::PackedMask`.


def check_tensors(
    tensors: Flat, names: tuple[str, ...] = Tensors._fields, required: int = 3
) -> None:
    """The first `required` must be tensors. The others may be None."""
    for slot, (name, value) in enumerate(zip(names, tensors, strict=True)):
        if not isinstance(value, Tensor) and (value is not None or slot < required):
            raise TypeError(f"{name} must be a tensor, but is of type {type(value).__name__}")


def draw_dropout_key(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A key from PyTorch's generator, so that seeds, graphs and checkpointing govern dropout."""
    return torch.randint(2**62, (1,), device=like.device, generator=generator)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which autocast would hand this tensor to PyTorch's attention. fp8 stays."""
    dtype = tensor.dtype
    if is_autocasting() and dtype.is_floating_point and dtype.itemsize in (2, 4):
        kind = tensor.device.type
        if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return dtype


def autocast(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    dtype = autocast_dtype(value)
    return value if dtype == value.dtype else value.to(dtype)
