"""What each rank of a ring computes and sends: a pure function of the problem's geometry.

The scores between one rank's queries and another's keys are divided into blocks, each of which is
one ordinary attention call. Blocks leave out the regions that causality, a window or the end of a
document masks, and keys that belong to no block are not sent. Both ends of a transfer work out the
same blocks, so no sizes pass between them.
"""

import functools
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rapt.distributed._sharding import chunks

DROPOUT_GRID = 16  # A call can enter the dropout pattern only at multiples of this row and column.


@dataclass(frozen=True)
class Side:
    """The queries, or the keys, of the whole problem."""

    length: int
    starts: tuple[int, ...] | None = None  # Of packed documents, and then the end of the last.
    used: tuple[int, ...] | None = None  # For each sequence of a padded batch.

    def span(self, document: int) -> range:
        """The rows in use in a document, or in any sequence of a batch."""
        if self.starts is not None:
            return range(self.starts[document], self.starts[document + 1])
        return range(max(self.used) if self.used else self.length)

    def document_at(self, row: int) -> int:
        return bisect_right(self.starts, row) - 1 if self.starts is not None else 0


@dataclass(frozen=True)
class Geometry:
    ranks: int
    q: Side
    k: Side
    q_offsets: tuple[int, ...]  # For each sequence or document.
    left: int | None = None
    right: int | None = None  # 0 if causal.
    scores_read_positions: bool = False  # Then even an unmasked block needs its offset.
    dropout: bool = False


@dataclass(frozen=True)
class Block:
    """One attention call. `rows` and `keys` count within the shards that hold them."""

    rows: range
    keys: range
    documents: range | None  # None unless the problem is packed.
    # Options of the call. A list stands for a tensor.
    options: dict[str, Any] = field(default_factory=dict)
    # Rows and keys to put in front, which move the call's corner on to the dropout grid.
    row_padding: int = 0
    key_padding: int = 0


@dataclass(frozen=True)
class Step:
    """A rank's queries meet the keys of `source`, while those of `target` meet this rank's keys."""

    source: int
    blocks: tuple[Block, ...]
    target: int
    target_blocks: tuple[Block, ...]


def keys_of(blocks: tuple[Block, ...]) -> range:
    """The one range of a shard's keys that is sent for these blocks."""
    starts, stops = [x.keys.start for x in blocks], [x.keys.stop for x in blocks]
    return range(min(starts, default=0), max(stops, default=0))


@functools.lru_cache(maxsize=16)
def schedule(geometry: Geometry, rank: int) -> tuple[Step, ...]:
    """A rank's steps. The first is on its own keys, and the nearest ranks follow.

    Windows and documents mostly need only those ranks, whose transfers then overlap the first step.
    """
    count = geometry.ranks
    steps = []
    for shift in sorted(range(count), key=lambda shift: min(shift, count - shift)):
        source, target = (rank - shift) % count, (rank + shift) % count
        mine, theirs = _blocks(geometry, rank, source), _blocks(geometry, target, rank)
        steps.append(Step(source, mine, target, theirs))
    return tuple(steps)


