"""The functions that `enable` puts in the place of PyTorch's. Each runs a call on Rapt if it can,
and otherwise hands it to the original."""

import functools
import operator
import types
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

import rapt
from rapt import _enable
from rapt._call import autocast_dtype, is_deterministic
from rapt._dispatch import is_direct
from rapt._sdpa import without_repeats

PYTORCH_ATTENTION = torch._C._nn.scaled_dot_product_attention
_PYTORCH_FUSED_ATTENTION = torch._native_multi_head_attention
_PYTORCH_FUSED_LAYER = torch._transformer_encoder_layer_fwd

# Fake and functional tensors stand for ordinary ones while a compiler traces.
_KNOWN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor, NestedTensor, CausalBias)

_MATH = SDPBackend.MATH.value
_EFFICIENT = SDPBackend.EFFICIENT_ATTENTION.value

_noticed: set[str] = set()


# The compiler runs the functions marked like this while it traces, and keeps only their results.
@torch.compiler.assume_constant_result
def _notice(reason: str) -> bool:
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
                rapt.explain(q, q, v, **options)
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


def _refusal(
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
        if _enable.is_enabled():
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
    if _enable.is_enabled():
        direct = is_direct((query, key, value, attn_mask))
        reason = _refusal(query, key, value, attn_mask, dropout_p, direct)
        if not reason:
            try:
                out = rapt.scaled_dot_product_attention(
                    *arguments, scale=scale, enable_gqa=enable_gqa
                )
            except (NotImplementedError, TypeError, ValueError):
                # PyTorch either accepts these arguments or raises the error that callers expect.
                reason = "Rapt refuses its arguments; rapt.scaled_dot_product_attention says why"
            else:
                return _as_pytorch_would_return(out, arguments, enable_gqa) if direct else out
        out = _pytorch_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
        _notice(reason)
        return out
    return _pytorch_attention(*arguments, scale=scale, enable_gqa=enable_gqa)


def _copy_of(function: Any) -> Any:
    """The same code under another name.

    The compiler does not look inside the functions of torch.nn.functional that it knows. It would
    not notice that this one now calls Rapt, and its caches would mix up the two.
    """
    copy = types.FunctionType(
        function.__code__.replace(), function.__globals__, argdefs=function.__defaults__
    )
    functools.update_wrapper(copy, function)
    copy.__module__ = __name__
    del copy.__wrapped__  # type: ignore[attr-defined]
    return copy


multi_head_attention_forward = _copy_of(F.multi_head_attention_forward)


# In inference, nn.MultiheadAttention and nn.TransformerEncoderLayer each call one C++ function.
# Turning that fast path off would change results and refuse nested tensors, so the next two
# functions take its place. Both only ever see self-attention with the batch first.


def _takes_fast_path(x: Tensor, heads: int, mask: Tensor | None) -> bool:
    if x.is_nested:
        reason = "Rapt takes nested tensors only with layout=torch.jagged"
    else:
        head = x[..., : x.shape[-1] // heads]
        reason = _refusal(head, head, head, mask, 0.0)
    return not (reason and _notice(reason))


def _self_attention(
    x: Tensor, heads: int, weights: tuple[Tensor, ...], mask: Tensor | None, mask_type: int | None
) -> Tensor:
    if mask is not None:
        # The fast path hides a key wherever its mask is not 0. Type 1 is a (B, S) padding mask.
        mask = without_repeats(mask[:, None, None] if mask_type == 1 else mask) == 0
        mask = mask if mask.dim() == 4 else mask[None, None]
    q, k, v = F.linear(x, *weights[:2]).unflatten(-1, (3, heads, -1)).unbind(-3)
    return F.linear(rapt.attention(q, k, v, mask=mask).flatten(-2), *weights[2:])


def _native_multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, embed_dim: int, heads: int, *rest: Any, **named: Any
) -> tuple[Tensor, Tensor | None]:
    # Only the form in which nn.MultiheadAttention calls it.
    if len(rest) == 8 and query is key is value:
        *weights, mask, need_weights, _, mask_type = rest
        if not need_weights and _takes_fast_path(query, heads, mask):
            return _self_attention(query, heads, tuple(weights), mask, mask_type), None
    return _PYTORCH_FUSED_ATTENTION(query, key, value, embed_dim, heads, *rest, **named)


def _transformer_encoder_layer_fwd(
    x: Tensor, embed_dim: int, heads: int, *rest: Any, **named: Any
) -> Tensor:
    # Only the form in which nn.TransformerEncoderLayer calls it.
    if len(rest) != 17 or not _takes_fast_path(x, heads, rest[15]):
        return _PYTORCH_FUSED_LAYER(x, embed_dim, heads, *rest, **named)
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, up, down, masking = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:]

    def attend(y: Tensor) -> Tensor:
        return _self_attention(y, heads, projections, *masking)

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(y, *up)), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (embed_dim,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (embed_dim,), weight, bias, eps)
    return x


REPLACEMENTS = (
    (F, "scaled_dot_product_attention", scaled_dot_product_attention),
    (F, "multi_head_attention_forward", multi_head_attention_forward),
    (torch, "_native_multi_head_attention", _native_multi_head_attention),
    (torch, "_transformer_encoder_layer_fwd", _transformer_encoder_layer_fwd),
)

# Dynamo and TorchScript each index PyTorch's functions on first use, and must find the originals.
# TorchScript then compiles a replacement as the operator that it stands for.
torch._dynamo.trace_rules.get_torch_obj_rule_map()
for _, _name, _replacement in REPLACEMENTS:
    if hasattr(torch.ops.aten, _name):
        torch.jit._builtins._register_builtin(_replacement, f"aten::{_name}")
