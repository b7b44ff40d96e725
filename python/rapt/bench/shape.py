"""The attention problems that can be benchmarked, and their tensors."""

import collections
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn")
_CACHE_DTYPES = ("", "float8_e4m3fn")
_MASKS = ("", "padding", "documents", "keys")
_BIAS_DTYPES = ("", "float32")


def _spread(low: int, high: int, count: int) -> list[int]:
    """Lengths that cover a range evenly and in no order, by steps of the golden ratio."""
    return [int(low + (high - low) * (i * 0.6180339887 % 1)) for i in range(1, count + 1)]


@dataclass
class AttentionShape:
    """docs/benchmarking.md describes the fields. A size of 0 takes its default."""

    s: int
    d: int
    b: int = 1
    h: int = 1
    hk: int = 0
    sk: int = 0
    dv: int = 0
    shortest: int = 0
    dtype: str = "bfloat16"
    causal: bool = False
    window: int = 0
    dropout: float = 0.0
    bias: bool = False
    bias_dtype: str = ""
    mask: str = ""
    deterministic: bool = False
    inference: bool = False
    least_keys: int = 0
    page: int = 0
    cache_dtype: str = ""
    qscale: float = 1.0
    first_key: float = 0.0

    def __post_init__(self) -> None:
        for name, choices in (
            ("dtype", _DTYPES),
            ("cache_dtype", _CACHE_DTYPES),
            ("bias_dtype", _BIAS_DTYPES),
            ("mask", _MASKS),
        ):
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} is {value!r}, but must be one of {choices}")
        if self.shortest and (self.sk or self.bias or self.mask or self.shortest > self.s):
            raise ValueError("shortest must be at most s, and goes with no sk, bias or mask")
        if (self.page or self.least_keys) and (self.shortest or self.bias or self.mask):
            raise ValueError("page and least_keys go with no shortest, bias or mask")
        if self.least_keys > (self.sk or self.s):
            raise ValueError("least_keys must be at most sk")
        self.hk, self.sk, self.dv = self.hk or self.h, self.sk or self.s, self.dv or self.d
        self.causal |= self.window > 0
        self.cache_dtype = self.cache_dtype or self.dtype
        self.inference |= self.page > 0 or self.fp8

    @property
    def fp8(self) -> bool:
        """Whether the keys and values are."""
        return self.cache_dtype == "float8_e4m3fn"

    def lengths(self) -> list[int]:
        """Of the packed sequences."""
        return _spread(self.shortest, self.s, self.b)

    def key_lengths(self) -> list[int]:
        """Of the sequences that are not packed."""
        return _spread(self.least_keys or self.sk, self.sk, self.b)

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """For `rapt.attention`: contiguous tensors of N(0, 1), and the options."""
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            dtype = torch.bfloat16 if self.dtype == "float8_e4m3fn" else getattr(torch, self.dtype)
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        def finished(x: Tensor, dtype: str) -> Tensor:
            return x.to(getattr(torch, dtype)).requires_grad_(not self.inference)

        made: dict[str, Any] = {"causal": self.causal, "deterministic": self.deterministic}
        q_rows, k_rows = [self.b, self.s], [self.b, self.sk]
        if self.shortest:
            offsets = [0, *itertools.accumulate(self.lengths())]
            q_rows = k_rows = offsets[-1:]
            made["cu_seqlens_q"] = torch.tensor(offsets, dtype=torch.int32, device=device)
            made["cu_seqlens_k"] = made["cu_seqlens_q"]
        if self.page or self.least_keys:
            made["seqlens_k"] = torch.tensor(self.key_lengths(), dtype=torch.int32, device=device)
        if self.least_keys and self.s == self.sk:
            made["q_offset"] = made["seqlens_k"] - self.s
        if self.page:
            made["page_table"], pool = self._page_table(device)
            k_rows = [pool, self.page]
        q = normal(*q_rows, self.h, self.d) * self.qscale
        k = normal(*k_rows, self.hk, self.d)
        if self.first_key:
            q[..., 0], k[..., 0] = self.d**0.5, 0
            k[(*self._first_keys(made), slice(None), 0)] = self.first_key
        made["q"], made["k"] = finished(q, self.dtype), finished(k, self.cache_dtype)
        made["v"] = finished(normal(*k_rows, self.hk, self.dv), self.cache_dtype)
        if self.fp8:
            ones = torch.ones(self.b, self.hk, device=device)
            made["descale"] = (ones if self.dtype == self.cache_dtype else None, ones, ones)
        if self.window:
            made["window"] = (self.window - 1, 0)
        if self.dropout:
            made["dropout_p"] = self.dropout
        if self.bias:
            bias = normal(1, self.h, self.s, self.sk)
            bias = bias.float() if self.bias_dtype else bias
            made["bias"] = bias.requires_grad_(not self.inference)
        if self.mask:
            made["mask"] = self._mask(device)
        return made

    def _page_table(self, device: torch.device) -> tuple[Tensor, int]:
        """The table and the size of the pool. Every page is used once, in no order."""
        counts = (torch.tensor(self.key_lengths()) + self.page - 1) // self.page
        used = torch.arange(-(-self.sk // self.page)) < counts[:, None]
        pool = int(counts.sum())
        table = torch.full(used.shape, -1, dtype=torch.int32)
        table[used] = torch.randperm(pool, generator=torch.Generator().manual_seed(0)).int()
        return table.to(device), pool

    def _first_keys(self, made: dict[str, Any]) -> tuple[Any, ...]:
        """The index in k of each sequence's first row."""
        if self.shortest:
            return (made["cu_seqlens_k"][:-1],)
        return made["page_table"][:, 0] if self.page else slice(None), 0

    def _mask(self, device: torch.device) -> Tensor:
        keys = torch.arange(self.sk, device=device)
        if self.mask == "padding":
            lengths = _spread(self.sk // 8, self.sk, self.b)
            return keys < torch.tensor(lengths, device=device).view(-1, 1, 1, 1)
        if self.mask == "keys":
            draws = torch.rand(self.b, 1, 1, self.sk, generator=torch.Generator().manual_seed(0))
            return (draws < 0.9).to(device)
        # One stream of documents, cut into the rows of the batch.
        count = self.b * self.sk
        lengths = _spread(64, 2048, count // 64 + 1)
        stream = torch.repeat_interleave(torch.tensor(lengths))[:count]
        document = stream.to(device).view(self.b, 1, 1, self.sk)
        queries = torch.arange(self.sk - self.s, self.sk, device=device).clamp(0)
        return (document[..., queries].mT == document) & (keys <= queries[:, None])

    def band_area(self) -> int:
        """The scores of one head that are visible by position, over the whole batch."""

        def area(rows: int, columns: int) -> int:
            seen = torch.arange(columns - rows + 1, columns + 1).clamp(0, self.window or columns)
            return int(seen.sum()) if self.causal else rows * columns

        if self.shortest:
            return sum(area(length, length) for length in self.lengths())
        counts = collections.Counter(self.key_lengths())
        return sum(count * area(self.s, length) for length, count in counts.items())
