"""The public attention functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _core, _lse, _ops, _out, _residual
from rapt._block_mask import BlockMask, is_block_mask, packed_as_declared, packed_for
from rapt._call import (
    TENSOR_COUNT,
    Flat,
    Options,
    PackedMask,
    Tensors,
    autocast,
    check_tensors,
    draw_dropout_key,
    is_autocasting,
    is_deterministic,
)
from rapt._trace import IDENTITY, Program, Trace

Window = tuple[int | None, int | None]
Declared = TypeVar("Declared", bound=Callable[..., Any])


def _attend(
    q: Tensor, k: Tensor, v: Any = None, *, return_lse: bool = False, out: Any = None, **given: Any
) -> Any:
    if given.get("dropout_p") and given.get("dropout_key") is None and isinstance(q, Tensor):
        given["dropout_key"] = draw_dropout_key(q)
    tensors, options = _arrange(q, k, v, given)
    # Only gradients need it, which a cache that is paged or in fp8 rules out.
    keeps_residual = (
        return_lse
        and given.get("page_table") is None
        and getattr(k, "dtype", None) in _residual.TYPES
    )
    options = _keeping_residual(options) if keeps_residual else options
    if out is None:
        results = _ops.forward(tensors, options, return_lse)
    else:
        results = _out.forward_into(out, tensors, options, return_lse)
    out = _residual.carrying(results[0], results[-2]) if keeps_residual else results[0]
    if given.get("return_max_scores"):
        lse = (_lse.rounded(results[1]),) if return_lse else ()
        return out, *lse, results[-1].detach()
    return (out, _lse.rounded(results[1])) if return_lse else out


def _runs_as_attend(declaration: Declared) -> Declared:
    """`_attend` with this signature and docstring, so that a call pays only for what it passes."""
    return cast(Declared, functools.wraps(declaration)(_attend))


@_runs_as_attend
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    layout: str = "bshd",
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    mask: Tensor | PackedMask | BlockMask | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_key: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    descale: Sequence[Tensor | None] | None = None,
    key_indices: Tensor | None = None,
    index_block: int = 1,
    value_dim: int | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    return_max_scores: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Fused attention. Every option combines with every other, forward and backward.

    A score is scale * q.k, then capped, then biased, then given to `score_mod`; hidden keys are
    left out of the softmax, and dropout comes last. A row that sees no key gives zeros. "..." is
    one or two batch axes. Paged and fp8 inputs have no backward pass.

    Args:
        q: (..., Sq, H, D), with any strides: float16, bfloat16, float32 or float8_e4m3fn.
        k: (..., Sk, Hk, D), where Hk divides H. It has q's type, or is fp8 under a 16-bit q.
        v: (..., Sk, Hk, Dv), or None with `value_dim`.
        layout: "bshd", or "bhsd" if heads come before the sequence in q, k, v and the output.
        causal: Hide the keys after each query's position.
        window: (left, right): a query at position c sees keys c - left to c + right. None leaves
            a side open.
        q_offset: Query i sits at key position i + q_offset: an int, or a tensor with one for each
            sequence. By default the last query sits at the last key; 0 aligns the first ones.
        scale: By default 1 / sqrt(D).
        mask: Boolean (..., H, Sq, Sk) with any axis 1, where True attends; the result of
            `pack_mask`; or a `BlockMask`, Rapt's or PyTorch's.
        bias: One or two float tensors, shaped like a mask, that are added to the scores.
        alibi_slopes: (H) or (..., H). Adds -slope * |position - key index| to the scores.
        softcap: Replaces a score s by softcap * tanh(s / softcap).
        score_mod: A function of (score, b, h, q, kv) that gives the new score, as in FlexAttention.
            The tensors that it captures get gradients.
        sinks: (H): one more logit in each row's denominator.
        dropout_p: Applies whenever it is not 0.
        dropout_key: One int64 that fixes the pattern. By default PyTorch's generator draws it.
        cu_seqlens_q: The n + 1 offsets of n sequences packed into a q of (T, H, D).
        cu_seqlens_k: The same for k and v.
        seqlens_q: The queries in use in each sequence. The others get zero output and gradient.
        seqlens_k: The keys in use in each sequence.
        page_table: (..., pages): the pages that hold each sequence's keys, in order. In either
            layout, k and v are then (pool, page size, Hk, D).
        descale: With fp8 keys, what (q, k, v) are multiplied by. Each is None, or a float32
            tensor that broadcasts to (..., Hk).
        key_indices: The keys that each query attends to: int32 or int64, (..., Sq, Hk or 1, n) in
            either layout, or (T, Hk or 1, n). Entries count from the start of the query's sequence.
            A negative one is skipped, a repeated one counts each time, and one past the end is a
            bad length.
        index_block: Entry e chooses this many keys, from e * index_block on.
        value_dim: In place of `v`: the values are this many first channels of k.
        deterministic: The same bits on every run, whatever else is in the batch. By default it
            follows `torch.use_deterministic_algorithms`.
        return_lse: Also return the log-sum-exp of each row: float32 (..., H, Sq), or (H, T).
        return_max_scores: Also return each row's greatest visible score, or -inf, shaped like the
            LSE. Sinks do not count.
        out: A tensor to write the output to, with any strides and memory of its own. The call then
            has no gradient.

    Returns:
        The output, shaped like q with head size Dv, or a tuple in the order (output, lse,
        max_scores). The first two are differentiable. fp8 queries give a bfloat16 output.
    """


