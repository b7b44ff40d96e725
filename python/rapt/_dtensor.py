"""Runs an operation on DTensors, with each rank working on its own shards.

The first tensor decides. Where it is sharded along an axis whose items are independent, the others
are split to match. Along any other, it is gathered. Only differentiable steps of DTensor's own are
used, so backward needs no rules.
"""

import math
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt._call import Flat

# For some axes of the first tensor, the matching axis of another. It is shared along the rest.
Match = dict[int, int]


def is_dtensor(x: Any) -> bool:
    # Importing that module is slow, and until then no such tensor exists.
    return (
        x is not None
        and type(x) is not Tensor
        and "torch.distributed.tensor" in sys.modules
        and isinstance(x, torch.distributed.tensor.DTensor)
    )


def has_dtensor(tensors: Sequence[Any]) -> bool:
    return any(is_dtensor(x) for x in tensors)


def check_mixture(names: Sequence[str], tensors: Flat) -> None:
    """A plain mask or length is taken as replicated. Plain values could as well be local shards."""
    for name, x in zip(names, tensors, strict=False):
        if x is not None and (x.is_floating_point() or name == names[0]) and not is_dtensor(x):
            raise TypeError(f"{name} must be a DTensor, as other arguments are, but is a plain one")
        if is_dtensor(x) and x.device_mesh != tensors[0].device_mesh:
            raise ValueError(f"{name} is on {x.device_mesh}, but must be on the mesh of {names[0]}")


class Split:
    """How the ranks share one call."""

    def __init__(
        self,
        tensors: Flat,
        matches: Sequence[Match],
        independent: Container[int],
        grouped: Container[tuple[int, int]] = (),
    ) -> None:
        """`grouped` has (tensor's index, axis) where that tensor's size may divide the first's."""
        first = tensors[0]
        self.mesh, self.shape = first.device_mesh, first.shape
        self.tensors, self.matches = tensors, matches
        self.axes: list[int | None] = []  # What each dimension of the mesh splits.
        for placement in first.placements:
            is_shard = type(placement) is torch.distributed.tensor.Shard
            self.axes.append(placement.dim if is_shard and placement.dim in independent else None)
        self.axes = [a if a is not None and self._fits(a, grouped) else None for a in self.axes]

    def _fits(self, axis: int, grouped: Container[tuple[int, int]]) -> bool:
        """Shapes that do not match are left whole, so that every rank raises the same error."""
        parts = math.prod([self.mesh.size(i) for i, a in enumerate(self.axes) if a == axis])
        for index, (x, match) in enumerate(zip(self.tensors, self.matches, strict=True)):
            if x is None or axis not in match:
                continue
            if not -x.dim() <= match[axis] < x.dim():
                return False
            size = x.shape[match[axis]]
            is_group = (index, axis) in grouped and size > 0 and self.shape[axis] % size == 0
            if size != 1 and size != self.shape[axis] and not (is_group and size % parts == 0):
                return False
        # A call may have an empty batch, but needs heads.
        return self.shape[axis] > 1 and ((1, axis) not in grouped or self.shape[axis] % parts == 0)

    def _placements(self, shape: Sequence[int], match: Match, if_shared: Any) -> list[Any]:
        found: list[Any] = []
        for axis in self.axes:
            if axis is None:
                found.append(torch.distributed.tensor.Replicate())
            elif axis in match and shape[match[axis]] != 1:
                found.append(torch.distributed.tensor.Shard(match[axis] % len(shape)))
            else:
                found.append(if_shared)
        return found

    def _local(self, x: Any, match: Match) -> Tensor:
        module = torch.distributed.tensor
        if not is_dtensor(x):
            x = module.DTensor.from_local(x, self.mesh)
        placements = self._placements(x.shape, match, module.Replicate())
        # Each rank has a part of the gradient of what they share.
        gradient = self._placements(x.shape, match, module.Partial())
        if list(x.placements) != placements:
            x = x.redistribute(placements=placements)
        return x.to_local(grad_placements=gradient)

    def local_tensors(self) -> Flat:
        pairs = zip(self.tensors, self.matches, strict=True)
        return tuple([x if x is None else self._local(x, match) for x, match in pairs])

    def start(self, axis: int) -> int:
        """Where this rank's shard starts along an axis of the first tensor."""
        start, size = 0, self.shape[axis]
        for dimension, split in enumerate(self.axes):
            if split == axis:
                chunk = -(-size // self.mesh.size(dimension))
                before = min(size, chunk * self.mesh.get_local_rank(dimension))
                start, size = start + before, min(chunk, size - before)
        return start

    def of_first_rank(self, x: Tensor) -> Tensor:
        """The first rank's copy of a plain tensor of one element."""
        module = torch.distributed.tensor
        each = module.DTensor.from_local(
            x.reshape(1), self.mesh, [module.Shard(0)] * len(self.axes)
        )
        return each.full_tensor()[:1].reshape(x.shape)

    def whole(self, local: Tensor, match: Match, order: Sequence[int] | None = None) -> Tensor:
        """A result. `order` lists its axes in memory from the outermost in, if not contiguous."""
        shape, strides, stride = list(local.shape), [0] * local.dim(), 1
        for axis in self.axes:
            if axis is not None:
                shape[match[axis]] = self.shape[axis]
        for axis in reversed(order or range(len(shape))):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        placements = self._placements(shape, match, None)
        return torch.distributed.tensor.DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
        )


def by_rows(
    run: Callable[[Flat], Sequence[Tensor]], names: Sequence[str], tensors: Flat, row_axes: int = 1
) -> list[Tensor]:
    """For tensors that broadcast to the first, and contiguous results of its shape.

    Its last `row_axes` axes are never split.
    """
    check_mixture(names, tensors)
    rank = tensors[0].dim()
    axes = range(rank - row_axes)
    matches = [
        {} if x is None else {a: a - rank for a in axes if rank - a <= x.dim()} for x in tensors
    ]
    split = Split(tensors, matches, list(axes))
    return [split.whole(x, matches[0]) for x in run(split.local_tensors())]
