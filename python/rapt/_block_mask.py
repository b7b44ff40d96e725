"""`BlockMask` and `create_block_mask`, with the signatures and meanings of FlexAttention's."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from rapt import _composite, _sparse_layout
from rapt._call import Flat, PackedMask, check_tensors
from rapt._loan import Loan
from rapt._mask_build import (
    LIST_NAMES,
    NO_LISTS,
    SizeCheck,
    is_capturing,
    is_noop,
    noop_mask,
    prepare,
)

MaskMod = Callable[..., Any]
BlockSize = int | tuple[int, int]


def _pair(block_size: BlockSize) -> tuple[int, int]:
    sizes = tuple(block_size) if isinstance(block_size, (tuple, list)) else (block_size,) * 2
    if len(sizes) != 2 or not all(isinstance(x, int) and x >= 1 for x in sizes):
        raise ValueError(f"BLOCK_SIZE must be a positive int or a pair, but is {block_size!r}")
    return sizes[0], sizes[1]


def _as_list(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The counts and indices of a boolean matrix of blocks."""
    order = blocks.byte().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), order.int().contiguous()


def _as_blocks(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Undoes `_as_list`."""
    in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = indices.long().where(in_use, columns)
    blocks = in_use.new_zeros(*places.shape[:-1], columns + 1)
    return blocks.scatter(-1, places, True)[..., :columns]


def _pooled(seen: Tensor, size: tuple[int, ...]) -> Tensor:
    """Whether each block of this size has a True."""
    padded = pad(seen, (0, -seen.shape[-1] % size[1], 0, -seen.shape[-2] % size[0]))
    return padded.unflatten(-1, (-1, size[1])).any(-1).unflatten(-2, (-1, size[0])).any(-2)


def _classify(packed: PackedMask, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Which blocks have a visible score, and which are full. One that overhangs is not full."""
    rows, columns = packed.shape[-2:]
    if size[0] % _sparse_layout.SIDE or size[1] % _sparse_layout.SIDE:
        shown = _composite.unpacked(packed.bits, packed.shape, packed.sparse)
        visible, masked = _pooled(shown, size), _pooled(~shown, size)
    else:
        tiles = _sparse_layout.tiles(packed.bits, packed.shape)
        entries = tuple(x // _sparse_layout.SIDE for x in size)
        visible = _pooled(tiles != _sparse_layout.MASKED_TILE, entries)
        masked = _pooled(tiles != _sparse_layout.VISIBLE_TILE, entries)
    masked[..., rows // size[0] :, :] = True
    masked[..., columns // size[1] :] = True
    return visible, ~masked


def _must_be_set(*positions: Any) -> Any:
    raise RuntimeError("a sliced BlockMask has other positions, so set its mask_mod before use")


def _list_property(slot: int) -> Any:
    def replace(self: "BlockMask", value: Tensor | None) -> None:
        lists = self._lent_lists()
        self._decide_by((*lists[:slot], value, *lists[slot + 1 :]))

    return property(lambda self: self._lent_lists()[slot], replace)


def _as_lists(matrices: Iterable[Tensor | None]) -> Flat:
    return tuple(y for x in matrices for y in ((None, None) if x is None else _as_list(x)))


def _transposed_property(slot: int) -> Any:
    return property(lambda self: self._transposed_lists()[slot])


class BlockMask:
    """A mask for `attention`, as in FlexAttention, from `create_block_mask` or `from_kv_blocks`.

    A score is visible if its block is in the full list, or if it is in the other list and
    `mask_mod` allows it. A call follows changes to the lists and to what `mask_mod` captures.
    """

    kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices = map(_list_property, range(4))
    q_num_blocks, q_indices, full_q_num_blocks, full_q_indices = map(_transposed_property, range(4))

    def __init__(
        self,
        seq_lengths: tuple[int, int],
        kv_num_blocks: Tensor | None,
        kv_indices: Tensor | None,
        full_kv_num_blocks: Tensor | None,
        full_kv_indices: Tensor | None,
        q_num_blocks: Tensor | None,
        q_indices: Tensor | None,
        full_q_num_blocks: Tensor | None,
        full_q_indices: Tensor | None,
        BLOCK_SIZE: BlockSize,
        mask_mod: MaskMod,
    ) -> None:
        """The transposed lists are not kept: they follow from the others when they are read."""
        self.seq_lengths = seq_lengths
        self.BLOCK_SIZE = _pair(BLOCK_SIZE)
        self._lists: Flat = (kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices)
        self._mask_mod = mask_mod
        self._has_q_blocks = q_indices is not None
        # Set while the function alone decides the mask: B, H, the device, and whether full blocks
        # get a list of their own. The lists are then only a description, made when they are read.
        self._rapt_source: tuple[int, int, torch.device, bool] | None = None
        self._loan: Loan | None = None

    @classmethod
    def from_kv_blocks(
        cls,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        BLOCK_SIZE: BlockSize = 128,
        mask_mod: MaskMod | None = None,
        seq_lengths: tuple[int, int] | None = None,
        compute_q_blocks: bool = True,
    ) -> "BlockMask":
        """A mask from lists of key blocks, in any order. It runs no kernel.

        Args:
            kv_num_blocks: (B, H, query blocks): how many of each row's indices are in use. B and H
                may be 1.
            kv_indices: (B, H, query blocks, n): the blocks in which `mask_mod` decides.
            full_kv_num_blocks: The same for further blocks, which are wholly visible.
            full_kv_indices: Likewise.
            BLOCK_SIZE: Any size, or a pair for (queries, keys).
            mask_mod: A function of (b, h, q, kv) that is True to attend. By default it always is.
            seq_lengths: Of the queries and keys. By default, the last two axes of `kv_indices`
                times the block size, so give it if n is less than the number of key blocks.
            compute_q_blocks: Whether `q_indices` and its kin can be read. Rapt never needs them.
        """
        lists = (kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices)
        check_tensors(lists, LIST_NAMES, 2)
        if (full_kv_num_blocks is None) != (full_kv_indices is None):
            raise ValueError("full_kv_num_blocks and full_kv_indices must be given together")
        if kv_indices.dim() < 2:
            raise ValueError(
                f"kv_indices has shape {tuple(kv_indices.shape)}, but needs 2 to 4 axes"
            )
        size = _pair(BLOCK_SIZE)
        if seq_lengths is None:
            seq_lengths = (kv_indices.shape[-2] * size[0], kv_indices.shape[-1] * size[1])
        function = noop_mask if mask_mod is None else mask_mod
        mask = cls(seq_lengths, *lists, None, None, None, None, size, function)
        mask._rapt_configure(compute_q_blocks)
        return mask

    @property
    def mask_mod(self) -> MaskMod:
        return self._mask_mod

    @mask_mod.setter
    def mask_mod(self, function: MaskMod) -> None:
        """As in PyTorch, the lists stay those of the old function."""
        self._decide_by(self._lent_lists())
        self._mask_mod = function

    @property
    def shape(self) -> tuple[int, ...]:
        matrices = self._lists[1].shape[:-2] if self._rapt_source is None else self._rapt_source[:2]
        return (*matrices, *self.seq_lengths)

    def numel(self) -> int:
        return math.prod(self.shape)

    def sparsity(self) -> float:
        """The percentage of the scores that lie in no listed block."""
        blocks = sum(int(x.sum()) for x in self._current_lists()[::2] if x is not None)
        return 100 * (1 - blocks * math.prod(self.BLOCK_SIZE) / self.numel())

    def to_dense(self) -> Tensor:
        """An int32 for each block: 1 if it is listed, else 0."""
        partial, full = self._blocks()
        return (partial if full is None else partial | full).int()

    def to(self, device: torch.device | str) -> "BlockMask":
        """As in PyTorch, the tensors that `mask_mod` captures stay where they are."""
        lists = [x if x is None else x.to(device) for x in self._current_lists()]
        return self._with_lists(lists, self.mask_mod, self.seq_lengths)

    def __getitem__(self, index: Any) -> "BlockMask":
        """Slices the batch, the heads and the blocks of queries, and keeps all three axes."""
        index = index if isinstance(index, tuple) else (index,)
        index = tuple(slice(i, i + 1 or None) if isinstance(i, int) else i for i in index[:3])
        lists: Any = [x if x is None else x[index] for x in self._current_lists()]
        queries = min(self.seq_lengths[0], lists[0].shape[-1] * self.BLOCK_SIZE[0])
        function = self.mask_mod if is_noop(self.mask_mod) else _must_be_set
        return self._with_lists(lists, function, (queries, self.seq_lengths[1]))

    def as_tuple(self, flatten: bool = True) -> Flat:
        """Without `flatten`, the arguments of the constructor, which are those of PyTorch's too."""
        lists = (*self._lent_lists(), *self._transposed_lists())
        if flatten:
            return (*self.seq_lengths, *lists, *self.BLOCK_SIZE, self.mask_mod)
        return (self.seq_lengths, *lists, self.BLOCK_SIZE, self.mask_mod)

    def to_string(self, grid_size: Any = (20, 20), limit: int = 4) -> str:
        """A picture of the blocks."""
        from torch.nn.attention import flex_attention

        return flex_attention.BlockMask.to_string(self, grid_size, limit)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        name = getattr(self.mask_mod, "__name__", self.mask_mod)
        return f"BlockMask(shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE}, mask_mod={name})"

    def _adjust(self, new_q_len: int, new_kv_len: int) -> "BlockMask":
        """The mask's top left corner."""
        self._review_loan()
        if self._rapt_source is not None:
            batch, heads, device, separate = self._rapt_source
            arguments = (batch, heads, new_q_len, new_kv_len, device, self.BLOCK_SIZE)
            return create_block_mask(self.mask_mod, *arguments, separate_full_blocks=separate)
        rows, columns = -(-new_q_len // self.BLOCK_SIZE[0]), -(-new_kv_len // self.BLOCK_SIZE[1])
        lists = _as_lists(x if x is None else x[..., :rows, :columns] for x in self._blocks())
        return self._with_lists(lists, self.mask_mod, (new_q_len, new_kv_len))

    def _with_lists(self, lists: Any, function: MaskMod, lengths: tuple[int, int]) -> "BlockMask":
        arguments: Flat = (*lists, self.BLOCK_SIZE, function, lengths, self._has_q_blocks)
        return self.from_kv_blocks(*arguments)

    def _blocks(self) -> Flat:
        """The partial and the full list, each as a boolean matrix or None."""
        lists, columns = self._current_lists(), -(-self.seq_lengths[1] // self.BLOCK_SIZE[1])
        pairs = (lists[:2], lists[2:])
        return tuple(None if x is None else _as_blocks(x, y, columns) for x, y in pairs)

    def _transposed_lists(self) -> Flat:
        if not self._has_q_blocks:
            return NO_LISTS
        return _as_lists(x if x is None else x.mT for x in self._blocks())

    def _current_lists(self) -> Flat:
        self._review_loan()
        if self._rapt_source is None:
            return self._lists
        batch, heads, device, separate = self._rapt_source
        packed = prepare(self, NO_LISTS, device, (batch,), heads, SizeCheck.NOW)
        blocks = _classify(packed, self.BLOCK_SIZE)
        visible, full = (x.expand(batch, heads, -1, -1) for x in blocks)
        return _as_lists((visible & ~full, full) if separate else (visible, None))

    def _lent_lists(self) -> Flat:
        """The same, such that a write to them changes the mask."""
        if is_compiling():
            return self._current_lists()
        with torch.inference_mode(False):
            lists = self._current_lists()
            if self._rapt_source is None:
                return lists
            if self._loan is None or self._loan.differs_from(lists):
                self._loan = Loan(lists)
            return self._loan.lend()

    def _review_loan(self) -> None:
        """It waits for the device, if lists have been lent."""
        if (loan := self._loan) is None:
            return
        is_over = loan.is_over()
        if loan.differs_from(loan.lists):
            self._decide_by(loan.lists)
        elif is_over:
            self._loan = None

    def _decide_by(self, lists: Flat) -> None:
        self._lists, self._rapt_source, self._loan = lists, None, None

    def __getstate__(self) -> dict[str, Any]:
        self._review_loan()
        return vars(self) | {"_loan": None}

    # For the rest of this module.

    def _rapt_configure(self, has_q_blocks: bool, source: Any = None) -> None:
        self._has_q_blocks, self._rapt_source = has_q_blocks, source

    def _rapt_lists(self) -> Flat:
        """Those that take part in deciding the mask."""
        if self._loan is not None and (is_compiling() or is_capturing(self._loan.lists[0].device)):
            return self._loan.deciding_lists()
        self._review_loan()
        return self._lists if self._rapt_source is None else NO_LISTS


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: BlockSize = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: Any = True,
) -> BlockMask:
    """The mask of a function, in time and memory that follow the scores which it leaves visible.

    It does not wait for the GPU. Its first use may, to learn how much memory a large mask needs.

    Args:
        mask_mod: A function of (b, h, q, kv) that is True to attend. It may do what a `score_mod`
            may, and capture tensors on `device`.
        B: The batch size, or None for any.
        H: The number of query heads, or None for any.
        Q_LEN: The number of queries. For packed sequences, at least that of the longest.
        KV_LEN: The same for the keys.
        device: By default the current GPU, or the CPU if there is none.
        BLOCK_SIZE: Of `kv_indices` and the other lists. It does not affect attention.
        _compile: Has no effect.
        separate_full_blocks: Whether the lists tell wholly visible blocks from the others.
        compute_dq_write_order: Has no effect: `deterministic` needs nothing from the mask.
        dq_kv_order: Likewise.
    """
    sizes = {"B": 1 if B is None else B, "H": 1 if H is None else H}
    sizes |= {"Q_LEN": Q_LEN, "KV_LEN": KV_LEN}
    for name, size in sizes.items():
        if not isinstance(size, (int, torch.SymInt)):
            if not hasattr(size, "__index__"):
                raise TypeError(f"{name} must be an int, but is of type {type(size).__name__}")
            size = sizes[name] = operator.index(size)
        if size < 0:
            raise ValueError(f"{name} is {size}, but must be at least 0")
    batch, heads, queries, keys = sizes.values()
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.empty(0, device=device).device  # With its index.
    arguments: Flat = ((queries, keys), *NO_LISTS, *NO_LISTS, BLOCK_SIZE, mask_mod)
    mask = BlockMask(*arguments)
    mask._rapt_configure(True, (batch, heads, device, separate_full_blocks))
    if not is_compiling():
        prepare(mask, NO_LISTS, device, (batch,), heads, SizeCheck.AT_NEXT_USE)
    return mask


def is_block_mask(mask: Any) -> bool:
    """Whether it is Rapt's or PyTorch's. Importing PyTorch's class would import its compiler."""
    return isinstance(mask, BlockMask) or (
        hasattr(mask, "mask_mod") and hasattr(mask, "kv_indices")
    )


def deciding_lists(mask: Any) -> Flat:
    """The four lists of either kind of mask, or `NO_LISTS` if its function alone decides it."""
    if isinstance(mask, BlockMask):
        return mask._rapt_lists()
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def packed_as_declared(mask: Any) -> PackedMask:
    """The mask as it now is, for its own B and H and on its own device."""
    lists = deciding_lists(mask)
    batch, heads = (1, 1, *mask.shape)[-4:-2]
    device = mask._rapt_source[2] if lists[0] is None else lists[0].device
    return prepare(mask, lists, device, (batch,), heads, SizeCheck.NOW)


def packed_for(mask: Any, q: Tensor, layout: str, cu_seqlens_q: Tensor | None) -> PackedMask:
    """The mask as it now is, in the form that a call with these arguments reads."""
    check_tensors((q, cu_seqlens_q), ("q", "cu_seqlens_q"), 1)
    shape = q.shape
    if len(shape) not in ((4, 5) if cu_seqlens_q is None else (3,)):
        raise ValueError(
            f"q has shape {tuple(shape)}, but must have 4 or 5 axes, or 3 with cu_seqlens_q"
        )
    if cu_seqlens_q is None:
        batch, heads = tuple(shape[:-3]), shape[-3 if layout == "bhsd" else -2]
    else:
        batch, heads = (cu_seqlens_q.numel() - 1,), shape[-2]
    return prepare(mask, deciding_lists(mask), q.device, batch, heads)
