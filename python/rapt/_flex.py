"""`flex_attention`, with the signature of PyTorch's and the meaning that it has when compiled."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _composite
from rapt._attention import attention
from rapt._block_mask import is_block_mask, packed_for
from rapt._call import autocast, check_tensors
from rapt._mask_build import is_noop
from rapt._memory_order import BHSD, BSHD, copy_in_order, order_like
from rapt._trace import Trace

_BACKENDS = ("AUTO", "TRITON", "TRITON_DECODE", "FLASH", "FLYDSL")
# The keys of `kernel_options` that leave the meaning of a call alone. Others, such as SM_SCALE,
# overwrite what PyTorch has derived from the arguments.
_HINTS = frozenset(
    (
        *("BACKEND", "FORCE_USE_FLEX_ATTENTION", "SPLIT_KV", "USE_TMA", "WRITE_DQ"),
        *("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"),
        *("num_warps", "num_stages", "num_consumer_groups", "num_buffers_warp_spec"),
        *("kpack", "matrix_instr_nonkdim", "waves_per_eu", "NUM_XCCS"),
        # They allow less precision, or promise something about the inputs.
        *("PRESCALE_QK", "FLOAT32_PRECISION", "FLYDSL_DQ_ACCUM_FP32"),
        *("ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS", "IS_DIVISIBLE"),
    )
)
_WHOLE = 2**30  # The block size of the mask that PyTorch makes for a call without one.


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's `flex_attention`, fused without `torch.compile`, and with backward on the CPU too.

    Args:
        query: (B, H, Sq, D). float64 runs as the plain formula, in quadratic memory.
        key: (B, Hk, Sk, D). B may be 1 if `block_mask` has the queries' batch size.
        value: (B, Hk, Sk, Dv).
        score_mod: A function of (score, b, h, q, kv) that gives the new score.
        block_mask: A `BlockMask`, Rapt's or PyTorch's, with the lengths of the call. Its lists and
            its `mask_mod` must both allow a score.
        scale: By default 1 / sqrt(D).
        enable_gqa: Allows Hk to be any divisor of H.
        return_lse: Return (output, lse). PyTorch has deprecated it for `return_aux`.
        kernel_options: Hints for PyTorch's kernels, which have no effect. Any other key raises.
        return_aux: PyTorch's `AuxRequest`, to return (output, AuxOutput).

    Returns:
        The output, (B, H, Sq, Dv) in the memory order of `query`, alone or as above.
    """
    block_mask = checked_mask(query, key, value, block_mask, enable_gqa)
    check_options(return_lse, kernel_options, return_aux)
    options = {"score_mod": score_mod, "mask": block_mask, "scale": scale}
    return attend(*as_inputs(query, key, value), return_lse, return_aux, options)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    return_lse: bool,
    return_aux: Any,
    options: dict[str, Any],
) -> Any:
    """A checked call. The options are those of `attention`."""
    if return_lse and not is_dynamo_compiling():
        message = "return_lse is deprecated. Please use return_aux=AuxRequest(lse=True) instead"
        warnings.warn(message, FutureWarning, stacklevel=3)
    wants_lse = bool(return_lse if return_aux is None else return_aux.lse)
    wants_max = return_aux is not None and bool(return_aux.max_scores)

    order = order_like(query)
    if query.dtype == torch.float64:
        plain = torch.compiler.disable(_plain) if is_dynamo_compiling() else _plain
        out, *per_row = plain(query, key, value, wants_lse, wants_max, **options)
    else:
        inputs = [x.transpose(1, 2) if order == BSHD else x for x in (query, key, value)]
        results = attention(
            *inputs,
            layout="bshd" if order == BSHD else "bhsd",
            return_lse=wants_lse,
            return_max_scores=wants_max,
            **options,
        )
        out, *per_row = results if wants_lse or wants_max else (results,)
        out = out.transpose(1, 2) if order == BSHD else out
    if order not in (BHSD, BSHD) or query.dtype == torch.float64:
        out = copy_in_order(out, order)
    if out.dtype != query.dtype:  # fp8 queries.
        out = out.to(query.dtype)

    if return_aux is None:
        return (out, per_row[0]) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # It imports the compiler.

    return out, AuxOutput(per_row[0] if wants_lse else None, per_row[-1] if wants_max else None)


