"""Runs a call for which PyTorch's back end saves fewer of the program's tensors than Rapt does.

Rapt gets copies of those, so the program may edit its own before backward. The back end makes
copies at least as large.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _sdpa
from rapt._call import Flat
from rapt._memory_order import Order
from rapt._operation import Operation, is_direct
from rapt._pytorch_choice import INPUTS, MASK, OUTPUT


class _Clone(Operation):
    """Inductor removes a `clone`, and would then save the very tensor that the program edits."""

    name = "clone"
    table = ("Tensor x",)
    differentiable = ("x",)

    def run(self, tensors: Flat, options: Flat) -> Tensor:
        return tensors[0].clone()

    def fake(self, tensors: Flat, options: Flat) -> Tensor:
        return torch.empty_like(tensors[0])

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        return cotangents


_opaque_clone = _Clone().operator


def _with_private_copies(arguments: tuple[Any, ...], unsaved: int) -> tuple[Any, ...]:
    query, key, value, mask, *rest = arguments
    if unsaved & INPUTS:
        query, key, value = query.clone(), key.clone(), value.clone()
    # Of a boolean mask, only its packed bits are ever saved.
    is_tensor = mask is not None and not _sdpa.is_causal_bias(mask)
    if unsaved & MASK and is_tensor and mask.is_floating_point():
        mask = _sdpa.without_repeats(mask)
        mask = _opaque_clone(mask) if is_dynamo_compiling() else mask.clone()
    return (query, key, value, mask, *rest)


def attend_with_copies(
    arguments: tuple[Any, ...], scale: float | None, enable_gqa: bool, order: Order, unsaved: int
) -> Tensor:
    training = _sdpa.may_train(*arguments[:4])
    if training:
        arguments = _with_private_copies(arguments, unsaved)
    query, key, value, mask, dropout_p, is_causal = arguments
    out = _sdpa.attend(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, order)
    if not unsaved & OUTPUT:
        return out
    if is_dynamo_compiling():
        return _opaque_clone(out) if training else out
    # Selective checkpointing keeps outputs that need no gradient, too. It works through a dispatch
    # mode, which `is_direct` sees and `is_eager` does not.
    if training or (torch.is_grad_enabled() and not is_direct((out,))):
        return out.clone()
    return out.detach()  # A view that was made under no_grad cannot be edited outside it.
