"""The back end that PyTorch would pick for an attention call, and what a program can see of it.

Programs come to rely on the memory order of that back end's output, and on which tensors it saves
for backward: any other may be edited in place, or have been made under inference_mode.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import CausalVariant

from rapt._memory_order import BHSD, BSHD, Order, order_like
from rapt._private import sdp_choice, sdp_choice_unobserved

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


def backend_for(arguments: tuple[Any, ...], enable_gqa: bool, direct: bool) -> int:
    """`arguments` are the first six of the attention function, after autocast."""
    try:
        return (sdp_choice if direct else sdp_choice_unobserved)(*arguments, enable_gqa=enable_gqa)
    except RuntimeError:
        # sdpa_kernel has left PyTorch no back end for this call. Rapt has one.
        return NO_BACKEND if arguments[0].dim() == 4 else _MATH


def is_lower_right(bias: Any) -> bool:
    """Whether this causal bias object means something other than `is_causal=True`."""
    return bias.variant == CausalVariant.LOWER_RIGHT and bias.seq_len_q != bias.seq_len_kv


def _lower_right_backend(arguments: tuple[Any, ...], enable_gqa: bool) -> int:
    """Such an object calls a back end by itself where it can."""
    if arguments[0].is_cuda:
        call = torch.backends.cuda.SDPAParams(*arguments, enable_gqa)  # type: ignore[call-arg]
        if torch.backends.cuda.can_use_flash_attention(call):
            return _FLASH
        if torch.backends.cuda.can_use_efficient_attention(call):
            return _EFFICIENT
    return backend_for(arguments, enable_gqa, direct=False)


@functools.cache
def _has_tcgen05(gpu: int) -> bool:
    return torch.cuda.get_device_capability(gpu)[0] in (10, 11)


def _is_mapped(x: Tensor | None) -> bool:
    """Whether vmap hides an axis of x."""
    return x is not None and torch.func.debug_unwrap(x).dim() > x.dim()


def verdict(backend: int, arguments: tuple[Any, ...], direct: bool) -> Verdict:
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


def indirect_verdict(arguments: tuple[Any, ...], enable_gqa: bool, lower_right: bool) -> Verdict:
    """`arguments` are dense, and have no causal bias object: `lower_right` stands for one."""
    if lower_right:
        return verdict(_lower_right_backend(arguments, enable_gqa), arguments, direct=False)
    return verdict(backend_for(arguments, enable_gqa, direct=False), arguments, direct=False)
