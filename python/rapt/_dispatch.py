"""The route from a call of attention to the extension."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from rapt import _core, _lse
from rapt._call import (
    GRADIENTS,
    TENSOR_COUNT,
    Flat,
    Tensors,
    check_tensors,
    needed_gradients,
    required_gradients,
)
from rapt._operation import direct_route, is_direct, is_eager
from rapt._ops import FORWARD, PACK_MASK
from rapt._private import is_transformed

__all__ = ["direct_route", "forward", "is_direct", "is_eager", "is_transformed", "pack_mask"]


def forward(tensors: Flat, options: Flat, return_lse: bool) -> Flat:
    """A tuple that starts with the output, and then has the LSE's terms if it was asked for.

    `tensors` may leave out final ones that are None.
    """
    lse_terms = _lse.TERMS if return_lse else 0
    outcome = None if is_dynamo_compiling() else _core.try_forward(tensors, options, lse_terms)
    if outcome is not None and outcome is not True:
        return outcome
    tensors += (None,) * (TENSOR_COUNT - len(tensors))
    if outcome:
        return FORWARD.record(tensors, options, lse_terms)

    check_tensors(tensors)
    named = Tensors(*tensors)
    # An fp8 call is faster without an LSE. Any other may yet be differentiated, which needs one.
    may_train = named.page_table is None and named.k.dtype != torch.float8_e4m3fn
    needs = needed_gradients(tensors)
    if may_train and torch.is_grad_enabled() and not is_compiling() and is_transformed():
        # A batched tensor does not say whether it needs a gradient. So ask for every one that
        # backward could not add later.
        needs = tuple(
            now or (getattr(named, x.name) is not None and (x.required or x.request_in_forward))
            for x, now in zip(GRADIENTS, required_gradients(tensors), strict=True)
        )
    return_lse = bool(return_lse or may_train)
    return FORWARD.dispatch(tensors, (*options, needs), return_lse=return_lse, lse_terms=True)


def pack_mask(mask: Tensor) -> Tensor:
    return PACK_MASK.call((mask,))
