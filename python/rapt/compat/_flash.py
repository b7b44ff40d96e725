"""What the stand-ins for FlashAttention 2, 3 and 4 share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

import rapt
from rapt._sdpa import as_number, may_train

_P = ParamSpec("_P")
_R = TypeVar("_R")


def options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int | None],
    softcap: float | None,
    deterministic: bool = False,
) -> dict[str, Any]:
    """FlashAttention's arguments as keywords of `rapt.attention`."""
    left, right = window_size
    left, right = as_number("window_size", left), as_number("window_size", right)
    softcap = as_number("softcap", softcap)
    return {
        "scale": as_number("softmax_scale", softmax_scale),
        "causal": bool(causal),
        "window": (
            None if left is None or left < 0 else left,
            None if right is None or right < 0 else right,
        ),
        "softcap": softcap if softcap and softcap > 0 else None,
        "deterministic": True if deterministic else None,
    }


def is_local(options: dict[str, Any]) -> bool:
    """Whether a query's position limits its keys. Only then is each one rotated by its own."""
    return options["causal"] or options["window"] != (None, None)


def without_gradients(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """As `torch.no_grad()`, which costs half as much as a launch even where it changes nothing."""
    switching = torch.no_grad()(function)

    @functools.wraps(function)
    def wrapper(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        return (switching if torch.is_grad_enabled() else function)(*arguments, **keywords)

    return wrapper


class _WithoutBackward(torch.autograd.Function):
    """Ties a result to the inputs that need a gradient, so that asking for one raises."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor | None) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("attention with a page table or fp8 inputs has no backward pass")


def attention(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    """`rapt.attention`. As in the originals, a call that has no backward pass still runs forward
    on inputs that require a gradient."""
    if keywords.get("page_table") is not None or k.dtype == torch.float8_e4m3fn:
        inputs = (q, k, v, keywords.get("alibi_slopes"), keywords.get("sinks"))
        if may_train(*inputs):
            with torch.no_grad():
                results = rapt.attention(q, k, v, **keywords)
            if isinstance(results, Tensor):
                return _WithoutBackward.apply(results, *inputs)
            return tuple(_WithoutBackward.apply(result, *inputs) for result in results)
    return rapt.attention(q, k, v, **keywords)


def with_qv(q: Tensor, qv: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and keys whose product is qv.v + q.k. Latent attention stores them so already."""
    if v.dtype == torch.float8_e4m3fn:
        raise NotImplementedError("qv is given, but it does not go with fp8 keys and values")
    adjacent = (
        not (torch.compiler.is_compiling() or k.requires_grad or v.requires_grad)
        and k.stride() == v.stride()
        and k.untyped_storage() is v.untyped_storage()
        and k.storage_offset() == v.storage_offset() + v.shape[-1] * v.stride(-1)
    )
    shape = (*k.shape[:-1], v.shape[-1] + k.shape[-1])
    keys = v.as_strided(shape, v.stride()) if adjacent else torch.cat([v, k], -1)
    return torch.cat([qv, q], -1), keys


def unpack(name: str, packed: Tensor, count: int, rank: int) -> tuple[Tensor, ...]:
    if packed.dim() != rank or packed.shape[-3] != count:
        rows = "B, S" if rank == 5 else "T"
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}, but must be ({rows}, {count}, H, D)"
        )
    return packed.unbind(-3)


def unpack_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """qkv is (B, S, 3, H, D), or (B, S, H + 2 Hk, D) with `num_heads_q` = H."""
    if qkv.dim() == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1:
            raise ValueError(
                f"num_heads_q is {num_heads_q}, but must leave as many of qkv's {qkv.shape[2]} "
                "heads for the keys as for the values"
            )
        return qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    return unpack("qkv", qkv, 3, rank=5)


def written(name: str, destination: Tensor | None, result: Tensor) -> Tensor:
    """`result`, or the caller's tensor for it."""
    if destination is None:
        return result
    if destination.shape != result.shape:
        raise ValueError(
            f"{name} has shape {tuple(destination.shape)}, but must be {tuple(result.shape)}"
        )
    return destination.copy_(result)


@without_gradients
def backward_into(destinations: Sequence[Tensor | None], *tensors: Tensor, **keywords: Any) -> None:
    """`rapt.attention_backward`, with its results written to (dq, dk, dv)."""
    gradients = rapt.attention_backward(*tensors, **keywords)
    for name, destination, gradient in zip(
        ("dq", "dk", "dv"), destinations, gradients, strict=False
    ):
        written(name, destination, gradient)


