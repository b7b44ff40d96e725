"""FlashAttention 2's functions, on Rapt.

`num_splits` is accepted and not needed, and only `S_dmask` needs the maximum lengths. As there, a
row that sees no key has an LSE of +inf.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt import _lse
from rapt._call import autocast_dtype, draw_dropout_key
from rapt._sdpa import as_number
from rapt._weights import attention_weights
from rapt.compat import _flash

_ROUNDED_TO = 128  # Both lengths in `S_dmask`.


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The keys that share a maximum in `S_dmask`, which here are all of them."""
    return 2**30


@torch.no_grad()
def _s_dmask(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """exp(score - the row's maximum), negated where dropout dropped it."""
    kept = attention_weights(q, k, dtype=torch.float32, **options) > 0
    undropped: dict[str, Any] = options | {"dropout_p": 0.0}
    signed = attention_weights(q, k, dtype=torch.float32, **undropped)
    if signed.numel() > 0:
        signed /= signed.amax(-1, keepdim=True).clamp(min=torch.finfo(signed.dtype).tiny)
    signed = signed.where(kept | (signed == 0), -signed).to(autocast_dtype(q))
    rows, columns = signed.shape[-2:]
    return torch.nn.functional.pad(signed, (0, -columns % _ROUNDED_TO, 0, -rows % _ROUNDED_TO))


def _attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, options: dict[str, Any]) -> Any:
    """The output, or the output, the LSE and an empty tensor in place of the probabilities."""
    if isinstance(options.get("dropout_p"), Tensor):
        options["dropout_p"] = as_number("dropout_p", options["dropout_p"])
    if not return_lse:
        return _flash.attention(q, k, v, **options)
    out, lse = _flash.attention(q, k, v, return_lse=True, **options)
    return out, _lse.with_empty_rows_as(lse, torch.inf), q.new_empty(0)


def _with_probabilities(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], longest: tuple[int, int] = (0, 0)
) -> Any:
    """The output, the LSE and `S_dmask`, which as in the original is empty without dropout."""
    if not options["dropout_p"]:
        return _attend(q, k, v, True, options)
    if options.get("page_table") is not None:
        raise NotImplementedError("block_table is given, but paged keys have no probabilities")
    if "dropout_key" not in options:
        options["dropout_key"] = draw_dropout_key(q)
    out, lse, _ = _attend(q, k, v, True, options)
    for side, length in zip("qk", longest, strict=True):
        if options.get(f"cu_seqlens_{side}") is not None:
            options[f"max_seqlen_{side}"] = as_number(f"max_seqlen_{side}", length)
    return out, lse, _s_dmask(q, k, options)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (B, Sq, H, D); k and v are (B, Sk, Hk, D)."""
    options = _flash.options(softmax_scale, causal, window_size, softcap, deterministic)
    options["dropout_p"], options["alibi_slopes"] = dropout_p, alibi_slopes
    if return_attn_probs:
        return _with_probabilities(q, k, v, options)
    return _attend(q, k, v, False, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is (T, H, D); k and v are (Tk, Hk, D), or (pool, page size, Hk, D) with `block_table`."""
    options = _flash.options(softmax_scale, causal, window_size, softcap, deterministic)
    options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
    if block_table is not None:
        keys = _flash.Keys(k, v, offsets=cu_seqlens_k, page_table=block_table)
        options |= keys.keywords(q, cu_seqlens_q, None)
    options["dropout_p"], options["alibi_slopes"] = dropout_p, alibi_slopes
    if return_attn_probs:
        return _with_probabilities(q, k, v, options, (max_seqlen_q, max_seqlen_k))
    return _attend(q, k, v, False, options)


