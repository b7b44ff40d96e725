"""Which keys each query sees, in the terms of `rapt.attention`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._sdpa import without_repeats


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The intersection of two boolean masks, where None masks nothing."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


@dataclass(eq=False)
class Pattern:
    """The intersection of a band, a boolean mask and a division into sequences."""

    shape: tuple[int, int, int]  # (B, Sq, Sk).
    device: torch.device
    left: int | None = None  # How many keys a query sees before its position. None is no limit.
    right: int | None = None  # The same after its position, so 0 is causal.
    offset: int | Tensor = 0  # The position of the first query among the keys.
    visible: Tensor | None = None  # Boolean, broadcasting to (B, H, Sq, Sk).
    segments: Tensor | None = None  # (B, S): each token's sequence, rising along each row.

    def __post_init__(self) -> None:
        self.visible = None if self.visible is None else without_repeats(self.visible)
        # All layers share these. A compiled graph does without, and merges their identical work.
        self.prepared: dict[str, Any] | None = None
        self.packing: tuple[Tensor, Tensor, dict[str, Any]] | None = None

    def has_band(self) -> bool:
        return self.left is not None or self.right is not None

    def is_aligned(self) -> bool:
        """Whether the last query is known to sit at the last key."""
        _, queries, keys = self.shape
        return not isinstance(self.offset, Tensor) and self.offset == keys - queries

    def _band(self) -> Tensor | None:
        _, queries, keys = self.shape
        position = torch.arange(queries, device=self.device).view(1, 1, -1, 1) + self.offset
        key = torch.arange(keys, device=self.device)
        return both(
            None if self.left is None else key >= position - self.left,
            None if self.right is None else key <= position + self.right,
        )

    def _outside_band(self) -> Tensor | None:
        """The parts that only a mask can express."""
        if self.segments is None:
            return self.visible
        same = self.segments[:, None, :, None] == self.segments[:, None, None, :]
        return both(self.visible, same)

    def dense(self) -> Tensor | None:
        """The whole pattern as one boolean mask."""
        return both(self._band(), self._outside_band())

    def restricted(self, visible: Tensor | None) -> "Pattern":
        visible = both(self.visible, visible)
        return Pattern(
            self.shape, self.device, self.left, self.right, self.offset, visible, self.segments
        )

    def rows(self, start: int, stop: int) -> "Pattern":
        visible = self._outside_band()
        if visible is not None and visible.shape[2] != 1:
            visible = visible[:, :, start:stop]
        shape = (self.shape[0], stop - start, self.shape[2])
        return Pattern(shape, self.device, self.left, self.right, self.offset + start, visible)

    def to(self, device: torch.device) -> "Pattern":
        parts: list[Any] = [self.offset, self.visible, self.segments]
        parts = [x.to(device) if isinstance(x, Tensor) else x for x in parts]
        return Pattern(self.shape, device, self.left, self.right, *parts)

    def band_options(self) -> dict[str, Any]:
        causal = self.right == 0
        window = (self.left, None if causal else self.right)
        return {"causal": causal, "window": None if window == (None, None) else window}

    def options(self) -> dict[str, Any]:
        """The arguments of `rapt.attention` that select this pattern."""
        if torch.compiler.is_compiling():
            return self._prepare()
        if self.prepared is None:
            self.prepared = self._prepare()
        return self.prepared

    def _prepare(self) -> dict[str, Any]:
        batch, queries, keys = self.shape
        options: dict[str, Any] = {}
        mask = self._outside_band()
        if self.has_band() and queries == 1:
            # Decoding takes the simplest kernel. A cache that grows holds no key outside the band.
            if not (self.is_aligned() and (self.left is None or self.left >= keys - 1)):
                mask = both(self._band(), mask)
        elif self.has_band():
            options = self.band_options()
            if isinstance(self.offset, Tensor):
                options["q_offset"] = self.offset.repeat(batch)
            elif not self.is_aligned():
                options["q_offset"] = self.offset
        if mask is not None:
            options["mask"] = rapt.pack_mask(mask)
        return options
