"""The order in memory of the axes of a (B, H, S, D) tensor. D is always the innermost."""

import torch
from torch import Tensor

from rapt._operation import is_direct
from rapt._private import untracked_view

Order = tuple[int, ...]  # The axes, from the outermost in.

# The two that the kernels can write.
BHSD: Order = (0, 1, 2, 3)
BSHD: Order = (0, 2, 1, 3)


def order_like(x: Tensor) -> Order:
    """The order of `torch.empty_like(x)`, and if that is as good as BHSD or BSHD, the latter."""
    strides = x.stride()
    batch, head, row, _ = strides
    if batch >= head >= row > 0:
        return BHSD
    if batch >= row > head > 0:
        return BSHD

    # An expanded axis keeps its place. The compiler cannot trace `sorted` on symbolic strides.
    shape, axes = x.shape, [0, 1, 2]
    for i, j in ((0, 1), (0, 2), (1, 2)):
        outer, inner = axes[i], axes[j]
        if 0 < strides[outer] < strides[inner] or (
            0 < strides[outer] == strides[inner] and shape[outer] < shape[inner]
        ):
            axes[i], axes[j] = inner, outer
    for writable in (BHSD, BSHD):
        if [a for a in axes if shape[a] != 1] == [a for a in writable[:3] if shape[a] != 1]:
            return writable
    return (*axes, 3)


def copy_in_order(x: Tensor, order: Order) -> Tensor:
    if is_direct((x,)):
        # This is no view, so it may be edited in place even if it was made under no_grad.
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
    # vmap and selective checkpointing both object to writing into a new tensor, and `is_eager`
    # would overlook the latter. Neither branch saves a tensor, so a checkpoint may take both.
    copy = x.permute(order).clone(memory_format=torch.contiguous_format)
    return untracked_view(copy.permute([order.index(a) for a in BHSD]))