def _with_usual_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Shows the options of `flash_attn_func` in a signature, in place of its *args and **kwargs."""
    signature = inspect.signature(function)
    *own, _args, _kwargs = signature.parameters.values()
    _q, _k, _v, *options = inspect.signature(flash_attn_func).parameters.values()
    vars(function)["__signature__"] = signature.replace(parameters=own + options)
    return function


@_with_usual_options
def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """qkv is (B, S, 3, H, D)."""
    q, k, v = _flash.unpack("qkv", qkv, 3, rank=5)
    return flash_attn_func(q, k, v, *args, **kwargs)


@_with_usual_options
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is (B, Sk, 2, Hk, D)."""
    k, v = _flash.unpack("kv", kv, 2, rank=5)
    return flash_attn_func(q, k, v, *args, **kwargs)


@_with_usual_options
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """qkv is (T, 3, H, D)."""
    q, k, v = _flash.unpack("qkv", qkv, 3, rank=4)
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


@_with_usual_options
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """kv is (Tk, 2, Hk, D)."""
    k, v = _flash.unpack("kv", kv, 2, rank=4)
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


@_flash.without_gradients
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any new k and v into the caches at `cache_seqlens`, and attends. It has no gradient.

    The caches are (B, capacity, Hk, D), or (pool, page size, Hk, D) with `block_table`.
    """
    options = _flash.options(softmax_scale, causal, window_size, softcap)
    batch = q.shape[0]
    lengths = _flash.lengths_of(cache_seqlens, batch, q)
    keys = _flash.Keys(k_cache, v_cache, lengths, page_table=block_table)
    keys.select(batch, cache_batch_idx)
    q = _flash.append(
        *(keys, q, k, v),
        queries_advance=_flash.is_local(options),
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=bool(rotary_interleaved),
    )
    if cache_leftpad is not None:
        keys.skip(cache_leftpad)
    options |= keys.keywords(q, None, None) | {"alibi_slopes": alibi_slopes}
    results = _attend(q, keys.k, keys.v, return_softmax_lse, options)
    return results[:2] if return_softmax_lse else results


# The passes on their own, for code that merges blocks of keys itself. The dense forms are the
# varlen ones without offsets.


@_flash.without_gradients
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE, `S_dmask`, and the `rng_state` to give to the backward pass."""
    key = draw_dropout_key(q) if dropout_p else q.new_empty(1, dtype=torch.int64)
    keys = _flash.Keys(k, v, seqused_k, cu_seqlens_k, block_table)
    if leftpad_k is not None:
        keys.skip(leftpad_k)
    options = _flash.options(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options |= keys.keywords(q, cu_seqlens_q, None)
    options |= {"alibi_slopes": alibi_slopes, "dropout_p": dropout_p, "dropout_key": key}
    if return_softmax:
        longest = (max_seqlen_q, max_seqlen_k)
        out, lse, s_dmask = _with_probabilities(q, keys.k, keys.v, options, longest)
    else:
        out, lse, s_dmask = _attend(q, keys.k, keys.v, True, options)
    return out, lse, s_dmask, key.expand(2)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scores = (softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    return _flash_attn_varlen_forward(q, k, v, None, None, 0, 0, dropout_p, *scores, return_softmax)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """Writes dq, dk and dv. `out` and `softmax_lse` may be merged over several blocks of keys."""
    if dropout_p and rng_state is None:
        raise ValueError(f"rng_state is None, but dropout_p is {dropout_p} and needs forward's")
    window_size = (window_size_left, window_size_right)
    _flash.backward_into(
        (dq, dk, dv),
        *(dout, q, k, v, out, _lse.with_empty_rows_as(softmax_lse, -torch.inf)),
        **_flash.options(softmax_scale, causal, window_size, softcap, deterministic),
        alibi_slopes=None if alibi_slopes is None else alibi_slopes.detach(),
        dropout_p=as_number("dropout_p", dropout_p),
        dropout_key=None if rng_state is None else rng_state[:1],
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
    )


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    tensors = (dout, q, k, v, out, softmax_lse, dq, dk, dv)
    scores = (softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    _flash_attn_varlen_backward(
        *tensors, None, None, 0, 0, dropout_p, *scores, deterministic, rng_state
    )


# The original's names for the same passes as PyTorch operators. These compile as they are.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
