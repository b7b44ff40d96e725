"""PyTorch's scaled_dot_product_attention, expressed as a call of Rapt's attention."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _composite, _core, _ops, _private
from rapt._attention import attention
from rapt._call import Flat, Options, autocast, draw_dropout_key, is_deterministic
from rapt._dtensor import is_dtensor
from rapt._memory_order import BHSD, BSHD, Order, copy_in_order, order_like
from rapt._operation import is_eager
from rapt._private import is_autocasting, is_transformed

_FEW_KEYS = 256
_SMALL_CALL = 2**29  # Scores times the head size: a few microseconds on a GPU.

# PyTorch's positional arguments: query, key, value, attn_mask, dropout_p and is_causal.
Arguments = tuple[Any, ...]
# Those of `rapt.attention` with layout="bhsd": q, k, v, mask, bias, dropout_p, causal and q_offset.
Translated = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float, bool, int]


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
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments and meaning.

    float64 runs as the plain formula, in quadratic memory. Bad arguments raise ValueError or
    TypeError.
    """
    if type(scale) is Tensor or type(dropout_p) is Tensor:
        scale, dropout_p = as_number("scale", scale), as_number("dropout_p", dropout_p)
    if (
        attn_mask is None
        and not is_dynamo_compiling()
        and not is_autocasting()
        and _core.regular_order(query, key, value, enable_gqa) is not None
    ):
        call = (query, key, value, None, None, dropout_p, is_causal, 0)
        return fused(call, scale, order_like(query))
    return attend((query, key, value, attn_mask, dropout_p, is_causal), scale, enable_gqa, None)


def attend(arguments: Arguments, scale: float | None, gqa: bool, order: Order | None) -> Tensor:
    """The output has the memory order `order`, or by default the query's, as that of PyTorch's
    fused kernels does. The caller's next permutation then needs no copy, and allows `view`."""
    query, key, value = arguments[:3]
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        found = ", ".join(type(x).__name__ for x in (query, key, value))
        raise TypeError(f"query, key and value must be tensors, but are of types {found}")
    if query.is_nested or key.is_nested or value.is_nested:
        return _jagged(arguments, scale)

    call, out_shape = translate(arguments, gqa)
    query, _, value = call[:3]
    if order is None and out_shape is None:
        order = order_like(query)
    elif order is None:
        order = BSHD if query.stride(-3) < query.stride(-2) else BHSD
    if query.dtype == torch.float64 or query.numel() == 0 or value.shape[-1] == 0:
        out = _plain(call, scale)
        out = copy_in_order(out, order) if out_shape is None else out
    else:
        out = fused(call, scale, order)
    return out if out_shape is None else out.reshape(out_shape)


def as_number(name: str, value: Any) -> Any:
    """PyTorch's bindings take a tensor of one element for a number."""
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise TypeError(f"{name} must be a number, but is a tensor of shape {tuple(value.shape)}")
    if value.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{name} requires a gradient, but is read as a number and would get none")
    return value.item()