def checked_mask(query: Tensor, key: Tensor, value: Tensor, mask: Any, enable_gqa: bool) -> Any:
    """The mask, or None if it masks nothing. The errors are of the types that PyTorch raises."""
    names, tensors = ("query", "key", "value"), (query, key, value)
    check_tensors(tensors, names)
    for name, x in zip(names, tensors, strict=True):
        if x.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor, but must be a dense one")
        if x.dim() != 4:
            kind = ValueError if x.dim() < 2 else NotImplementedError
            raise kind(f"{name} has {x.dim()} axes, but must be (batch, heads, length, head size)")
    (batch, heads, queries, _), (key_batch, key_heads, keys, _) = query.shape, key.shape
    if not enable_gqa and heads != key_heads:
        raise ValueError(
            f"query has {heads} heads and key {key_heads}, which needs enable_gqa=True"
        )
    if mask is not None and not is_block_mask(mask):
        raise TypeError(f"block_mask must be a BlockMask, but is of type {type(mask).__name__}")
    if batch != key_batch and (key_batch != 1 or mask is None or mask.shape[0] != batch):
        raise ValueError(
            f"key has a batch of {key_batch}, but needs that of query, {batch}, or else a batch "
            "of 1 and a block_mask with the batch of query"
        )
    if mask is None or (
        mask.BLOCK_SIZE[0] == mask.BLOCK_SIZE[1] == _WHOLE and is_noop(mask.mask_mod)
    ):
        return None
    if mask.seq_lengths[0] != queries or mask.seq_lengths[1] != keys:
        raise ValueError(
            f"block_mask was created for the lengths {tuple(mask.seq_lengths)}, but the call has "
            f"{(queries, keys)}. Create another, or crop it with block_mask._adjust"
        )
    return mask


def check_options(return_lse: bool, kernel_options: Any, return_aux: Any) -> None:
    if return_lse and return_aux is not None:
        raise ValueError(
            "return_lse and return_aux were both given; use AuxRequest(lse=True) alone"
        )
    for name in kernel_options or ():
        if (name[4:] if name[:4] in ("fwd_", "bwd_") else name) not in _HINTS:
            raise ValueError(f"kernel_options has {name!r}, which is not known to be only a hint")
    if kernel_options is None or "BACKEND" not in kernel_options:
        return
    if kernel_options.get("FORCE_USE_FLEX_ATTENTION"):
        raise RuntimeError("kernel_options may not have both BACKEND and FORCE_USE_FLEX_ATTENTION")
    if kernel_options["BACKEND"] not in _BACKENDS:
        raise ValueError(
            f"kernel_options has the BACKEND {kernel_options['BACKEND']!r}, but it must be one of "
            f"{_BACKENDS}"
        )


def as_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """After autocast, with keys and values of the queries' batch and of a type that Rapt reads."""
    query, key, value = autocast(query), autocast(key), autocast(value)
    is_fp8_cache = key.dtype == value.dtype == torch.float8_e4m3fn and query.dtype.itemsize == 2
    if not is_fp8_cache and not query.dtype == key.dtype == value.dtype:
        if any(
            x.dtype != query.dtype and x.dtype.itemsize >= query.dtype.itemsize
            for x in (key, value)
        ):
            raise TypeError(
                f"key and value have the dtypes {key.dtype} and {value.dtype}, but need that of "
                f"query, {query.dtype}, or a narrower one"
            )
        key, value = key.to(query.dtype), value.to(query.dtype)
    if key.shape[0] != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    return query, key, value


def _plain(
    q: Tensor, k: Tensor, v: Tensor, wants_lse: bool, wants_max: bool, **options: Any
) -> list[Tensor]:
    """For float64, in which the function then runs too."""
    if k.shape[-1] != q.shape[-1] or v.shape[:3] != k.shape[:3] or q.shape[1] % k.shape[1]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"query, key and value have the shapes {shapes}, which do not fit")
    if options["mask"] is not None:
        packed = packed_for(options["mask"], q, "bhsd", None)
        options["mask"] = _composite.unpacked(packed.bits, packed.shape, packed.sparse)
    if options["score_mod"] is not None:
        trace = Trace(options["score_mod"], q.device)
        options |= {"score_mod": trace.code, "score_numbers": trace.numbers}
        for i, (captured, table) in enumerate(zip(trace.captured, trace.tensors, strict=True)):
            is_wide = captured.dtype == torch.float64
            options[f"score_tensor{i}"] = captured.to(table.device) if is_wide else table
    out, lse, *maxima = _composite.attention(
        q, k, v, layout="bhsd", return_max_scores=wants_max, **options
    )
    return [out, *([lse] if wants_lse else []), *maxima]
