"""Attention in ordinary PyTorch operations: the definition that every back end is held to.

It works in the type of `q`. In float64 it is the reference; in a narrower type it is the "plain"
implementation whose error sets the tolerance (see `rapt.accuracy`). For an fp8 `q` it works in
bfloat16 and rounds the probabilities to fp8. It holds every score in memory and trusts its
arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt._block_mask import deciding_lists

Softmax = Callable[[Tensor], tuple[Tensor, Tensor]]


class _Side:
    """Moves queries, or keys and values, between their own layout and (..., H, S, D)."""

    def __init__(
        self, like: Tensor, layout: str, offsets: Tensor | None, used: Tensor | None
    ) -> None:
        self.heads_first = layout == "bhsd" and offsets is None
        self.rows = length = like.shape[-2 if self.heads_first else -3]
        if offsets is not None:
            used = offsets.diff() if used is None else used
            length = max(used.tolist(), default=0)
        elif used is None:
            used = torch.full(like.shape[:-3], length, device=like.device)
        self.lengths = used.long()
        self.positions = torch.arange(length, device=like.device)
        self.used = self.positions < self.lengths[..., None]
        # Unused positions of a packed side point at one spare row past the end.
        self.index = None
        if offsets is not None:
            self.index = torch.where(self.used, offsets[:-1, None] + self.positions, self.rows)

    def gather(self, x: Tensor) -> Tensor:
        if self.index is not None:
            x = torch.cat([x, x.new_zeros(1, *x.shape[1:])])[self.index]
        x = x if self.heads_first else x.transpose(-2, -3)
        return torch.where(self.used[..., None, :, None], x, 0)

    def scatter(self, x: Tensor, fill: float) -> Tensor:
        x = torch.where(self.used[..., None, :, None], x, fill)
        x = x if self.heads_first else x.transpose(-2, -3)
        if self.index is None:
            return x
        return x.new_full((self.rows + 1, *x.shape[2:]), fill).index_put((self.index,), x)[:-1]


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Sums in at least float32 and rounds once, as tensor cores do, on any device."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def gather_pages(cache: Tensor, page_table: Tensor) -> Tensor:
    """A paged cache as (..., pages * page size, Hk, D). Entries outside the pool give any page."""
    return cache[page_table.clamp(0, len(cache) - 1)].flatten(-4, -3)


def _descaled(x: Tensor, descale: Tensor | None, kv_heads: int) -> Tensor:
    """x is (..., H, S, D)."""
    if descale is None:
        return x
    each = descale.expand(*x.shape[:-3], kv_heads).repeat_interleave(x.shape[-3] // kv_heads, -1)
    return (x * each[..., None, None]).to(x.dtype)


def _rounded_to_fp8(probabilities: Tensor) -> Tensor:
    """Each row is first scaled by a power of two, since a long row would otherwise round to 0."""
    if probabilities.numel() == 0:
        return probabilities
    exponent = probabilities.amax(-1, keepdim=True).float().frexp().exponent.clamp(min=-100)
    scale = (8.0 - exponent).exp2().to(probabilities.dtype)
    return (probabilities * scale).to(torch.float8_e4m3fn).to(scale.dtype) / scale


def _modified(scores: Tensor, visible: Tensor, score_mod: Callable[..., Tensor]) -> Tensor:
    """The function runs in at least float32, and may fail on the scores that are not visible."""
    visible = visible.expand(scores.shape)
    positions = visible.flatten(0, -4).nonzero().int().T
    given = scores[visible].to(torch.promote_types(scores.dtype, torch.float32))
    changed = torch.as_tensor(score_mod(given, *positions)).to(scores).expand_as(given)
    return scores.masked_scatter(visible, changed)


def times_chosen(lists: Tensor, index_block: int, columns: int) -> Tensor:
    """How often each key is chosen by lists of (..., n): (..., Sk)."""
    block = torch.arange(columns, device=lists.device) // index_block
    block = block.expand(*lists.shape[:-1], columns).contiguous()
    ordered = lists.long().sort().values.contiguous()
    return torch.searchsorted(ordered, block, right=True) - torch.searchsorted(ordered, block)


def softmax_with_lse(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities and log-sum-exp over the last axis; 0 and -inf for a row of all -inf."""
    row_max = scores.detach().amax(-1, keepdim=True)
    empty = row_max == -math.inf
    scores = scores.masked_fill(empty, 0)
    # Taking the maximum out first keeps the gradient right where it dwarfs the log of the sum.
    lse = row_max + (scores - row_max.masked_fill(empty, 0)).logsumexp(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(empty, 0), lse


def expand_block_mask(mask: Any, matrices: Sequence[int], device: torch.device) -> Tensor:
    """A `BlockMask`, Rapt's or PyTorch's, as a boolean (..., H, Sq, Sk). `matrices` is (..., H)."""
    from torch.nn.attention.flex_attention import create_mask

    (*batch, heads), (rows, columns) = matrices, mask.seq_lengths
    sizes = (math.prod(batch), heads, rows, columns)
    shown = create_mask(lambda b, h, i, j: mask.mask_mod(b, h, i, j), *sizes, device)
    row_block, column_block = (
        torch.arange(length, device=device) // size
        for length, size in zip(mask.seq_lengths, mask.BLOCK_SIZE, strict=True)
    )

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        in_use = torch.arange(indices.shape[-1], device=device) < counts[..., None]
        blocks = torch.arange(math.ceil(columns / mask.BLOCK_SIZE[1]), device=device)
        found = ((indices[..., None] == blocks) & in_use[..., None]).any(-2)
        return found[..., row_block[:, None], column_block]

    counts, indices, full_counts, full_indices = deciding_lists(mask)
    if counts is not None:
        shown = shown & listed(counts, indices)
    if full_counts is not None:
        shown = shown | listed(full_counts, full_indices)
    return shown.unflatten(0, batch)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    layout: str = "bshd",
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    mask: Any = None,
    bias: Tensor | tuple[Tensor, ...] | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    descale: Sequence[Tensor | None] | None = None,
    key_indices: Tensor | None = None,
    index_block: int = 1,
    value_dim: int | None = None,
    softmax: Softmax = softmax_with_lse,
    return_max_scores: bool = False,
    weights: str | None = None,
) -> tuple[Tensor, ...]:
    """The output and LSE of `rapt.attention`, differentiable to any order, and any max scores.

    `keep`, shaped like a mask, names the probabilities that dropout keeps; without it they are
    drawn by PyTorch. `softmax` receives the scores with the sink as one more column. `score_mod`
    gets the visible scores and their positions, each as a tensor of one axis. With `weights` of
    "heads" or "mean", the result of `rapt.attention_weights` takes the place of the output.
    """
    if v is None or value_dim is not None:
        v = k[..., :value_dim]
    if page_table is not None:
        k, v = gather_pages(k, page_table), gather_pages(v, page_table)
    is_fp8 = q.dtype == torch.float8_e4m3fn
    q, k, v = (x.to(torch.bfloat16 if is_fp8 else q.dtype) for x in (q, k, v))
    queries = _Side(q, layout, cu_seqlens_q, seqlens_q)
    keys = _Side(k, layout if page_table is None else "bshd", cu_seqlens_k, seqlens_k)
    q, k, v = queries.gather(q), keys.gather(k), keys.gather(v)
    if descale is not None:
        q, k, v = (_descaled(x, by, k.shape[-3]) for x, by in zip((q, k, v), descale, strict=True))
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    rows, columns = q.shape[-2], k.shape[-2]

    if q_offset is None:
        q_offset = keys.lengths - queries.lengths
    offset = torch.as_tensor(q_offset, device=q.device)[..., None, None, None]
    key_distance = keys.positions - (queries.positions[:, None] + offset)

    scores = _matmul(q, k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    for term in (bias,) if isinstance(bias, Tensor) else bias or ():
        scores = scores + term[..., :rows, :columns].to(q.dtype)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * key_distance.abs()).to(q)

    visible = queries.used[..., None, :, None] & keys.used[..., None, None, :]
    left, right = window or (None, None)
    if left is not None:
        visible = visible & (key_distance >= -left)
    if causal or right is not None:
        visible = visible & (key_distance <= (0 if causal else right or 0))
    if mask is not None and not isinstance(mask, Tensor):
        mask = expand_block_mask(mask, q.shape[:-2], q.device)
    if mask is not None:
        visible = visible & mask[..., :rows, :columns]
    times = None
    if key_indices is not None:
        lists = _Side(key_indices, "bshd", cu_seqlens_q, seqlens_q).gather(key_indices)
        times = times_chosen(lists, index_block, columns)
        times = times.repeat_interleave(q.shape[-3] // times.shape[-3], -3)
        visible = visible & (times > 0)
    if score_mod is not None:
        scores = _modified(scores, visible, score_mod)
    scores = scores.masked_fill(~visible, -math.inf)

    sink = q.new_full((), -math.inf) if sinks is None else sinks.to(q.dtype)[:, None, None]
    counted = scores if times is None else scores + times.clamp(min=1).double().log().to(scores)
    with_sink, lse = softmax(torch.cat([counted, sink.expand(*scores.shape[:-1], 1)], -1))
    probabilities = _rounded_to_fp8(with_sink[..., :-1]) if is_fp8 else with_sink[..., :-1]
    if keep is None:
        probabilities = torch.nn.functional.dropout(probabilities, dropout_p)
    else:
        probabilities = probabilities * keep[..., :rows, :columns] / ((1 - dropout_p) or 1)

    per_row = [lse]
    if return_max_scores:
        padded = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf)
        per_row.append(padded.amax(-1, keepdim=True))
    per_row = [queries.scatter(x, -math.inf)[..., 0] for x in per_row]
    out = queries.scatter(_matmul(probabilities, v), 0)
    if weights is not None:
        out = probabilities.mean(-3) if weights == "mean" else probabilities
    return out, *(x if queries.heads_first else x.mT for x in per_row)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The rotary embedding of `rapt.append_kv`. cos and sin broadcast to (..., pairs)."""
    pairs = cos.shape[-1]
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], -1)


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`rapt.rotary`, in the type of x."""
    if norm_weight is not None or eps is not None:
        x = norm(x, norm_weight, eps=2**-23 if eps is None else eps, centred=False)
    *batch, tokens = x.shape[:-2]
    if positions is None:
        positions = torch.arange(tokens, device=x.device)
    index = positions.long().expand(*batch, tokens)[..., None]
    cos, sin = (
        table.expand(*batch, -1, -1).take_along_dim(index, -2)[..., None, :].to(x.dtype)
        for table in (cos, sin)
    )
    return rotate(x, cos, sin, interleaved)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    **options: Any,
) -> Tensor:
    """`rapt.cross_entropy` of (N, C) logits, in float32, or in float64 if they are."""
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    functional, target = torch.nn.functional, target.long()
    options["weight"] = weight if weight is None else weight.to(z.dtype)
    loss = functional.cross_entropy(z, target, label_smoothing=label_smoothing, **options)
    if not z_loss:
        return loss
    squares = z.logsumexp(-1, keepdim=True).square().expand(z.shape)
    return loss - z_loss * functional.nll_loss(squares, target, **options)