def translate(arguments: Arguments, enable_gqa: bool) -> tuple[Translated, tuple[int, ...] | None]:
    """A dense call in Rapt's terms, and the output's shape if the inputs had to be broadcast."""
    query, key, value, attn_mask, dropout_p, is_causal = arguments
    q_offset = 0
    if is_causal_bias(attn_mask):
        q_offset = _causal_bias_offset(attn_mask, query, key, is_causal)
        attn_mask, is_causal = None, True
    if is_autocasting():
        query, key, value, attn_mask = (autocast(x) for x in (query, key, value, attn_mask))

    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    out_shape = None
    if not (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        query, key, value, out_shape = _broadcast(query, key, value, enable_gqa)

    mask = bias = None
    if attn_mask is not None:
        attn_mask = _fit_mask(attn_mask, query, (*(out_shape or q_shape)[:-1], k_shape[-2]))
        if attn_mask.dtype == torch.bool:
            mask = attn_mask
        else:
            mask, bias = visible_in(attn_mask, query), attn_mask
    return (query, key, value, mask, bias, dropout_p, is_causal, q_offset), out_shape


_LATER_OPTIONS = (None,) * len(Options._fields[Options._fields.index("origin") :])


def options_of(call: Translated, scale: float | None, order: Order, packed_shape: Any) -> Flat:
    """`Options` of rapt._call, by position since that is fastest."""
    # fmt: off
    return ("bhsd", order != BHSD, call[6], None, None, call[7], scale, None, call[5],
            is_deterministic(), packed_shape, *_LATER_OPTIONS)
    # fmt: on


def fused(call: Translated, scale: float | None, order: Order) -> Tensor:
    """Runs the call on Rapt's kernels."""
    query, key, value, mask, bias, dropout_p, _, _ = call
    dropout_key = draw_dropout_key(query) if dropout_p else None
    packed_shape = None
    if mask is not None and may_train(query, key, value, bias):
        mask, packed_shape = _kept_for_backward(mask, query)
    tensors = (query, key, value, bias, None, None, mask, None, dropout_key)  # As `Tensors`.
    out = _ops.forward(tensors, options_of(call, scale, order, packed_shape), False)[0]
    return out if order in (BHSD, BSHD) else copy_in_order(out, order)


def may_train(*tensors: Tensor | None) -> bool:
    """Whether a backward pass may follow. A batched tensor does not say if it needs a gradient."""
    if not torch.is_grad_enabled():
        return False
    for x in tensors:
        if x is not None and x.requires_grad:
            return True
    return is_transformed()


def _kept_for_backward(mask: Tensor, query: Tensor) -> tuple[Tensor, tuple[int, ...] | None]:
    """What backward reads in place of a boolean mask, and the mask's shape if that is packed.

    PyTorch saves a float copy, so a program may refill its mask, or have made it under
    inference_mode. The bits are a sixteenth of that or less, and both passes need them anyway.
    """
    if is_transformed() or is_dtensor(query):
        # Given a packed mask, vmap would make a call for each sample, and no rank could split it.
        return without_repeats(mask).clone(), None
    # An exported program must be right for any strides. torch.compile checks them on every call.
    is_guarded = is_dynamo_compiling() and not torch.compiler.is_exporting()
    if not all(mask.stride()) and (is_guarded or is_eager((mask,))):
        mask = without_repeats(mask)
    return _ops.PACK_MASK.call((mask,)), tuple(mask.shape)


def is_causal_bias(mask: Any) -> bool:
    # Importing that module would import the compiler, and until then no such object exists.
    return (
        mask is not None
        and type(mask) is not Tensor
        and "torch.nn.attention.bias" in sys.modules
        and isinstance(mask, torch.nn.attention.bias.CausalBias)
    )


def _causal_bias_offset(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> int:
    if is_causal:
        raise ValueError("is_causal must be False when attn_mask is a causal bias object")
    rows, columns = bias.seq_len_q, bias.seq_len_kv
    if bias.variant == torch.nn.attention.bias.CausalVariant.UPPER_LEFT or rows == columns:
        return 0
    if (rows, columns) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is a causal bias for {rows} queries and {columns} keys, "
            f"but there are {query.shape[-2]} and {key.shape[-2]}"
        )
    return columns - rows


def with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() >= rank else x[(None,) * (rank - x.dim())]


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """The inputs with the same one or two batch axes, and the shape that the result must have."""
    shapes = [query.shape, key.shape, value.shape]
    ranks = [len(shape) for shape in shapes]
    if min(ranks) < 2:
        raise ValueError(f"query, key and value need at least 2 axes, but have shapes {shapes}")
    query, key, value = (with_rank(x, max(4, *ranks)) for x in (query, key, value))

    # An axis of size 1 gives way to any other size.
    leading = [1] * (query.dim() - 2)
    for x in (query, key, value):
        for axis, size in enumerate(x.shape[:-2]):
            grouped = enable_gqa and x is not query and axis == len(leading) - 1
            if size == 1 or (grouped and size > 0 and query.shape[-3] % size == 0):
                continue
            if grouped or (leading[axis] != 1 and leading[axis] != size):
                raise ValueError(
                    f"query, key and value have shapes {shapes}, whose leading axes must "
                    "broadcast; with enable_gqa=True, the heads of key and value must divide "
                    "those of query"
                )
            leading[axis] = size
    *batch, heads = leading

    def with_heads(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] != 1 and x.shape[-3] != count:
            x = x.repeat_interleave(count // x.shape[-3], -3)
        x = x.expand(*batch, count, *x.shape[-2:])
        return x.flatten(0, -5) if x.dim() > 5 else x

    kv_heads = key.shape[-3] if key.shape[-3] == value.shape[-3] else heads
    out_shape = (*leading, query.shape[-2], value.shape[-1])[-max(ranks) :]
    key, value = with_heads(key, kv_heads), with_heads(value, kv_heads)
    return with_heads(query, heads), key, value, out_shape


def without_repeats(mask: Tensor) -> Tensor:
    """Undoes `expand`, ahead of a step that would write out every repeat."""
    strides = mask.stride()
    if mask.requires_grad or all(strides):
        return mask
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]


def _fit_mask(mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Gives `mask`, which must broadcast to `scores`, the batch axes that `query` now has."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, but is of type {type(mask).__name__}")
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(
            f"attn_mask has dtype {mask.dtype}, but must be bool, float32 or query's {query.dtype}"
        )
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}, which must broadcast to the scores, {scores}"
        )
    mask = with_rank(mask, max(len(scores), 4))
    if mask.dim() <= 5:
        return mask
    mask = without_repeats(mask)
    if math.prod(mask.shape[:-4]) != 1:
        mask = mask.expand(*scores[:-4], *mask.shape[-4:])
    return mask.flatten(0, -5)


