"""FlashAttention's rotary embeddings, on `rapt.rotary`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.compat import _flash
from rapt.compat.flash_attn.ops.triton.rotary import apply_rotary

# Views of the heads that are to be rotated, each with its (cos, sin).
Parts = Callable[[Tensor], list[tuple[Tensor, Tensor, Tensor]]]


def _turn(x: Tensor, parts: Parts, options: dict[str, Any], conjugate: bool) -> Tensor:
    for part in parts(x):
        apply_rotary(*part, inplace=True, conjugate=conjugate, **options)
    return x


class _InPlace(torch.autograd.Function):
    """As in the original, x may be a leaf or any view. Only the result has the new history."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Parts, options: dict[str, Any]) -> Tensor:
        ctx.call = parts, options
        # So that backward is refused if one of them has changed.
        used = (*(table for part in parts(x) for table in part[1:]), *options.values())
        ctx.save_for_backward(*(t for t in used if isinstance(t, Tensor)))
        return _turn(x, parts, options, False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        _ = ctx.saved_tensors
        parts, options = ctx.call
        return _turn(dy.clone(), parts, options, True), None, None


def _in_place(x: Tensor, parts: Parts, **options: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return _turn(x, parts, options, False)
    if any(table.requires_grad for part in parts(x) for table in part[1:]):
        raise ValueError(
            "cos or sin requires a gradient, but a rotation in place gives it none: detach it, or "
            "call apply_rotary_emb with inplace=False"
        )
    return _InPlace.apply(x, parts, options)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """The tables are (S, R) or (B, S, R). The result has the wider of their type and that of x."""
    x = x.to(torch.promote_types(x.dtype, cos.dtype))
    cos, sin = (t.expand(*t.shape[:-2], x.shape[-3], -1) for t in (cos, sin))
    return rapt.rotary(x, cos, sin, interleaved=bool(interleaved))


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is (B, S, H, D), or (T, H, D) with `cu_seqlens`, and the tables are (positions, R)."""
    options: dict[str, Any] = {
        "interleaved": interleaved,
        "seqlen_offsets": seqlen_offsets,
        "cu_seqlens": cu_seqlens,
    }
    if inplace:
        return _in_place(x, lambda x: [(x, cos, sin)], **options)
    return apply_rotary(x, cos, sin, **options)


apply_rotary_emb_func = apply_rotary_emb


class ApplyRotaryEmb:
    """The original is an autograd function, of which callers use only `apply`."""

    apply = staticmethod(apply_rotary_emb)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. qkv is (B, S, 3, H, D), or (B, S, H + 2 Hk, D) given H."""

    def parts(qkv: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        q, k, _ = _flash.unpack_qkv(qkv, num_heads_q)
        return [
            (q, cos, sin),
            (k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k),
        ]

    return _in_place(qkv, parts, interleaved=interleaved, seqlen_offsets=seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates k in place. kv is (B, S, 2, Hk, D)."""

    def parts(kv: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [(_flash.unpack("kv", kv, 2, rank=5)[0], cos, sin)]

    return _in_place(kv, parts, interleaved=interleaved, seqlen_offsets=seqlen_offsets)


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` channels of each head in place. `scale_base` makes it XPos.

    Subclasses read and override the original's private names, so those are kept.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        known = self._cos_cached
        is_usable = known is not None and (known.device, known.dtype) == (device, dtype)
        if (
            is_usable
            and seqlen <= self._seq_len_cached
            and not (self.training and known.is_inference())
        ):
            return
        # A buffer that was cast with the model has too few digits for large positions.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            growth = self.scale.float() ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / growth).to(dtype)
            tables = tables * growth
        self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, the first argument is q alone. A tensor of offsets needs `max_seqlen`, unless
        an earlier call has made the tables long enough."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen is None, but is needed where seqlen_offset is a tensor")
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
