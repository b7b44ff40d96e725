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


def header(bits: Tensor) -> tuple[int, bool]:
    """The heap that the mask needs, even if `bits` are too few, and whether it is a copy of the
    previous build. It waits for the device."""
    heap_units, flags = bits[:_UNIT].view(torch.int64).tolist()
    return heap_units, flags >> 32 != 0


def tiles(bits: Tensor, shape: Sequence[int]) -> Tensor:
    """The place of each entry's tile: (..., rows of entries, columns of entries)."""
    *matrices, rows, columns = shape
    count, rows, columns = math.prod(matrices), -(-rows // SIDE), -(-columns // SIDE)
    units = bits[: len(bits) // _UNIT * _UNIT].view(torch.int32).view(-1, 4)
    first_row = _FAULTS + (count + 3) // 4
    start, used = units[first_row : first_row + count * rows, :2, None].unbind(1)
    slot = torch.arange(-(-columns // _GROUP), device=bits.device)
    listed = units[(start + slot).where(slot < used, 0)]
    # Unused slots go to a spare column.
    index = listed[..., 0].long().where(slot < used, len(slot))[..., None].expand(-1, -1, 4)
    groups = units.new_zeros(count * rows, len(slot) + 1, 4).scatter(1, index, listed)
    _, visible, partial, first_tile = groups[:, :-1, :, None].unbind(2)
    bit = torch.arange(_GROUP, dtype=torch.int32, device=bits.device)
    visible, partial = visible >> bit & 1, partial >> bit & 1
    own = first_tile + (partial.cumsum(-1, dtype=torch.int32) - 1) * _TILE_UNITS
    places = own.where(partial != 0, MASKED_TILE + visible * _TILE_UNITS)
    return places.flatten(1)[:, :columns].reshape(*matrices, rows, columns)


def block_starts(bits: Tensor, shape: Sequence[int], row: Tensor, column: Tensor) -> Tensor:
    """The first byte of the bit block of each score. `row` and `column` broadcast together."""
    tile = tiles(bits, shape)[..., row // SIDE, column // SIDE].long()
    return tile * _UNIT + (row % SIDE // 16 * 4 + column % SIDE // 16) * 32
