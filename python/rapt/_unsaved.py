"""Runs a call for which PyTorch's back end saves fewer of the program's tensors than Rapt does.

Rapt gets copies of those, so the program may edit its own before backward. The back end makes
copies at least as large.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _ops, _sdpa
from rapt._dispatch import is_direct
from rapt._memory_order import Order
from rapt._pytorch_choice import INPUTS, MASK, OUTPUT

# Inductor removes a `clone`, and would then save the very tensor that the program edits.
_opaque_clone = _ops.define("clone", "(Tensor x) -> Tensor", torch.clone, torch.empty_like)
torch.library.register_autograd(_opaque_clone, lambda _, gradient: gradient, lib=_ops.library)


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
    out = _sdpa.attend(*arguments, scale, enable_gqa, order)
    if not unsaved & OUTPUT:
        return out
    if is_dynamo_compiling():
        return _opaque_clone(out) if training else out
    # Selective checkpointing keeps outputs that need no gradient, too.
    if training or (torch.is_grad_enabled() and not is_direct((out,))):
        return out.clone()
    return out.detach()  # A view that was made under no_grad cannot be edited outside it.
