"""Cuts an attention call into chunks: some of its sequences, and some of their queries.

A chunk is an ordinary dense call, in which packed sequences are padded. Only `plan` reads from the
device, and only the lengths of packed sequences.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rapt import _composite

SCORES = 2**24  # In a chunk, unless `_ROW_STEP` queries of one sequence have more.
_ROW_STEP = 16  # Dropout's origin must be a multiple of it.

# The side whose tokens a tensor follows.
_SIDES = {"q": "q", "dout": "q", "dlse": "q", "key_indices": "q", "k": "k", "v": "k"}
_LIKE_SCORES = ("bias", "second_bias", "mask", "dweights")
# How many axes follow the batch axes. Every chunk gets the whole of any other tensor.
_INNER_AXES = dict.fromkeys(("q", "k", "v", "dout", "key_indices", *_LIKE_SCORES), 3)
_INNER_AXES |= {"dlse": 2, "alibi_slopes": 1, "seqlens_q": 0, "seqlens_k": 0, "q_offsets": 0}


def _narrowed(x: Tensor, axis: int, span: range) -> Tensor:
    """An axis on which x broadcasts stays as it is."""
    broadcasts = x.dim() < -axis or x.shape[axis] == 1
    return x if broadcasts else x.narrow(axis, span.start, len(span))


def _as_slice(span: range, size: int) -> slice:
    return slice(None) if size == 1 else slice(span.start, span.stop)


@dataclass(frozen=True)
class Chunk:
    """`call` is always the tensors and options of the whole call, by name."""

    batch: tuple[int, ...]  # The batch axes of the whole call.
    sequences: range  # On the first of them.
    rows: range
    columns: range  # All that these sequences have.

    def _token_axis(self, name: str, call: dict[str, Any]) -> int:
        """In a dense tensor."""
        is_heads_first = call["layout"] == "bhsd" and name != "key_indices"
        return -1 if name == "dlse" else -2 if is_heads_first else -3

    def _span(self, side: str) -> range:
        return self.rows if side == "q" else self.columns

    def _tokens(self, name: str, x: Tensor, call: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        """If x is packed: a view with the tokens first, and the index of this chunk's tokens."""
        if name not in _SIDES or (offsets := call.get(f"cu_seqlens_{_SIDES[name]}")) is None:
            return None
        x = x.transpose(0, 1) if name == "dlse" else x
        starts = offsets[self.sequences.start : self.sequences.stop]
        return x, _composite.token_index(starts, self._span(_SIDES[name]), len(x)).flatten()

    def _view(self, name: str, x: Tensor, call: dict[str, Any]) -> Tensor:
        if name not in _INNER_AXES or (name == "mask" and "packed_mask_shape" in call):
            return x
        x = _narrowed(x, -_INNER_AXES[name] - len(self.batch), self.sequences)
        if name in _LIKE_SCORES:
            return _narrowed(_narrowed(x, -2, self.rows), -1, self.columns)
        is_by_query = _SIDES.get(name) == "q"
        return _narrowed(x, self._token_axis(name, call), self.rows) if is_by_query else x

    def take(self, name: str, x: Tensor, call: dict[str, Any]) -> Tensor:
        """This chunk's part of x, which is shaped like the tensor of that name."""
        if (packed := self._tokens(name, x, call)) is None:
            return self._view(name, x, call)
        x, index = packed
        shape = (len(self.sequences), len(self._span(_SIDES[name])), *x.shape[1:])
        return x.index_select(0, index).view(shape).movedim(1, self._token_axis(name, call))

    def add(self, name: str, total: Tensor, part: Tensor, call: dict[str, Any]) -> None:
        """The transpose of `take`. Padding must be 0, since it lands on other tokens."""
        if (packed := self._tokens(name, total, call)) is None:
            self._view(name, total, call).add_(part)
            return
        total, index = packed
        part = part.movedim(self._token_axis(name, call), 1)
        total.index_add_(0, index, part.reshape(len(index), *total.shape[1:]))

    def placement(self, call: dict[str, Any]) -> dict[str, Any]:
        """The arguments that tell the formula where the parts from `take` lie in the call."""
        lengths: dict[str, Any] = {}
        changes: dict[str, Any] = {"cu_seqlens_q": None, "cu_seqlens_k": None}
        for side in "qk":
            if (used := _lengths(side, call)) is None:
                lengths[side] = call[side].shape[self._token_axis(side, call)]
            else:
                lengths[side] = self._view("seqlens_q", used, call).long()
                changes[f"seqlens_{side}"] = lengths[side] - self._span(side).start

        if "q_offsets" in call:
            offset = self._view("q_offsets", call["q_offsets"], call).long()
        else:
            offset = call.get("q_offset", lengths["k"] - lengths["q"])
        changes["q_offsets" if isinstance(offset, Tensor) else "q_offset"] = (
            offset + self.rows.start
        )
        changes["start"] = (self.sequences.start * math.prod(self.batch[1:]), self.rows.start)

        if (shape := call.get("packed_mask_shape")) is not None:
            spans = (self.sequences, self.rows, self.columns)
            changes["mask_window"] = tuple(map(_as_slice, spans, (shape[0], *shape[-2:])))
        return changes


def _lengths(side: str, call: dict[str, Any]) -> Tensor | None:
    offsets, lengths = call.get(f"cu_seqlens_{side}"), call.get(f"seqlens_{side}")
    return offsets.diff() if lengths is None and offsets is not None else lengths


def _groups(
    rows: list[int], columns: list[int], width: int, scores: int
) -> Iterator[tuple[range, int, int]]:
    """Runs of sequences that have at most so many scores when padded, and their padded lengths.

    A length counts as at least `width`, the head size, so that padded q, k and v are bounded too.
    """
    first, height, length = 0, 0, 0
    for i, (own_height, own_length) in enumerate(zip(rows, columns, strict=True)):
        size = max(height, own_height, width) * max(length, own_length, width)
        if i > first and (i + 1 - first) * size > scores:
            yield range(first, i), height, length
            first, height, length = i, 0, 0
        height, length = max(height, own_height), max(length, own_length)
    yield range(first, len(rows)), height, length


def plan(call: dict[str, Any]) -> list[Chunk]:
    """Chunks that cover every query once. There are none if the call is best taken whole."""
    q, offsets = call["q"], call.get("cu_seqlens_q")
    batch = tuple(q.shape[:-3]) if offsets is None else (len(offsets) - 1,)
    token_axis, head_axis = (-2, -3) if call["layout"] == "bhsd" else (-3, -2)
    matrices = math.prod(batch[1:]) * q.shape[head_axis if offsets is None else -2]

    def padded_lengths(side: str) -> list[int]:
        lengths = _lengths(side, call) if f"cu_seqlens_{side}" in call else None
        return [call[side].shape[token_axis]] * batch[0] if lengths is None else lengths.tolist()

    rows, columns = map(padded_lengths, "qk")
    if batch[0] * matrices * max(rows, default=0) * max(columns, default=0) <= SCORES:
        return []
    chunks = []
    for sequences, height, length in _groups(rows, columns, q.shape[-1], SCORES // matrices):
        fitting = SCORES // (len(sequences) * matrices * max(length, 1))
        step = fitting if fitting >= height else fitting // _ROW_STEP * _ROW_STEP
        step = max(step, _ROW_STEP)
        for first in range(0, height, step):
            span = range(first, min(first + step, height))
            chunks.append(Chunk(batch, sequences, span, range(length)))
    return chunks
