"""The stand-in for PyTorch's attention function, which runs a call on Rapt if it can, and
otherwise hands it to the original with a warning that says why."""

import functools
import operator
import warnings
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import CausalBias
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from rapt import _sdpa
from rapt._attention import explain
from rapt._call import autocast_dtype, is_deterministic
from rapt._dispatch import is_direct

PYTORCH_ATTENTION = torch._C._nn.scaled_dot_product_attention

# Fake and functional tensors stand for ordinary ones while a compiler traces.
_KNOWN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor, NestedTensor, CausalBias)

_MATH = SDPBackend.MATH.value
_EFFICIENT = SDPBackend.EFFICIENT_ATTENTION.value

enabled = False  # `enable` and `disable` set it.
_noticed: set[str] = set()


# The compiler runs the functions marked like this while it traces, and keeps only their results.
@torch.compiler.assume_constant_result
def notice(reason: str) -> bool:
    if reason not in _noticed:
        _noticed.add(reason)
        warnings.warn(f"Rapt leaves this attention call to PyTorch: {reason}", stacklevel=4)
    return True


@torch.compiler.assume_constant_result
def _tracer_refusal() -> str:
    """Why whatever traces or transforms calls just now should not meet Rapt, or ""."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "an exported program should run without Rapt"
    if forward_ad._current_level >= 0:
        return "Rapt has no forward-mode derivative"
    return ""


@torch.compiler.assume_constant_result
def _context_refusal() -> str:
    """Why no call should run on Rapt just now, or ""."""
    backends = torch.backends.cuda
    if not (
        backends.flash_sdp_enabled()
        or backends.mem_efficient_sdp_enabled()
        or backends.cudnn_sdp_enabled()
    ):
        return "sdpa_kernel asks for the math back end"
    if torch._C._is_torch_function_mode_enabled() and not torch.compiler.is_compiling():
        for mode in torch.overrides._get_current_function_mode_stack():
            if not isinstance(mode, DeviceContext):
                return f"{type(mode).__name__} may be waiting for it"
    return ""


@functools.cache
def _plan_refusal(
    device: torch.device,
    dtype: torch.dtype,
    head_sizes: tuple[int, int],
    mask_dtype: torch.dtype | None,
    learned: tuple[bool, bool],
    dropout_p: float,
    deterministic: bool,
) -> str:
    """Why the library refuses calls of this kind, or "". It plans an empty batch to find out."""
    if device.type not in ("cuda", "cpu") or dtype.itemsize not in (2, 4):
        return f"Rapt has no kernels for {dtype} on {device.type}"
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        empty = functools.partial(torch.empty, 0, 1, 1, device=device)
        q, v = (empty(size, dtype=dtype, requires_grad=learned[0]) for size in head_sizes)
        options: dict[str, Any] = {"dropout_p": dropout_p, "deterministic": deterministic}
        if mask_dtype is not None:
            mask = empty(1, dtype=mask_dtype, requires_grad=learned[1])
            options["mask" if mask_dtype == torch.bool else "bias"] = mask
        try:
            with torch.enable_grad(), torch.autocast(device.type, enabled=False):
                explain(q, q, v, **options)
        except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            return str(error)
    return ""


@torch.compiler.assume_constant_result
def _library_refusal(*kind: Any) -> str:
    return _plan_refusal(*kind)


def _indirect_refusal(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> str:
    """The reasons that a plain eager call on ordinary tensors cannot have."""
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if type(x) not in _KNOWN_TYPES:
            return f"Rapt does not know {type(x).__name__}"
    if query.is_nested and query.layout != torch.jagged:
        return "Rapt takes nested tensors only with layout=torch.jagged"
    if torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return "it is compiled inside a function transform"
    return _tracer_refusal()


def refusal(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout_p: float, direct: bool = False
) -> str:
    """Why this call should not run on Rapt, or "". `direct` is what `is_direct` says of it."""
    if not direct or query is None or key is None or value is None:
        if reason := _indirect_refusal(query, key, value, mask):
            return reason
        mask = None if isinstance(mask, CausalBias) else mask
    q_shape, v_shape = query.shape, value.shape
    if len(q_shape) < 2 or len(v_shape) < 2:
        return "query or value has fewer than 2 axes"
    if reason := _context_refusal():
        return reason

    training = torch.is_grad_enabled()
    return _library_refusal(
        query.device,
        autocast_dtype(query),
        (operator.index(q_shape[-1]), operator.index(v_shape[-1])),
        None if mask is None else autocast_dtype(mask),
        (
            training and (query.requires_grad or key.requires_grad or value.requires_grad),
            training and mask is not None and mask.requires_grad,
        ),
        0.5 if dropout_p > 0 else 0.0,
        is_deterministic(),
    )


def _pytorch_attention(*arguments: Any, **options: Any) -> Tensor:
    if (
        torch.compiler.is_compiling()
        or F.scaled_dot_product_attention is not scaled_dot_product_attention
        or not torch.overrides.has_torch_function(arguments[:4])
    ):
        return PYTORCH_ATTENTION(*arguments, **options)
    # Tensor subclasses and modes recognise the call by comparing it with the function that
    # torch.nn.functional holds, so that has to be the original while they look.
    F.scaled_dot_product_attention = PYTORCH_ATTENTION
    try:
        return PYTORCH_ATTENTION(*arguments, **options)
    finally:
        if enabled:
            F.scaled_dot_product_attention = scaled_dot_product_attention


def _as_pytorch_would_return(out: Tensor, arguments: tuple[Any, ...], enable_gqa: bool) -> Tensor:
    """Programs come to rely on what the back end that PyTorch picks for them happens to return."""
    # Without the math back end there may be no choice to ask for, and asking would raise.
    if not torch.backends.cuda.math_sdp_enabled():
        return out
    backend = torch._fused_sdp_choice(*arguments, enable_gqa=enable_gqa)
    if backend == _MATH:
        # It is contiguous, and may be overwritten because the backward pass does not need it.
        return (
            out.clone(memory_format=torch.contiguous_format)
            if out.requires_grad
            else out.contiguous()
        )
    if backend == _EFFICIENT and out.stride(1) > out.stride(2):
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return out


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    # Code that took this function while Rapt was enabled may still hold it afterwards.
    if enabled:
        direct = is_direct((query, key, value, attn_mask))
        reason = refusal(query, key, value, attn_mask, dropout_p, direct)
        if not reason:
            try:
                out = _sdpa.scaled_dot_product_attention(
                    *arguments, scale=scale, enable_gqa=enable_gqa
                )
            except (NotImplementedError, TypeError, ValueError):
                # PyTorch either accepts these arguments or raises the error that callers expect.
                reason = "Rapt refuses its arguments; rapt.scaled_dot_product_attention says why"
            else:
                return _as_pytorch_would_return(out, arguments, enable_gqa) if direct else out
        out = _pytorch_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
        notice(reason)
        return out
    return _pytorch_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
