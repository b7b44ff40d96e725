"""The operations as compositions of PyTorch's, for what the fused kernels do not cover.

That is float64, derivatives of higher order, and the operations on rows under torch.func. They
hold every score in memory and trust their arguments. They are tested against `rapt.reference`, and
so share no code with it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt import _sparse_layout
from rapt._trace import FLOAT_INSTRUCTIONS

_ALL = slice(None)


def softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """`rapt.softmax`."""
    scores = x.float() * scale
    if mask is not None:
        scores = scores.where(mask, -torch.inf)
    if causal:
        rows, columns = (torch.arange(-size, 0, device=x.device) for size in x.shape[-2:])
        scores = scores.where(columns <= rows[:, None], -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0).to(x.dtype)


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    eps: float,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Layer norm over the last axis if `centred`, else RMS norm.

    `F.layer_norm` would not do: some of its higher derivatives are wrong in PyTorch 2.11, such as
    `jacrev(jacfwd(f))`.
    """
    y = x.double()  # It holds the square of any float32.
    if centred:
        y = y - y[..., :1].detach()  # So that a constant row has a mean of exactly 0.
        y = y - y.mean(-1, keepdim=True)
    y = (y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()).float()
    for factor, term in ((weight, bias), (scale if scale is None else 1 + scale.float(), shift)):
        y = y if factor is None else y * factor
        y = y if term is None else y + term
    return y.to(dtype or x.dtype)


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    norm_weight: Tensor | None,
    interleaved: bool,
    eps: float | None,
) -> Tensor:
    """`rapt.rotary`."""
    y, pairs = x.float(), cos.shape[-1]
    if norm_weight is not None or eps is not None:
        y = norm(y, norm_weight, None, False, torch.finfo(y.dtype).eps if eps is None else eps)

    def angles(table: Tensor) -> Tensor:
        if positions is None:
            return table.float().narrow(-2, 0, x.shape[-3]).unsqueeze(-2)
        index = positions.long().unsqueeze(-1).expand(*x.shape[:-2], pairs)
        return table.float().expand(*x.shape[:-3], -1, -1).gather(-2, index).unsqueeze(-2)

    cos, sin = angles(cos), angles(sin)
    turning, rest = y.split([2 * pairs, y.shape[-1] - 2 * pairs], -1)
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.tensor_split(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), rest], -1).to(x.dtype)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    """`rapt.cross_entropy`, with the classes on the last axis."""
    ignored = (target == ignore_index).unsqueeze(-1)
    z = logits.float().masked_fill(ignored, 0)
    if softcap is not None:
        z = softcap * (z / softcap).tanh()
    index = target.long().unsqueeze(-1).masked_fill(ignored, 0)
    weight = z.new_ones(z.shape[-1]) if weight is None else weight.float()
    of_target = weight.expand(z.shape).gather(-1, index).masked_fill(ignored, 0)

    surprise = -z.log_softmax(-1)
    loss = (1 - label_smoothing) * of_target * surprise.gather(-1, index)
    if label_smoothing:
        loss = loss + label_smoothing * (weight * surprise).mean(-1, keepdim=True)
    if z_loss:
        loss = loss + z_loss * of_target * z.logsumexp(-1, keepdim=True).square()
    loss = loss.masked_fill(ignored, 0).squeeze(-1)
    if reduction == "none":
        return loss
    return loss.sum() / of_target.sum() if reduction == "mean" else loss.sum()


def token_index(starts: Tensor, rows: range, total: int) -> Tensor:
    """Where these rows of each packed sequence are. Those past its end get some other token."""
    index = starts[:, None] + torch.arange(rows.start, rows.stop, device=starts.device)
    return index.clamp(0, total - 1)


