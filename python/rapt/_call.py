"""An attention call, as every layer below the public functions sees it: two flat tuples.

The named tuples here give the order, which the extension and the operator schemas share. The eager
path builds plain tuples, since naming them would cost a tenth of its time.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Flat = tuple[Any, ...]

is_autocasting = torch._C._is_any_autocast_enabled
is_deterministic = torch.are_deterministic_algorithms_enabled


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    second_bias: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None  # Its packed bytes, if Options.packed_mask_shape is set.
    alibi_slopes: Tensor | None
    dropout_key: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqlens_q: Tensor | None
    seqlens_k: Tensor | None
    q_offsets: Tensor | None
    page_table: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None


class Options(NamedTuple):
    layout: str
    swap_strides: bool  # Results have the shape of `layout` and the memory order of the other one.
    causal: bool
    window_left: int | None
    window_right: int | None
    q_offset: int | None
    scale: float | None
    softcap: float | None
    dropout_p: float
    deterministic: bool
    packed_mask_shape: tuple[int, ...] | None
    origin: tuple[int, int, int, int] | None  # Of a shard: sequence, head, row and column.


TENSOR_COUNT = len(Tensors._fields)
OPTION_COUNT = len(Options._fields)
# The tensors that can have a gradient, in the order of `needs` and of the results of backward.
DIFFERENTIABLE = ("q", "k", "v", "bias", "second_bias", "sinks", "alibi_slopes")
DIFFERENTIABLE_SLOTS = tuple(map(Tensors._fields.index, DIFFERENTIABLE))


@dataclass(frozen=True, eq=False)
class PackedMask:
    """A boolean mask after `rapt.pack_mask`. Its contents are private."""

    bits: Tensor
    shape: tuple[int, ...]


def required_gradients(tensors: Flat) -> tuple[bool, ...]:
    """`requires_grad` of each differentiable tensor."""
    return tuple(tensors[i] is not None and tensors[i].requires_grad for i in DIFFERENTIABLE_SLOTS)


def needed_gradients(tensors: Flat) -> tuple[bool, ...]:
    """Whether each differentiable tensor needs a gradient now. Empty if none does."""
    needs = required_gradients(tensors)
    return needs if torch.is_grad_enabled() and any(needs) else ()


def is_forward_only(tensors: Flat) -> bool:
    named = Tensors(*tensors)
    return named.page_table is not None or named.k.dtype == torch.float8_e4m3fn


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