# A keyword of `attention` goes to the item of its name in the call's tensors and options, with
# these exceptions. The keywords in `_COMPOUND` may fill further items, as `_place` says.
_SLOTS = {name: slot for slot, name in enumerate(Tensors._fields + Options._fields)}
_SLOTS |= {
    "window": _SLOTS["window_left"],
    "descale": _SLOTS["q_descale"],
    "value_dim": _SLOTS["v"],
}
_COMPOUND = frozenset(("window", "q_offset", "bias", "mask", "descale", "score_mod", "value_dim"))
_DECLARED = attention.__wrapped__.__kwdefaults__  # type: ignore[attr-defined]
_KEYWORD_SLOTS = {name: _SLOTS[name] for name in _DECLARED if name not in ("return_lse", "out")}
_DEFAULTS = tuple(map((_DECLARED | {"swap_strides": False}).get, Tensors._fields + Options._fields))
_DETERMINISTIC, _KEY_INDICES = _SLOTS["deterministic"], _SLOTS["key_indices"]
_VALUES_ARE_KEYS = _SLOTS["values_are_keys"]


def _keeping_residual(options: Flat) -> Flat:
    slot = _SLOTS["keeps_residual"] - TENSOR_COUNT
    return (*options[:slot], True, *options[slot + 1 :])


def _trace(function: Any, device: torch.device) -> Program | Trace:
    if isinstance(function, Program):
        return function
    if not is_dynamo_compiling():
        return Trace(function, device)
    from rapt import _trace_compiled

    program = _trace_compiled.try_trace(function, device, False)
    if isinstance(program, str):
        return _trace_compiled.outside_graph(program, Trace, function, device)
    return program


def _values_in(k: Any, v: Any, value_dim: Any) -> Tensor:
    check_tensors((k,), ("k",))
    if v is not None and v is not k:
        raise ValueError("value_dim is given, but so is v; pass v=None to take the values from k")
    if isinstance(value_dim, bool) or not isinstance(value_dim, int | torch.SymInt):
        raise TypeError(f"value_dim must be an int, but is of type {type(value_dim).__name__}")
    if k.dim() == 0 or not 1 <= value_dim <= k.shape[-1]:
        raise ValueError(
            f"value_dim is {value_dim}, but must be from 1 to the head size of k, which has shape "
            f"{tuple(k.shape)}"
        )
    return k[..., :value_dim]


def _place(call: list[Any], slot: int, name: str, value: Any) -> None:
    if name == "window":
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise TypeError(f"window must be a pair (left, right), but is {value!r}")
        call[slot], call[slot + 1] = value
    elif name == "descale":
        if not isinstance(value, (tuple, list)) or len(value) != 3:
            raise TypeError(f"descale must be a triple (q, k, v), but is {value!r}")
        call[slot], call[slot + 1], call[slot + 2] = value
    elif name == "bias" and isinstance(value, (tuple, list)):
        if len(value) != 2:
            raise ValueError(f"bias must be a tensor or a pair of them, but has {len(value)} items")
        call[slot], call[slot + 1] = value
    elif name == "mask" and isinstance(value, PackedMask):
        call[slot], call[_SLOTS["packed_mask_shape"]] = value.bits, value.shape
        call[_SLOTS["sparse_mask"]] = value.sparse
    elif name == "score_mod":
        check_tensors((call[0],), ("q",))
        found = _trace(value, call[0].device)
        if found.code != IDENTITY:
            first = _SLOTS["score_tensor0"]
            call[first : first + len(found.tensors)] = found.tensors
            call[slot], call[_SLOTS["score_numbers"]] = found.code, found.numbers
    elif name == "value_dim":
        call[slot] = _values_in(call[1], call[slot], value)
    elif name == "q_offset" and isinstance(value, Tensor):
        call[_SLOTS["q_offsets"]] = value
    else:
        call[slot] = value


def _arrange(q: Tensor, k: Tensor, v: Any, given: dict[str, Any]) -> tuple[Flat, Flat]:
    call = [*_DEFAULTS]
    if is_autocasting():
        q, cast_k = autocast(q), autocast(k)
        k, v = cast_k, cast_k if v is k else autocast(v)
    call[0], call[1], call[2] = q, k, v
    mask = given.get("mask")
    if mask is not None and not isinstance(mask, Tensor) and is_block_mask(mask):
        given["mask"] = packed_for(mask, q, given.get("layout", "bshd"), given.get("cu_seqlens_q"))
    for name in given:
        if name not in _KEYWORD_SLOTS:
            raise TypeError(f"{name} is not an option of attention")
        if name not in _COMPOUND:
            call[_KEYWORD_SLOTS[name]] = given[name]
        elif given[name] is not None:
            _place(call, _KEYWORD_SLOTS[name], name, given[name])
    if call[_KEY_INDICES] is not None and (v is None or v is k):
        call[_VALUES_ARE_KEYS] = True
    if call[_DETERMINISTIC] is None:
        call[_DETERMINISTIC] = is_deterministic()
    flat = tuple(call)
    return flat[:TENSOR_COUNT], flat[TENSOR_COUNT:]


