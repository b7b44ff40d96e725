"""xformers' bias objects. Each stands for some options of `rapt.attention`, and holds no matrix."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

Device = torch.device | str | None
_Blocks = TypeVar("_Blocks", bound="_BlockDiagonal")


@dataclass
class _SeqLenInfo:
    """Where the sequences on one side start. Padded keys also have the lengths that are in use."""

    seqstart: Tensor
    seqstart_py: list[int]
    seqlen_py: list[int]
    seqlen: Tensor | None = None

    @classmethod
    def from_seqlens(
        cls, seqlens: Iterable[int], *, device: Device = None, padding: int | None = None
    ) -> "_SeqLenInfo":
        lengths = [int(x) for x in seqlens]
        if any(x < 0 or (padding is not None and x > padding) for x in lengths):
            limit = "" if padding is None else f" and at most kv_padding, {padding}"
            raise ValueError(f"the lengths are {lengths}, but must be at least 0{limit}")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        starts = [
            0,
            *itertools.accumulate(lengths if padding is None else [padding] * len(lengths)),
        ]
        used = None if padding is None else torch.tensor(lengths, dtype=torch.int32, device=device)
        return cls(torch.tensor(starts, dtype=torch.int32, device=device), starts, lengths, used)

    @property
    def max_seqlen(self) -> int:
        return max(self.seqlen_py)

    @property
    def min_seqlen(self) -> int:
        return min(self.seqlen_py)

    def to(self, device: Device) -> "_SeqLenInfo":
        used = None if self.seqlen is None else self.seqlen.to(device)
        return replace(self, seqstart=self.seqstart.to(device), seqlen=used)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((x, x + n) for x, n in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def check(self, name: str, x: Tensor) -> None:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(
                f"{name} starts with the axes {tuple(x.shape[:2])}, but the sequences of attn_bias "
                f"need (1, {self.seqstart_py[-1]})"
            )

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        self.check("the tensor", x)
        sizes = batch_sizes or [1] * len(self.seqlen_py)
        parts = x.tensor_split([self.seqstart_py[i] for i in itertools.accumulate(sizes[:-1])], 1)
        return [part[0].unflatten(0, (n, -1)) for part, n in zip(parts, sizes, strict=True)]


class AttentionBias:
    def options(self) -> dict[str, Any]:
        """The keywords of `rapt.attention` that mean the same."""
        raise NotImplementedError(
            f"attn_bias is a {type(self).__name__}, which Rapt does not know: pass a tensor"
        )

    def to(self, device: Device) -> "AttentionBias":
        return self

    def _blocks(self, queries: int, keys: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        return [((0, queries), (0, keys))]

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The bias as a tensor, with -inf at the hidden scores."""
        options = self.options()
        left, right = options.get("window", (None, None))
        right = 0 if options.get("causal") else right
        seen = torch.zeros(*shape[-2:], dtype=torch.bool, device=device)
        for rows, columns in self._blocks(*shape[-2:]):
            block = seen[slice(*rows), slice(*columns)].fill_(True)
            offset = options.get("q_offset", block.shape[1] - block.shape[0])
            if left is not None:
                block.triu_(offset - left)
            if right is not None:
                block.tril_(offset + right)
        hidden = seen.new_zeros(tuple(shape), dtype=dtype).masked_fill(~seen, -torch.inf)
        return hidden + options.get("bias", 0)


def _last_keys(count: int) -> dict[str, Any]:
    if count < 1:
        raise ValueError(f"window_size is {count}, but must be at least 1")
    return {"window": (count - 1, None)}


class LowerTriangularMask(AttentionBias):
    """Causal, with the first query at the first key."""

    def options(self) -> dict[str, Any]:
        return {"causal": True, "q_offset": 0}

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


@dataclass(eq=False)
class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    bias: Tensor

    def options(self) -> dict[str, Any]:
        return super().options() | {"bias": self.bias}

    def to(self, device: Device) -> "LowerTriangularMaskWithTensorBias":
        return replace(self, bias=self.bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, with the last query at the last key."""

    def options(self) -> dict[str, Any]:
        return {"causal": True}

    def make_local_attention(self, window_size: int) -> AttentionBias:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def options(self) -> dict[str, Any]:
        return super().options() | _last_keys(self._window_size)


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def options(self) -> dict[str, Any]:
        return {"window": (self.window_left, self.window_right)}


@dataclass
class _BlockDiagonal(AttentionBias):
    """Sequences packed into a batch of one, which each see only their own keys."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def __post_init__(self) -> None:
        queries, keys = len(self.q_seqinfo.seqlen_py), len(self.k_seqinfo.seqlen_py)
        if queries != keys:
            raise ValueError(f"kv_seqlen has {keys} lengths, but must have q_seqlen's {queries}")

    def options(self) -> dict[str, Any]:
        return {
            "cu_seqlens_q": self.q_seqinfo.seqstart,
            "cu_seqlens_k": self.k_seqinfo.seqstart,
            "seqlens_k": self.k_seqinfo.seqlen,
        }

    def to(self: _Blocks, device: Device) -> _Blocks:
        moved = copy.copy(self)
        moved.q_seqinfo, moved.k_seqinfo = self.q_seqinfo.to(device), self.k_seqinfo.to(device)
        return moved

    def _blocks(self, queries: int, keys: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        needed = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (queries, keys) != needed:
            raise ValueError(f"shape ends with {(queries, keys)}, but must end with {needed}")
        return zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


@dataclass
class BlockDiagonalMask(_BlockDiagonal):
    _batch_sizes: Sequence[int] | None = None  # How `split` groups the sequences. Callers set it.

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: Device = None,
    ) -> "BlockDiagonalMask":
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        keys = queries if kv_seqlen is None else _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        return cls(queries, keys)

    @classmethod
    def _of_batches(cls, *sides: Sequence[Tensor]) -> "BlockDiagonalMask":
        lengths = ([x.shape[1] for x in side for _ in range(len(x))] for side in sides)
        mask = cls.from_seqlens(*lengths, device=sides[0][0].device)
        return replace(mask, _batch_sizes=[len(x) for x in sides[0]])

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """Packs (B, S, ...) batches of different lengths."""
        return cls._of_batches(tensors), _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        v = None if tensors_v is None else _joined(tensors_v)
        return cls._of_batches(tensors_q, tensors_k), _joined(tensors_q), _joined(tensors_k), v

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def _as(self, kind: type["BlockDiagonalMask"], *rest: int) -> "BlockDiagonalMask":
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *rest)

    def make_causal(self) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def options(self) -> dict[str, Any]:
        return super().options() | LowerTriangularMask().options()


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def options(self) -> dict[str, Any]:
        return super().options() | {"causal": True}


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def options(self) -> dict[str, Any]:
        return super().options() | _last_keys(self._window_size)


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def options(self) -> dict[str, Any]:
        return super().options() | _last_keys(self._window_size)


class BlockDiagonalPaddedKeysMask(_BlockDiagonal):
    """Each sequence has `kv_padding` rows of keys, and uses the first `kv_seqlen` of them."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,  # It has no effect in the original either.
        *,
        device: Device = None,
    ) -> "BlockDiagonalPaddedKeysMask":
        keys = _SeqLenInfo.from_seqlens(kv_seqlen, device=device, padding=kv_padding)
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def options(self) -> dict[str, Any]:
        return super().options() | {"causal": True}
