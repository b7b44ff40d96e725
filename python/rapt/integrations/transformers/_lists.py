"""The keys that a model's indexer chooses for each query, in the terms of `rapt.attention`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rapt.integrations.transformers._pattern import Pattern

# With a key head for each query head, every query fetches its own copy of each key, where a masked
# kernel shares a key among a whole tile of queries. Lists are used up to this many fetches a key.
_MOST_FETCHES = 16


@dataclass(eq=False)
class KeyLists:
    entries: Tensor  # int32 (B, Sq, groups of heads, n), with no repeats. -1 is no entry.
    block: int = 1  # The keys that an entry stands for.

    def dense(self, heads: int, keys: int) -> Tensor:
        """The same as a boolean (B, 1 or H, Sq, Sk) mask."""
        lists, blocks = self.entries.transpose(1, 2), -(-keys // self.block)
        chosen = lists.new_zeros((*lists.shape[:3], blocks + 1), dtype=torch.bool)
        chosen = chosen.scatter(3, lists.long().masked_fill(lists < 0, blocks), True)
        chosen = chosen if self.block == 1 else chosen.repeat_interleave(self.block, 3)
        groups, chosen = lists.shape[1], chosen[..., :keys]
        return chosen if groups == 1 else chosen.repeat_interleave(heads // groups, 1)

    def suit(self, heads: int, key_heads: int, keys: int) -> bool:
        """Whether the call should take these as lists, and not as a mask."""
        _, queries, groups, count = self.entries.shape
        if key_heads % groups:
            return False
        if key_heads < heads or torch.compiler.is_exporting():  # An export must serve any length.
            return True
        return queries * count * self.block <= _MOST_FETCHES * keys

    def options(self, pattern: Pattern, key_heads: int) -> dict[str, Any]:
        """The arguments of `rapt.attention` for the listed keys that `pattern` shows."""
        entries, groups = self.entries, self.entries.shape[2]
        if self.block == 1 and pattern.can_look_up():
            entries, options = _shown(entries, pattern), {}
        else:
            options = pattern.options()
        if groups not in (1, key_heads):
            entries = entries.repeat_interleave(key_heads // groups, 2)
        return options | {"key_indices": entries, "index_block": self.block}


def _shown(entries: Tensor, pattern: Pattern) -> Tensor:
    """The lists less the keys that `pattern` hides."""
    if pattern.is_only_a_band() and not pattern.has_band():
        return entries
    return entries.where(pattern.shows(entries.clamp(min=0)), -1)


def read_lists(
    name: str, indices: Tensor, block: int, shape: tuple[int, int, int], heads: int
) -> KeyLists:
    """Transformers scatters its lists into a mask, so a repeated entry counts once."""
    batch, queries, keys = shape
    lists = indices[:, None] if indices.ndim == 3 else indices
    if (
        lists.ndim != 4
        or lists.shape[0] not in (1, batch)
        or lists.shape[2] != queries
        or heads % lists.shape[1]
    ):
        raise ValueError(
            f"{name} has shape {tuple(indices.shape)}, but must be (batch, {queries} queries, n) "
            f"or (batch, a divisor of {heads} heads, {queries} queries, n)"
        )
    lists, blocks = lists.transpose(1, 2), -(-keys // block)
    ordered = lists.where(lists >= 0, blocks).clamp(max=blocks).int().contiguous().sort().values
    before = torch.nn.functional.pad(ordered, (1, 0), value=-1)[..., :-1]
    entries = ordered.where((ordered != before) & (ordered < blocks), -1)
    return KeyLists(entries.expand(batch, -1, -1, -1), block)


def window_and_pool(window: Pattern, pool: Tensor, most: int | None) -> KeyLists:
    """One list for a causal window and for the keys that follow the window's own.

    Args:
        window: The pattern of the first keys.
        pool: Boolean (B, Sq, further keys).
        most: A bound on the further keys that one query sees, if there is one.
    """
    assert window.left is not None
    (batch, queries, first), size, device = window.shape, pool.shape[2], pool.device
    back = torch.arange(-min(window.left, first - 1), 1, device=device)
    recent = (torch.arange(queries, device=device) + window.offset).view(1, -1, 1, 1) + back
    recent = recent.where((recent >= 0) & (recent < first), -1).int().expand(batch, -1, -1, -1)
    recent = _shown(recent, window)

    ranks = torch.arange(1, (size if most is None else min(most, size)) + 1, device=device)
    ranks = ranks.int().expand(*pool.shape[:2], -1).contiguous()
    places = torch.searchsorted(pool.cumsum(2, dtype=torch.int32), ranks, out_int32=True)
    further = (places + first).where(places < size, -1).expand(batch, -1, -1)
    return KeyLists(torch.cat([recent, further[:, :, None]], 3))