def flatten(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    origin: tuple[int, int, int, int] | None = None,
    **given: Any,
) -> tuple[Flat, Flat]:
    """The two tuples of a call, from any keywords of `attention`.

    `origin` places a shard in the dropout pattern: its first sequence, head, row and column.
    """
    given.pop("return_lse", None)
    tensors, options = _arrange(q, k, v, given)
    return tensors, options if origin is None else tuple(Options(*options)._replace(origin=origin))


def _rounded_into_dlse(
    out: Tensor, dout: Tensor, dlse: Tensor | None, heads_first: bool
) -> tuple[Tensor, Tensor]:
    """The kernels need only each row's dlse - dout . out, so dlse can hold what `out` loses."""
    rounded = out.to(dout.dtype)
    lost = (_residual.remainder(out, rounded) * dout).sum(-1)
    lost = lost if heads_first else lost.mT
    if dlse is None:
        return rounded, -lost
    # The extension names a wrong shape or type, which the subtraction could hide.
    return rounded, dlse - lost if (dlse.shape, dlse.dtype) == (lost.shape, lost.dtype) else dlse


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    """The gradients that these keys contribute, for callers who merge blocks of keys themselves.

    `out` and `lse` may be the merged results over all blocks. `options` are those that the block
    was given in `attention`, with the same `dropout_key`. `lse` is the tensor that `attention` or
    `merge` returned, or its `lse_terms`. Any other tensor has only the digits of a float32, and a
    row whose LSE is 2^17 or more in size then makes the gradients NaN, unless its `dout` is 0.
    `out` is likewise the tensor that was returned, or its `unrounded`. Any other counts as exact.

    Returns:
        (dq, dk, dv), followed by the gradients of those that require one among the biases, `sinks`
        and `alibi_slopes`, in that order, and then the tensors of `score_mod` in the order of use.
        If v is None there is no dv, and dk is the gradient of both the keys and the values.
    """
    tensors, flat_options = flatten(q, k, v, **options)
    check_tensors(tensors)
    if v is not None:
        flat_options = tuple(Options(*flat_options)._replace(values_are_keys=None))
    needs = (True,) * 3 + _ops.required_gradients(tensors)[3:]
    check_tensors((dout, out, dlse), ("dout", "out", "dlse"), required=2)
    if _residual.is_bytes(residual := _residual.carried(out)):
        flat_options = _keeping_residual(flat_options)
    else:
        out, residual = _residual.restored(out, residual), None
    if out.dtype == torch.float32 and dout.dtype in _residual.TYPES and out.shape == dout.shape:
        heads_first = options.get("layout") == "bhsd" and out.dim() > 3
        out, dlse = _rounded_into_dlse(out, dout, dlse, heads_first)
    results = (out, _lse.most_exact(lse), None, dout, dlse, residual)
    dq, dk, dv, *rest = _ops.BACKWARD.call((*tensors, *results), (*flat_options, needs))
    if v is None and dv is not None:
        dk, dv = _ops.with_values_added(dk, dv), None
    return tuple(gradient for gradient in (dq, dk, dv, *rest) if gradient is not None)


def explain(q: Tensor, k: Tensor, v: Tensor | None = None, **options: Any) -> str:
    """Which kernels `attention` would run for these arguments, and why. It compiles them too."""
    if isinstance(q, Tensor) and q.dtype == torch.float64:
        return (
            "float64 has no fused kernel: rapt.attention refuses it, and "
            "rapt.scaled_dot_product_attention uses PyTorch's plain formula"
        )
    options.pop("out", None)
    if options.get("dropout_p") and options.get("dropout_key") is None and isinstance(q, Tensor):
        options["dropout_key"] = q.new_empty(1, dtype=torch.int64)
    tensors, flat_options = flatten(q, k, v, **options)
    check_tensors(tensors)
    return _core.explain(tensors, flat_options, _ops.needed_gradients(tensors))


def pack_mask(mask: Tensor | BlockMask) -> PackedMask:
    """Prepares a mask once, for any number of calls that pass it as `mask=`.

    It is a boolean tensor, or a `BlockMask` that is built for its own B and H. Later changes to
    the mask do not reach the result.
    """
    if not isinstance(mask, Tensor):
        if is_block_mask(mask):
            return packed_as_declared(mask)
        raise TypeError(
            f"mask must be a tensor or a BlockMask, but is of type {type(mask).__name__}"
        )
    return PackedMask(_ops.PACK_MASK.call((mask,)), tuple(mask.shape))
