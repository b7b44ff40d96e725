"""Which keys each query sees, in the terms of `rapt.attention`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

import rapt
from rapt._mask_build import Request, try_prepare
from rapt._sdpa import without_repeats


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The intersection of two boolean masks, where None masks nothing."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


@dataclass(eq=False)
class Rule:
    """A mask function of transformers, and the positions of the first query and key."""

    function: Callable[..., Any]
    device: torch.device  # Of the tensors that it captures.
    q_offset: int | Tensor = 0
    kv_offset: int = 0
    use_vmap: bool = False  # Whether it only takes single positions.

    def shows(self, b: Any, h: Any, i: Any, j: Any) -> Any:
        return self.function(b, h, i + self.q_offset, j + self.kv_offset)

    def from_row(self, start: int) -> "Rule":
        return Rule(
            self.function, self.device, self.q_offset + start, self.kv_offset, self.use_vmap
        )

    def dense(self, shape: tuple[int, int, int]) -> Any:
        return masking_utils.sdpa_mask(
            batch_size=shape[0],
            q_length=shape[1],
            kv_length=shape[2],
            q_offset=self.q_offset,
            kv_offset=self.kv_offset,
            mask_function=self.function,
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )


def same_sequence(of_queries: Tensor, of_keys: Tensor) -> Rule:
    """From the (B, Sq) and (B, Sk) numbers of the tokens' sequences."""
    return Rule(lambda b, h, i, j: of_queries[b, i] == of_keys[b, j], of_queries.device)


@dataclass(eq=False)
class Pattern:
    """The intersection of a band, a boolean mask, a division into sequences, and other rules."""

    shape: tuple[int, int, int]  # (B, Sq, Sk).
    device: torch.device
    left: int | None = None  # How many keys a query sees before its position. None is no limit.
    right: int | None = None  # The same after its position, so 0 is causal.
    offset: int | Tensor = 0  # The position of the first query among the keys.
    visible: Tensor | None = None  # Boolean, broadcasting to (B, H, Sq, Sk).
    segments: Tensor | None = None  # (B, S): each token's sequence, rising along each row.
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        self.visible = None if self.visible is None else without_repeats(self.visible)
        self.blocks: rapt.PackedMask | None = None  # All but the band, if it was built beforehand.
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
        query = torch.arange(queries, device=self.device).view(1, 1, -1, 1)
        return self._in_band(query, torch.arange(keys, device=self.device))

    def _in_band(self, query: Tensor, key: Tensor) -> Tensor | None:
        position = query + self.offset
        return both(
            None if self.left is None else key >= position - self.left,
            None if self.right is None else key <= position + self.right,
        )

    def _all_rules(self) -> tuple[Rule, ...]:
        if self.segments is None:
            return self.rules
        return (*self.rules, same_sequence(self.segments, self.segments))

    def _outside_band(self) -> Tensor | None:
        """The parts that only a mask can express."""
        visible = self.visible
        for rule in self._all_rules():
            visible = both(visible, without_repeats(rule.dense(self.shape)).to(self.device))
        return visible

    def try_blocks(self) -> rapt.PackedMask | None:
        """The same as a block mask, if that saves memory and Rapt can trace the rules."""
        (batch, queries, keys), rules, visible = self.shape, self._all_rules(), self.visible
        if not rules or queries == 1 or torch.jit.is_tracing():
            return None
        if visible is not None and (visible.shape[1] != 1 or visible.shape[2] != 1):
            return None
        padding = None if visible is None else visible[:, 0, 0].expand(batch, keys)

        def function(b: Any, h: Any, i: Any, j: Any) -> Any:
            shown = rules[0].shows(b, h, i, j)
            for rule in rules[1:]:
                shown = shown & rule.shows(b, h, i, j)
            return shown if padding is None else shown & padding[b, j]

        request = Request(function, (batch, 1, queries, keys), (128, 128), self.device, (batch,), 1)
        blocks = try_prepare(request)
        return None if isinstance(blocks, str) else blocks

    def dense(self) -> Tensor | None:
        """The whole pattern as one boolean mask."""
        return both(self._band(), self._outside_band())

    def is_only_a_band(self) -> bool:
        return self.visible is None and self.segments is None and not self.rules

    def can_look_up(self) -> bool:
        """Whether `shows` works: all heads see the same, and the rules take tensors of indices."""
        is_shared = self.visible is None or self.visible.shape[1] == 1
        return is_shared and not any(rule.use_vmap for rule in self.rules)

    def shows(self, keys: Tensor) -> Any:
        """Whether each query sees each of its (B, Sq, any, n) keys. It must hide some."""
        batch = torch.arange(self.shape[0], device=self.device).view(-1, 1, 1, 1)
        query = torch.arange(self.shape[1], device=self.device).view(1, -1, 1, 1)
        shown = self._in_band(query, keys)
        if self.visible is not None:
            shown = both(shown, self.visible[:, 0].expand(self.shape)[batch, query, keys])
        for rule in self._all_rules():
            places = (x.to(rule.device) for x in (batch, batch.new_zeros(1), query, keys.long()))
            shown = both(shown, rule.shows(*places).to(self.device))
        return shown

    def restricted(self, visible: Tensor | None, *rules: Rule) -> "Pattern":
        parts = (both(self.visible, visible), self.segments, (*self.rules, *rules))
        return Pattern(self.shape, self.device, self.left, self.right, self.offset, *parts)

    def rows(self, start: int, stop: int) -> "Pattern":
        visible = self.visible
        if visible is not None and visible.shape[2] != 1:
            visible = visible[:, :, start:stop]
        shape = (self.shape[0], stop - start, self.shape[2])
        parts = (visible, None, tuple(rule.from_row(start) for rule in self._all_rules()))
        return Pattern(shape, self.device, self.left, self.right, self.offset + start, *parts)

    def to(self, device: torch.device) -> "Pattern":
        parts: list[Any] = [self.offset, self.visible, self.segments, self.rules]
        parts = [x.to(device) if isinstance(x, Tensor) else x for x in parts]
        moved, blocks = Pattern(self.shape, device, self.left, self.right, *parts), self.blocks
        if blocks is not None:
            moved.blocks = rapt.PackedMask(blocks.bits.to(device), blocks.shape, blocks.sparse)
        return moved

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
        blocks = self.try_blocks() if self.blocks is None else self.blocks
        mask = self._outside_band() if blocks is None else None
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
        if blocks is not None or mask is not None:
            options["mask"] = blocks if mask is None else rapt.pack_mask(mask)
        return options