def _moved(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def _within(rows: range, bounds: range) -> range:
    return range(max(rows.start, bounds.start), min(rows.stop, bounds.stop))


def _runs(side: Side, rank: int, count: int) -> list[tuple[range, int]]:
    """A rank's unbroken runs of tokens, each with the shift from its rows to the shard's."""
    early, late = chunks(side.length, rank, count)
    if early.stop == late.start:
        return [(range(early.start, late.stop), -early.start)]
    return [(early, -early.start), (late, len(early) - late.start)]


def _blocks(geometry: Geometry, query_rank: int, key_rank: int) -> tuple[Block, ...]:
    found: list[Block] = []
    for rows, row_shift in _runs(geometry.q, query_rank, geometry.ranks):
        for keys, key_shift in _runs(geometry.k, key_rank, geometry.ranks):
            for x in _blocks_between(geometry, rows, keys):
                block = replace(x, rows=_moved(x.rows, row_shift), keys=_moved(x.keys, key_shift))
                while found and (joined := _joined(found[-1], block)):
                    found.pop()
                    block = joined
                found.append(block)
    return tuple(found)


def _joined(first: Block, second: Block) -> Block | None:
    """Two neighbouring blocks as one, if neither has options that depend on position."""
    if first.options or second.options or first.documents != second.documents:
        return None
    if first.rows == second.rows and first.keys.stop == second.keys.start:
        return replace(first, keys=range(first.keys.start, second.keys.stop))
    if first.keys == second.keys and first.rows.stop == second.rows.start:
        return replace(first, rows=range(first.rows.start, second.rows.stop))
    return None


def _blocks_between(geometry: Geometry, rows: range, keys: range) -> Iterator[Block]:
    """The blocks between two runs, counted along the whole sequence."""
    q, k = geometry.q, geometry.k
    if not (rows and keys and geometry.q_offsets):
        return
    first = max(q.document_at(rows[0]), k.document_at(keys[0]))
    last = min(q.document_at(rows[-1]), k.document_at(keys[-1]))
    if first > last:
        return
    # Only the first document can have begun before a run. It then needs a call of its own, since
    # the documents of a packed call all start at the corner of their dropout patterns.
    if first == last or q.span(first).start < rows.start or k.span(first).start < keys.start:
        yield from _rectangle(geometry, rows, keys, first)
        first += 1
    if first == last:
        yield from _rectangle(geometry, rows, keys, first)
    elif first < last:
        yield from _packed(geometry, rows, keys, range(first, last + 1))


def _position_options(geometry: Geometry, offsets: list[int], is_masked: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if is_masked:
        options["window"] = (geometry.left, geometry.right)
    if is_masked or geometry.scores_read_positions:
        options["q_offset"] = offsets[0] if len(set(offsets)) == 1 else offsets
    return options


def _trimmed(rows: range, start: int, stop: int) -> range:
    """The rows from `start` to `stop`, widened to the dropout grid where that saves padding."""
    if not _within(rows, range(start, stop)):
        return range(0)
    return _within(rows, range(start - start % DROPOUT_GRID, stop))


def _rectangle(geometry: Geometry, rows: range, keys: range, document: int) -> Iterator[Block]:
    """The visible part of one document, or of all the sequences of a batch."""
    packed = geometry.q.starts is not None
    offsets = geometry.q_offsets[document : document + 1] if packed else geometry.q_offsets
    q_span, k_span = geometry.q.span(document), geometry.k.span(document)
    rows = _moved(_within(rows, q_span), -q_span.start)
    keys = _moved(_within(keys, k_span), -k_span.start)
    if not (rows and keys):
        return

    # In a sequence with this offset, row r sees the keys from r + offset - left to
    # r + offset + right.
    least, most = min(offsets), max(offsets)
    left = rows.stop + most if geometry.left is None else geometry.left
    right = keys.stop - least if geometry.right is None else geometry.right
    rows, keys = (
        _trimmed(rows, keys.start - most - right, keys.stop - least + left),
        _trimmed(keys, rows.start + least - left, rows.stop + most + right),
    )
    if not (rows and keys):
        return
    is_masked = keys[0] < rows[-1] + most - left or keys[-1] > rows[0] + least + right

    row_padding, key_padding = (x.start % DROPOUT_GRID * geometry.dropout for x in (rows, keys))
    first_row, first_key = rows.start - row_padding, keys.start - key_padding
    options = _position_options(geometry, [x + first_row - first_key for x in offsets], is_masked)
    if geometry.dropout:
        options["origin"] = (document, 0, first_row, first_key)
    for name, used, start, stop in (
        ("seqlens_q", geometry.q.used, first_row, rows.stop),
        ("seqlens_k", geometry.k.used, first_key, keys.stop),
    ):
        if used and min(used) < stop:
            options[name] = [len(range(start, min(x, stop))) for x in used]
    yield Block(
        _moved(rows, q_span.start),
        _moved(keys, k_span.start),
        range(document, document + 1) if packed else None,
        options,
        row_padding,
        key_padding,
    )


def _packed(geometry: Geometry, rows: range, keys: range, documents: range) -> Iterator[Block]:
    """Documents that all begin within both runs. The last may end beyond them."""
    is_masked = geometry.left is not None or geometry.right is not None
    options = _position_options(geometry, [geometry.q_offsets[x] for x in documents], is_masked)
    if geometry.dropout:
        options["origin"] = (documents.start, 0, 0, 0)
    extents = []
    for name, side, run in (("cu_seqlens_q", geometry.q, rows), ("cu_seqlens_k", geometry.k, keys)):
        starts = [side.span(x).start for x in documents]
        starts.append(min(side.span(documents[-1]).stop, run.stop))
        options[name] = [x - starts[0] for x in starts]
        extents.append(range(starts[0], starts[-1]))
    if all(extents):
        yield Block(extents[0], extents[1], documents, options)