def _padded(
    x: Tensor, layout: str, offsets: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """x as (..., H, S, D), zero in its unused rows, and which rows are used, as (..., 1, S, 1)."""
    if offsets is not None:
        lengths = offsets.diff() if lengths is None else lengths
        x = x[token_index(offsets[:-1], range(max(lengths.tolist(), default=0)), len(x))]
    if offsets is not None or layout == "bshd":
        x = x.transpose(-2, -3)
    row = torch.arange(x.shape[-2], device=x.device)[:, None]
    used = row < (x.shape[-2] if lengths is None else lengths[..., None, None, None])
    return x.where(used, 0), used


def _packed(x: Tensor, used: Tensor, offsets: Tensor, total: int, fill: float) -> Tensor:
    """Undoes `_padded` for a varlen batch: (total, H, D), with `fill` between the sequences."""
    sequence, row = used[:, 0, :, 0].nonzero().T
    result = x.new_full((total, x.shape[1], x.shape[3]), fill)
    return result.index_put((offsets[sequence] + row,), x[sequence, :, row])


def _kept_by_dropout(
    shape: torch.Size, key: Tensor, p: float, origin: tuple[int, int, int, int]
) -> Tensor:
    """Which of the scores, (..., H, Sq, Sk), the kernels' dropout keeps. It asks the kernels.

    With equal scores and values, a score's gradient is proportional to keep - delta. A sink takes
    over half of each row's probability, so that delta is below 1/2 and the sign tells `keep`.
    """
    from rapt import _attention, _ops  # They import this module.

    *batch, rows, columns = shape
    zeros = key.new_zeros(shape, dtype=torch.float32)
    q, k = zeros.new_zeros(*batch, rows, 8), zeros.new_ones(*batch, columns, 8)
    sinks = zeros.new_full(batch[-1:], math.log1p(columns))

    def total(bias: Tensor) -> Tensor:
        call = _attention.flatten(
            q, k, k, origin, layout="bhsd", bias=bias, sinks=sinks, dropout_p=p, dropout_key=key
        )
        return _ops.forward(*call, False)[0].sum()

    return torch.func.grad(total)(zeros) > 0


def _times_chosen(lists: Tensor, block: int, columns: int) -> Tensor:
    """How often each of these lists, (..., n), chooses each key: (..., Sk)."""
    blocks = -(-columns // block)
    index = lists.long().where((lists >= 0) & (lists < blocks), blocks)
    counts = index.new_zeros(*index.shape[:-1], blocks + 1, dtype=torch.int32)
    counts = counts.scatter_add(-1, index, torch.ones_like(index, dtype=torch.int32))
    return counts[..., torch.arange(columns, device=lists.device) // block]


_POSITIONS = ("sequence", "head", "query", "key")
_DIVISIONS: dict[str, Callable[..., Tensor]] = {
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
    "floor_divide": functools.partial(torch.div, rounding_mode="floor"),
    "fmod": torch.fmod,
    "remainder": torch.remainder,
}


def _modified(
    scores: Tensor,
    visible: Tensor,
    code: str,
    numbers: Sequence[float],
    tensors: dict[str, Tensor],
    start: tuple[int, int],
) -> Tensor:
    """Runs the instructions of a score function. What they give where not `visible` is ignored."""
    *batch, heads, rows, columns = scores.shape
    types = {"int": torch.int32, "long": torch.int64, "float": scores.dtype}
    shapes = ((*batch, 1, 1, 1), (heads, 1, 1), (rows, 1), (columns,))
    firsts = (start[0], 0, start[1], 0)
    remaining = iter(numbers)
    values: list[Tensor] = []

    def gated(x: Tensor) -> Tensor:
        """Keeps the derivatives at hidden scores, which may be NaN, out of the gradients."""
        return x.where(visible, x.detach()).to(scores.dtype) if x.is_floating_point() else x

    for instruction in code.split(";"):
        name, *words = instruction.split()
        table = tensors[f"score_tensor{words.pop(0)}"] if name == "load" else None
        x = [values[int(word)] for word in words]
        if table is not None:
            limits = zip(x, table.shape, strict=True)
            indices = tuple(i.clamp(-n, n - 1).expand(scores.shape) for i, n in limits)
            value = gated(table[indices])
        elif name == "score":
            value = gated(scores)
        elif name in _POSITIONS:
            shape, first = shapes[_POSITIONS.index(name)], firsts[_POSITIONS.index(name)]
            value = torch.arange(first, first + math.prod(shape), device=scores.device)
            value = value.int().view(shape)
        elif name in types:
            value = torch.full((), next(remaining), dtype=torch.float64, device=scores.device).to(
                types[name]
            )
        elif name.startswith("to_"):
            value = x[0].to(types[name[3:]])
        elif name == "where":
            value = torch.where(x[0] != 0, x[1], x[2])
        else:
            dtype = functools.reduce(torch.promote_types, (y.dtype for y in x))
            x = [y.to(scores.dtype if name in FLOAT_INSTRUCTIONS else dtype) for y in x]
            if name in _DIVISIONS and not dtype.is_floating_point:
                x[1] = x[1].where(x[1] != 0, 1)
            value = (_DIVISIONS.get(name) or getattr(torch, name))(*x)
        values.append(value.int() if value.dtype == torch.bool else value)
    return values[-1]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    causal: bool = False,
    window_left: int | None = None,
    window_right: int | None = None,
    q_offset: int | None = None,
    q_offsets: Tensor | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    second_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_key: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    key_indices: Tensor | None = None,
    index_block: int = 1,
    score_mod: str | None = None,
    score_numbers: Sequence[float] = (),
    return_max_scores: bool = False,
    return_weights: bool = False,
    origin: Sequence[int] = (0, 0, 0, 0),
    start: tuple[int, int] = (0, 0),
    **score_tensors: Tensor,
) -> tuple[Tensor, ...]:
    """The output and the LSE, in float64 or else float32. The names are those of `rapt._call`.

    Without a `dropout_key`, PyTorch draws the dropout pattern. The max scores, which come third,
    are only for calls without sinks or packed sequences. If this is a chunk of a call, `start` is
    its first sequence and row, from which dropout and a score function count. With
    `return_weights` the only result is the weights, for the longest of any packed sequences.
    """
    if unknown := [name for name in score_tensors if not name.startswith("score_tensor")]:
        raise TypeError(f"the formula for attention lacks the option {unknown[0]}")
    dtype, total_rows = torch.float64 if q.dtype == torch.float64 else torch.float32, q.shape[0]
    q, q_used = _padded(q.to(dtype), layout, cu_seqlens_q, seqlens_q)
    k, k_used = _padded(k.to(dtype), layout, cu_seqlens_k, seqlens_k)
    v, _ = _padded(v.to(dtype), layout, cu_seqlens_k, seqlens_k)
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    rows, columns = q.shape[-2], k.shape[-2]

    # How far each key lies before the query's position.
    distance = torch.arange(rows, device=q.device)[:, None] - torch.arange(columns, device=q.device)
    if q_offsets is not None:
        distance = distance + q_offsets[..., None, None, None]
    elif q_offset is not None:
        distance = distance + q_offset
    else:
        distance = distance + k_used.sum(-2, keepdim=True) - q_used.sum(-2, keepdim=True)

    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    for term in (bias, second_bias):
        scores = scores if term is None else scores + term[..., :rows, :columns]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(dtype)[..., None, None] * distance.abs()

    visible = q_used & k_used.mT
    if window_left is not None:
        visible = visible & (distance <= window_left)
    if (right := 0 if causal else window_right) is not None:
        visible = visible & (distance >= -right)
    if mask is not None:
        visible = visible & mask[..., :rows, :columns]
    if key_indices is not None:
        lists, _ = _padded(key_indices, "bshd", cu_seqlens_q, seqlens_q)
        times = _times_chosen(lists, index_block, columns)
        times = times.repeat_interleave(q.shape[-3] // times.shape[-3], -3)
        visible = visible & (times > 0)
    if score_mod is not None:
        changed = _modified(scores, visible, score_mod, score_numbers, score_tensors, start)
        scores = changed.expand_as(scores)
    scores = scores.where(visible, -torch.inf)

    sink = q.new_full((*q.shape[:-1], 1), -torch.inf)
    if sinks is not None:
        sink = sinks.to(dtype)[:, None, None].where(q_used, sink)
    row_max = torch.cat([scores, sink], -1).detach().amax(-1, keepdim=True)
    empty = row_max.isneginf()
    shift = row_max.masked_fill(empty, 0)
    exponentials = (scores - shift).exp()
    if key_indices is not None:
        exponentials = exponentials * times
    row_sum = (exponentials.sum(-1, keepdim=True) + (sink - shift).exp()).masked_fill(empty, 1)
    if dropout_p and dropout_key is not None:
        corner = (origin[0] + start[0], origin[1], origin[2] + start[1], origin[3])
        kept = _kept_by_dropout(scores.shape, dropout_key, dropout_p, corner)
        exponentials = exponentials * kept / ((1 - dropout_p) or 1)
    elif dropout_p:
        exponentials = torch.nn.functional.dropout(exponentials, dropout_p)
    if return_weights:
        return (exponentials / row_sum,)
    out, lse = (exponentials @ v / row_sum).where(q_used, 0), row_max + row_sum.log()

    if cu_seqlens_q is None:
        maxima = (row_max[..., 0],) if return_max_scores else ()
        return out.transpose(-2, -3) if layout == "bshd" else out, lse[..., 0], *maxima
    lse = _packed(lse, q_used, cu_seqlens_q, total_rows, -torch.inf)
    return _packed(out, q_used, cu_seqlens_q, total_rows, 0), lse[..., 0].T


def unpacked(
    bits: Tensor,
    shape: tuple[int, ...],
    sparse: Any = None,
    sequences: slice = _ALL,
    rows: slice = _ALL,
    columns: slice = _ALL,
) -> Tensor:
    """A `PackedMask` as booleans, or a window of it. src/rules/bit_block.hpp has the layout."""
    *matrices, height, width = shape
    row = torch.arange(height, device=bits.device)[rows, None]
    column = torch.arange(width, device=bits.device)[columns]
    byte = row % 8 * 4 + row // 8 % 2 * 2 + column % 2
    if sparse is None:
        blocks = (*matrices, (height + 15) // 16, (width + 15) // 16, 32)
        stored = bits[: math.prod(blocks)].view(blocks)[sequences]
        holders = stored[..., row // 16, column // 16, byte]
    else:
        starts = _sparse_layout.block_starts(bits, shape, sequences, rows, row, column)
        holders = bits[starts + byte]
    return (holders >> (column % 16 // 2).byte()) & 1 != 0