_WORD = 0xFFFFFFFF


def _philox(counter: list[Tensor], rounds: range) -> list[Tensor]:
    """Philox4x32 with the key 0, on words held in int64, whose products wrap to the right bits."""
    for step in rounds:
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = [
            ((second >> 32) ^ counter[1] ^ (step * 0x9E3779B9)) & _WORD,
            second & _WORD,
            ((first >> 32) ^ counter[3] ^ (step * 0xBB67AE85)) & _WORD,
            first & _WORD,
        ]
    return counter


def dropout_keep(
    dropout_key: Tensor, p: float, sequences: range, heads: range, rows: range, columns: int
) -> Tensor:
    """Which scores Rapt's dropout keeps: boolean (sequences, heads, rows, columns).

    This restates src/rules/dropout.hpp as an ordinary comparison of eight-bit numbers, so a test
    that uses it also checks the bit-parallel form that the kernels run.
    """
    high, low = divmod(int(dropout_key) * 0x9E3779B97F4A7C15 % 2**64, 2**32)
    whole, fraction = divmod(min(int((1 - p) * 2**40), 2**40 - 1), 2**32)

    def along(values: range, axis: int) -> Tensor:
        line = torch.arange(values.start, values.stop, values.step, device=dropout_key.device)
        return line.view(-1, *[1] * (4 - axis))

    sequence, head, row = along(sequences, 0), along(heads, 1), along(rows, 2)
    block, column = along(range(-(-columns // 16)), 3), along(range(16), 4)
    word = row // 16 * 8 + row % 8
    bit = (row & 8) * 2 + column % 2 * 8 + column // 2

    sixth = _philox([block, word, (sequence + low) & _WORD, (head + high) & _WORD], range(6))
    seventh = _philox(sixth, range(6, 7))
    draws = seventh + _philox(seventh, range(7, 9))
    number = sum((draw >> bit & 1).to(torch.int16) << digit for digit, draw in enumerate(draws))
    return (number + whole + (sixth[0] < fraction) >= 256).flatten(-2)[..., :columns]


def softmax(
    x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0, causal: bool = False
) -> Tensor:
    """`rapt.softmax`, in the type of x."""
    scores = x * scale
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf)
    if causal:
        rows, columns = x.shape[-2:]
        visible = torch.ones(rows, columns, dtype=torch.bool, device=x.device).tril(columns - rows)
        scores = torch.where(visible, scores, -math.inf)
    return softmax_with_lse(scores)[0]


def _range_scale(x: Tensor, eps: float) -> Tensor:
    """For each row, a power of two that keeps its squares within float32's range; usually 1."""
    scale = x.new_ones(*x.shape[:-1], 1)
    if x.dtype not in (torch.bfloat16, torch.float32) or x.shape[-1] == 0:
        return scale
    largest = x.detach().abs().amax(-1, keepdim=True).clamp(min=eps**0.5)
    exponent = largest.log2().floor().clamp(-126, 126)
    return torch.where(exponent.abs() > 30, (-exponent).exp2(), scale)


def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float,
    centred: bool,
) -> Tensor:
    """Layer norm over the last axis if `centred`, else RMS norm, in the type of x."""
    scale = _range_scale(x, eps)
    x = x * scale
    if centred:
        x = x - x.mean(-1, keepdim=True)
    # Scaled down, eps would vanish, and a constant row has nothing else.
    constant = (x == 0).all(-1, keepdim=True)
    wide = torch.promote_types(x.dtype, torch.float32)
    scaled_eps = torch.where(constant, eps, eps * scale.to(wide) * scale)
    x = torch.where(constant, x / scale, x)
    y = x * (x.square().mean(-1, keepdim=True) + scaled_eps).to(x.dtype).rsqrt()
    if weight is not None:
        y = y * weight.to(x.dtype)
    return y if bias is None else y + bias.to(x.dtype)


def fused_norm(
    x: Tensor,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`norm` with the keywords of `rapt.layer_norm`, in the widest type of x, residual and y."""
    out_dtype = torch.float64 if x.dtype == torch.float64 else out_dtype or x.dtype
    total = x if residual is None else x + residual
    y = norm(total.to(torch.promote_types(total.dtype, out_dtype)), **options)
    if scale is not None:
        y = y * (1 + scale.to(y.dtype))
    if shift is not None:
        y = y + shift.to(y.dtype)
    return y.to(out_dtype) if residual is None else (y.to(out_dtype), total)
