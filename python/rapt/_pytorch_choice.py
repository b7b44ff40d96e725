"""The back end that PyTorch would pick for an attention call, and what a program can see of it.

Programs come to rely on the memory order of that back end's output, and on which tensors it saves
for backward: any other may be edited in place, or have been made under inference_mode.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend

from rapt import _sdpa
from rapt._call import Flat
from rapt._memory_order import BHSD, BSHD, Order, order_like
from rapt._operation import Operation, is_direct
from rapt._private import is_in_forward_ad, sdp_choice, sdp_choice_unobserved
from rapt._sdpa import Arguments

NO_BACKEND = SDPBackend.ERROR.value
_MATH = SDPBackend.MATH.value
_FLASH = SDPBackend.FLASH_ATTENTION.value
_EFFICIENT = SDPBackend.EFFICIENT_ATTENTION.value
_CUDNN = SDPBackend.CUDNN_ATTENTION.value

# On a GPU, flash pads heads to a multiple of this, and the efficient back end a mask's rows.
_PADDED_TO = 8

# What the back end does not save, as flags.
INPUTS, MASK, OUTPUT = 1, 2, 4

# Why the call is better left to PyTorch, or ""; the order of the output; and those flags.
Verdict = tuple[str, Order, int]


def backend_for(arguments: Arguments, enable_gqa: bool, direct: bool) -> int:
    """`arguments` have been through autocast. `direct` is what `is_direct` says of them."""
    try:
        return (sdp_choice if direct else sdp_choice_unobserved)(*arguments, enable_gqa=enable_gqa)
    except RuntimeError:
        # sdpa_kernel has left PyTorch no back end for this call. Rapt has one.
        return NO_BACKEND if arguments[0].dim() == 4 else _MATH


@functools.cache
def _has_tcgen05(gpu: int) -> bool:
    return torch.cuda.get_device_capability(gpu)[0] in (10, 11)


def _is_mapped(x: Tensor | None) -> bool:
    """Whether vmap hides an axis of x."""
    return x is not None and torch.func.debug_unwrap(x).dim() > x.dim()


def verdict(backend: int, arguments: Arguments, direct: bool) -> Verdict:
    query = arguments[0]
    if backend == _MATH:
        return "", BHSD, INPUTS | MASK | OUTPUT
    # On the CPU, vmap calls the kernel for each sample and stacks the results. On a GPU it reshapes
    # its axis into the batch, which makes a contiguous copy unless the batch is outermost.
    is_mapped = not direct and any(_is_mapped(x) for x in arguments[:4])
    copied = INPUTS | MASK if is_mapped and query.is_cuda else 0
    if backend == _EFFICIENT:
        # It pads wherever a stride is symbolic, too. A learned bias is no buffer to be refilled.
        mask = arguments[3]
        strides = () if mask is None or mask.requires_grad else mask.stride()[:-1]
        is_padded = any(not isinstance(stride, int) or stride % _PADDED_TO for stride in strides)
        return "", BSHD, copied | (MASK if is_padded else 0)
    if backend == _CUDNN and _has_tcgen05(query.get_device()):
        # It uses tcgen05.mma, for which 3 to 4 times the rate of Rapt's mma.sync is published.
        return "on compute capability 10 and 11, its cuDNN kernels are faster", BHSD, 0
    if backend == _FLASH and query.is_cuda and query.shape[-1] % _PADDED_TO:
        return "", BHSD, INPUTS
    order = order_like(query)
    if not is_mapped:
        return "", order, 0
    if query.is_cpu:
        return "", BHSD, OUTPUT
    return "", order if order[0] == 0 and _is_mapped(query) else BHSD, copied


def indirect_verdict(arguments: Arguments, enable_gqa: bool, lower_right: bool) -> Verdict:
    """`arguments` are dense, and have no causal bias object: `lower_right` stands for one."""
    if lower_right and arguments[0].is_cuda:  # Such an object calls a back end itself if it can.
        call = torch.backends.cuda.SDPAParams(*arguments, enable_gqa)  # type: ignore[call-arg]
        if torch.backends.cuda.can_use_flash_attention(call):
            return verdict(_FLASH, arguments, direct=False)
        if torch.backends.cuda.can_use_efficient_attention(call):
            return verdict(_EFFICIENT, arguments, direct=False)
    return verdict(backend_for(arguments, enable_gqa, direct=False), arguments, direct=False)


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


def opaque_copy(x: Tensor) -> Tensor:
    """A copy that `torch.compile` keeps."""
    return _opaque_clone(x) if is_dynamo_compiling() else x.clone()


def attend_with_copies(
    arguments: Arguments, scale: float | None, enable_gqa: bool, order: Order, unsaved: int
) -> Tensor:
    """Runs a call on copies of the tensors that Rapt saves and the back end does not.

    The program may then edit its own before backward. The back end makes copies at least as large.
    """
    query, key, value, mask, *rest = arguments
    training = _sdpa.may_train(query, key, value, mask)
    if training and unsaved & INPUTS:
        query, key, value = query.clone(), key.clone(), value.clone()
    # Of a boolean mask, only its packed bits are ever saved.
    is_tensor = mask is not None and not _sdpa.is_causal_bias(mask)
    if training and unsaved & MASK and is_tensor and mask.is_floating_point():
        mask = opaque_copy(_sdpa.without_repeats(mask))
    out = _sdpa.attend((query, key, value, mask, *rest), scale, enable_gqa, order)
    if not unsaved & OUTPUT:
        return out
    if is_dynamo_compiling():
        return _opaque_clone(out) if training else out
    # Selective checkpointing keeps outputs that need no gradient, too. It works through a dispatch
    # mode, which `is_direct` sees and `is_eager` does not.
    if training or is_in_forward_ad() or (torch.is_grad_enabled() and not is_direct((out,))):
        return out.clone()
    return out.detach()  # A view that was made under no_grad cannot be edited outside it.
