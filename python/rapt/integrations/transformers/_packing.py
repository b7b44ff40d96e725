"""Packed batches: combines `cu_seq_lens_q` and `cu_seq_lens_k` with a pattern."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

import rapt
from rapt._private import assert_async
from rapt.integrations.transformers._pattern import Pattern, same_sequence


def packed_options(
    pattern: Pattern, offsets: tuple[Tensor, Tensor], has_bias: bool, has_mask: bool
) -> dict[str, Any]:
    """The arguments of `rapt.attention` for what both the pattern and the offsets leave visible.

    The offsets count the tokens of all rows in turn. They are among the results if they can stand
    for the whole pattern; otherwise they become part of its mask.
    """
    if has_bias or torch.compiler.is_compiling():
        return _prepare(pattern, *offsets, has_bias, has_mask)
    kept = pattern.packing
    if kept is None or kept[0] is not offsets[0] or kept[1] is not offsets[1]:
        kept = pattern.packing = (*offsets, _prepare(pattern, *offsets, has_bias, has_mask))
    return kept[2]


def within_sequences(pattern: Pattern, offsets: tuple[Tensor, Tensor], has_mask: bool) -> Pattern:
    """The pattern with the offsets as one more rule."""
    batch, queries, keys = pattern.shape
    q_side, k_side = _sides(pattern, *offsets, False, has_mask)
    same = same_sequence(q_side.view(batch, queries), k_side.view(batch, keys))
    return pattern.restricted(None, same)


def _prepare(
    pattern: Pattern, q_offsets: Tensor, k_offsets: Tensor, has_bias: bool, has_mask: bool
) -> dict[str, Any]:
    if has_bias or not _offsets_suffice(pattern):
        return within_sequences(pattern, (q_offsets, k_offsets), has_mask).options()
    q_side, k_side = _sides(pattern, q_offsets, k_offsets, True, has_mask)
    return pattern.band_options() | {"cu_seqlens_q": q_side, "cu_seqlens_k": k_side}


def _sides(
    pattern: Pattern, q_offsets: Tensor, k_offsets: Tensor, as_offsets: bool, has_mask: bool
) -> tuple[Tensor, Tensor]:
    """For the queries and the keys: checked offsets, or the number of each token's sequence."""
    batch, queries, keys = pattern.shape
    if q_offsets.ndim != 1 or q_offsets.shape != k_offsets.shape or len(q_offsets) < 2:
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must each hold the n + 1 offsets of n sequences, but "
            f"have shapes {tuple(q_offsets.shape)} and {tuple(k_offsets.shape)}"
        )

    def side(name: str, offsets: Tensor, length: int) -> Tensor:
        # Sorting or searching would hide bad offsets from the checks of `rapt.attention`. Tokens
        # past the last one are padding in self-attention on text. Anywhere else, as in a vision
        # encoder or among compressed keys, they mean that the offsets describe other tokens.
        offsets, total = offsets.to(pattern.device), batch * length
        ends = offsets[-1] <= total if has_mask and queries == keys else offsets[-1] == total
        valid = (offsets[0] == 0) & (offsets.diff() >= 0).all() & ends
        message = (
            f"{name} must start at 0, never fall, and end with the tokens that the layer attends "
            "over. Without offsets, position_ids that restart also separate sequences"
        )
        if as_offsets:
            return _checked(_with_all_boundaries(offsets, pattern, length), valid, message)
        if not _is_free_to_read(valid):  # No kernel of Rapt's will see these offsets.
            assert_async(valid, message)
        return _sequence_of_each_token(_checked(offsets, valid, message), pattern, length)

    q_side = k_side = side("cu_seq_lens_q", q_offsets, queries)
    if k_offsets is not q_offsets or keys != queries:
        k_side = side("cu_seq_lens_k", k_offsets, keys)
    return q_side, k_side


def _is_free_to_read(x: Tensor) -> bool:
    return x.device.type == "cpu" and not is_tracing(x)


def _checked(offsets: Tensor, valid: Tensor, message: str) -> Tensor:
    """Raises if that takes no wait. Otherwise it spoils the offsets, for the kernel to report."""
    if not _is_free_to_read(valid):
        return offsets.where(valid, -1)
    if not valid:
        raise rapt.BadLengthsError(message)
    return offsets


def _offsets_suffice(pattern: Pattern) -> bool:
    _, queries, keys = pattern.shape
    if pattern.rules or (pattern.has_band() and not (queries == keys and pattern.is_aligned())):
        return False
    visible = pattern.visible
    # A padding mask may be all ones. One look at it is cheaper than building a mask.
    return visible is None or (
        visible.shape[2] == 1 and not is_tracing(visible) and bool(visible.all())
    )


def _sequence_of_each_token(offsets: Tensor, pattern: Pattern, length: int) -> Tensor:
    tokens = torch.arange(pattern.shape[0] * length, device=pattern.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets.contiguous(), tokens, right=True)


def _with_all_boundaries(offsets: Tensor, pattern: Pattern, length: int) -> Tensor:
    """Adds the ends of the rows and of the pattern's segments, which offsets may not cross."""
    batch, device = pattern.shape[0], pattern.device
    if pattern.segments is None:
        ends = torch.arange(1, batch + 1, device=device, dtype=offsets.dtype) * length
        return torch.cat([offsets, ends]).sort().values

    tokens = torch.arange(batch * length, device=device)
    starts = pad(pattern.segments.diff() != 0, (1, 0), value=True).flatten()
    given = offsets.long().clamp(0, batch * length)
    ranks = pad(starts, (0, 1)).index_fill(0, given, True)[:-1].cumsum(0)
    # Reading the count would wait for the device. The bound is enough where positions and offsets
    # agree, and leaves the last few sequences empty.
    count = int(ranks[-1]) if _is_free_to_read(ranks) else len(offsets) - 1 + batch
    firsts = torch.searchsorted(ranks, torch.arange(1, count + 1, device=device))
    merged = pad(firsts, (0, 1), value=batch * length).to(offsets.dtype)
    return merged.where(((ranks <= count) | (tokens >= offsets[-1])).all(), -1)