@dataclass
class Keys:
    """Keys and values, and where each sequence's lie in them.

    Lengths and indices stay on the device throughout, so a call can be captured in a CUDA graph.
    """

    k: Tensor
    v: Tensor
    lengths: Tensor | None = None
    offsets: Tensor | None = None
    page_table: Tensor | None = None

    def __post_init__(self) -> None:
        if self.page_table is not None and self.offsets is not None:
            self.lengths = self.offsets.diff() if self.lengths is None else self.lengths
            self.offsets = None

    def select(self, batch: int, index: Tensor | None) -> None:
        """Makes sequence b the one at `index[b]`, or at b, of a cache that may hold more."""
        table = self.page_table
        if index is None:
            if table is None and self.offsets is None and self.k.shape[0] > batch:
                self.k, self.v = self.k[:batch], self.v[:batch]
        elif table is None:
            self.page_table = index[:, None]  # Each row of the cache is one large page.
        else:
            inside = index.clamp(0, len(table) - 1)
            self.page_table = table[inside].where((inside == index)[:, None], -1)

    def skip(self, counts: Tensor) -> None:
        """Leaves out the first rows of each sequence, which its length counts."""
        if self.offsets is not None:
            lengths = self.offsets.diff() if self.lengths is None else self.lengths
            self.lengths = lengths - counts
            self.offsets = torch.cat([self.offsets[:-1] + counts, self.offsets[-1:]])
            return
        # What is left does not start on a page, so every row becomes a page of its own.
        size, table = self.k.shape[1], self.page_table
        if table is None:
            table = torch.arange(len(counts), device=counts.device)[:, None]
        capacity = size * table.shape[1]
        rows = torch.arange(capacity, device=counts.device) + counts[:, None]
        inside = rows.clamp(0, capacity - 1)
        slots = table.gather(1, inside // size).long() * size + inside % size
        self.page_table = slots.where(inside == rows, -1)
        self.lengths = (capacity if self.lengths is None else self.lengths) - counts
        self.k, self.v = (x.flatten(0, 1)[:, None] for x in (self.k, self.v))

    def keywords(self, q: Tensor, offsets: Tensor | None, used: Tensor | None) -> dict[str, Any]:
        """Those of `rapt.attention` that say which rows of these keys and of q count."""
        keywords = {
            "cu_seqlens_q": offsets,
            "seqlens_q": used,
            "cu_seqlens_k": self.offsets,
            "seqlens_k": self.lengths,
            "page_table": self.page_table,
        }
        # With Sq == Sk and only seqlens_k, Rapt suspects a padded batch whose seqlens_q was
        # forgotten, and raises unless q_offset states the alignment.
        all_queries = offsets is None and used is None
        if all_queries and self.lengths is not None and q.shape[1] == self.k.shape[1] > 1:
            keywords["q_offset"] = self.lengths - q.shape[1]
        return keywords


def lengths_of(cache_seqlens: int | Tensor | None, batch: int, like: Tensor) -> Tensor | None:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    return like.new_full((batch,), cache_seqlens, dtype=torch.int32)


def _widened(table: Tensor | None) -> Tensor | None:
    """FlashAttention 3 takes fp8 rotary tables with fp8 inputs. bfloat16 holds them exactly."""
    if isinstance(table, Tensor) and table.dtype == torch.float8_e4m3fn:
        return table.bfloat16()
    return table


def append(
    keys: Keys,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """Adds any new k and v to `keys` by `rapt.append_kv`, and returns q, rotated if they are."""
    rotary = rotary_cos is not None or rotary_sin is not None
    if k is None or v is None:
        if rotary or k is not None or v is not None:
            raise ValueError(
                f"{'k' if k is None else 'v'} is None, but appending to the cache, and a rotary "
                "embedding, need both new keys and new values"
            )
        return q
    if keys.lengths is None:
        raise ValueError("cache_seqlens is None, but must say where the new k and v go")
    results = rapt.append_kv(
        *(keys.k, keys.v, k, v),
        seqlens_k=keys.lengths,
        page_table=keys.page_table,
        rotary_cos=_widened(rotary_cos),
        rotary_sin=_widened(rotary_sin),
        q=q if rotary else None,
        cu_seqlens_q=cu_seqlens_q if rotary else None,
        **keywords,
    )
    keys.lengths, q = results if rotary else (results, q)
    return q
