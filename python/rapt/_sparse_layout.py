"""Reads a built block mask with PyTorch's operations. src/rules/sparse_mask.hpp has the layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

SIDE = 64  # Of an entry.
_UNIT, _GROUP, _TILE_UNITS = 16, 32, 32
MASKED_TILE = 1
VISIBLE_TILE = MASKED_TILE + _TILE_UNITS
_FAULTS = VISIBLE_TILE + _TILE_UNITS + 64
_ALL = slice(None)


def header(bits: Tensor) -> tuple[int, bool]:
    """The heap that the mask needs, even if `bits` are too few, and whether it is a copy of the
    previous build. It waits for the device."""
    heap_units, flags = bits[:_UNIT].view(torch.int64).tolist()
    return heap_units, flags >> 32 != 0


def tiles(
    bits: Tensor, shape: Sequence[int], sequences: slice = _ALL, entry_rows: slice = _ALL
) -> Tensor:
    """The place of each entry's tile: (..., rows of entries, columns of entries), or a window."""
    *matrices, rows, columns = shape
    count, rows, columns = math.prod(matrices), -(-rows // SIDE), -(-columns // SIDE)
    units = bits[: len(bits) // _UNIT * _UNIT].view(torch.int32).view(-1, 4)
    first_row = _FAULTS + (count + 3) // 4
    lists = units[first_row : first_row + count * rows].view(*matrices, rows, 4)
    lists = lists[sequences][..., entry_rows, :]
    start, used = lists.flatten(0, -2)[:, :2, None].unbind(1)
    slot = torch.arange(-(-columns // _GROUP), device=bits.device)
    listed = units[(start + slot).where(slot < used, 0)]
    # Unused slots go to a spare column.
    index = listed[..., 0].long().where(slot < used, len(slot))[..., None].expand(-1, -1, 4)
    groups = units.new_zeros(len(start), len(slot) + 1, 4).scatter(1, index, listed)
    _, visible, partial, first_tile = groups[:, :-1, :, None].unbind(2)
    bit = torch.arange(_GROUP, dtype=torch.int32, device=bits.device)
    visible, partial = visible >> bit & 1, partial >> bit & 1
    own = first_tile + (partial.cumsum(-1, dtype=torch.int32) - 1) * _TILE_UNITS
    places = own.where(partial != 0, MASKED_TILE + visible * _TILE_UNITS)
    return places.flatten(1)[:, :columns].reshape(*lists.shape[:-1], columns)


def block_starts(
    bits: Tensor, shape: Sequence[int], sequences: slice, rows: slice, row: Tensor, column: Tensor
) -> Tensor:
    """The first byte of the bit block of each score. `row` and `column` broadcast together.

    Only the lists of these `sequences` and `rows` are read, so `row` must lie among the latter.
    """
    first, end, _ = rows.indices(shape[-2])
    places = tiles(bits, shape, sequences, slice(first // SIDE, -(-end // SIDE)))
    tile = places[..., row // SIDE - first // SIDE, column // SIDE].long()
    return tile * _UNIT + (row % SIDE // 16 * 4 + column % SIDE // 16) * 32
