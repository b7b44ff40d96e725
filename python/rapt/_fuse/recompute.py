"""Lets backward repeat the norm before a packed projection of q, k and v, in place of keeping it.

Rapt's attention keeps one byte more than PyTorch's for each element of its output, and this frees
two. With three projections there is no need: they share one input where autocast made three.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from rapt import _norm, _private

_RESHAPES = ("ViewBackward0", "UnsafeViewBackward0")


def offer(y: Tensor) -> Tensor:
    """Takes a result that only matrix products read, and that therefore never changes."""
    node: Any = y.grad_fn
    if getattr(node, "operation", None) is _norm.FUSED:
        node.can_repeat = True
    return y


def _before(node: Any, names: tuple[str, ...]) -> Any:
    while node is not None and node.name() in names:
        node = node.next_functions[0][0]
    return node


def drop_input_of(projection: Tensor) -> None:
    """If it is a view of a product whose left operand is a norm that was offered."""
    product = _before(projection.grad_fn, (*_RESHAPES, "PermuteBackward0"))
    saved, maker = (product and _private.saved_left_operand(product)) or (None, None)
    norm = _before(maker, _RESHAPES)
    if saved is None or not getattr(norm, "can_repeat", False):
        return

    @torch.no_grad()
    def repeat(shape: torch.Size) -> Tensor:
        x, weight, bias = norm.saved_tensors[:3]
        return _norm.FUSED.call((x, weight, bias, None, None, None), norm.options)[0].view(shape)

    # It is refused if nothing was saved, or if a checkpoint or other hooks have taken charge.
    with contextlib.suppress(RuntimeError):
        saved.register_hooks(lambda x: x.shape, repeat)