def _is_small_on_a_gpu(query: Tensor, keys: int) -> bool:
    """Whether the call takes less time than two more launches would.

    The answer depends on the batch, as a deterministic call's kernel must not.
    """
    if not query.is_cuda or is_deterministic():
        return False
    *matrices, rows, columns = query.shape
    # One CTA may have to go through all the keys, unless the queries are few.
    if keys > 4096 and rows > 4:
        return False
    return math.prod(matrices) * max(rows, 64) * keys * columns <= _SMALL_CALL


def visible_in(bias: Tensor, query: Tensor) -> Tensor | None:
    """Where a float mask is not -inf, so that its empty tiles are skipped.

    None where finding that out would cost more than it could gain: for a bias that is learned or
    that differs between heads, for a few keys, and for a small call.
    """
    if bias.requires_grad:
        return None
    # A traced program must be right for other strides and lengths than those it was traced with.
    # Autograd saves the result, so a mode that only watches must not change it: not `is_direct`.
    if is_eager((bias,)):
        if bias.shape[-1] <= _FEW_KEYS or _is_small_on_a_gpu(query, bias.shape[-1]):
            return None
        bias = without_repeats(bias)
    elif not all(bias.stride()):
        return None
    return bias != -math.inf if bias.shape[-3] == 1 else None


def _plain(call: Translated, scale: float | None) -> Tensor:
    """For float64, and for heads of size 0 or results without elements."""
    query, key, value, mask, bias, dropout_p, is_causal, q_offset = call
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"query, key and value must have one dtype, "
            f"but have {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if key.shape[-1] != query.shape[-1] or value.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"key has shape {tuple(key.shape)}, but needs query's head size, {query.shape[-1]}, "
            f"and value's length, {value.shape[-2]}"
        )
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be from 0 to 1")
    if query.shape[-3] == 0:
        return query @ key.mT @ value
    out, _ = _composite.attention(
        query,
        key,
        value,
        layout="bhsd",
        causal=is_causal,
        q_offset=q_offset,
        scale=scale if query.shape[-1] else 1.0,
        mask=mask,
        bias=bias,
        dropout_p=dropout_p,
    )
    return out.to(torch.bfloat16 if query.dtype == torch.float8_e4m3fn else query.dtype)


def _after_zero(values: Tensor | None) -> Tensor | None:
    """A nested tensor's offsets may start anywhere, and those of a varlen batch start at 0. So the
    rows before the first sequence become one more."""
    return None if values is None else torch.nn.functional.pad(values, (1, 0))


def _jagged(arguments: Arguments, scale: float | None) -> Tensor:
    """(B, H, ragged, D) or (B, ragged, D) nested tensors are varlen batches under another name."""
    query, key, value, mask, dropout_p, is_causal = arguments
    inputs = (query, key, value)
    if not all(x.is_nested for x in inputs):
        raise ValueError("if one of query, key and value is a nested tensor, all must be")
    if mask is not None:
        raise ValueError("attn_mask must be None for nested tensors")
    if any(x.layout != torch.jagged for x in inputs):
        raise NotImplementedError("nested tensors must have layout=torch.jagged")
    rank = query.dim()
    misfits = (x.dim() != rank or _private.ragged_axis(x) != rank - 2 for x in inputs)
    if rank not in (3, 4) or any(misfits):
        raise NotImplementedError(
            "nested query, key and value must be (B, H, ragged, D) or (B, ragged, D), "
            f"but have shapes {[x.shape for x in inputs]}"
        )

    q, k, v = (x.transpose(1, 2).values() if rank == 4 else x.values()[:, None] for x in inputs)
    options: dict[str, Any] = {
        "causal": is_causal,
        "q_offset": 0,
        "scale": scale,
        "dropout_p": dropout_p,
        "cu_seqlens_q": _after_zero(query.offsets()),
        "cu_seqlens_k": _after_zero(key.offsets()),
        "seqlens_q": _after_zero(query.lengths()),
        "seqlens_k": _after_zero(key.lengths()),
    }
    if q.dtype == torch.float64:
        out = _composite.attention(q, k, v, **options)[0]
    else:
        out = attention(q, k, v, **options)
    nested = torch.nested.nested_tensor_from_jagged(
        out if rank == 4 else out[:, 0],
        query.offsets(),
        query.lengths(),
        **_private.known_lengths(query),
    )
    return nested.transpose(1, 2) if rank == 4 else nested
