"""Latent attention on the one shared key head, in place of the heads that a layer expands it to.

A layer's `expand_kv` multiplies every token's latent by a matrix for each head. The same scores and
outputs come from applying those matrices to the queries and to the outputs ("absorption").
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rapt._fuse.classes import is_observed
from rapt.integrations.transformers._lazy import Lazy
from rapt.integrations.transformers._name import NAME

_WIDEST_HEAD = 576
Expansion = Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]


class Latents:
    """The arguments of `expand_kv`: (B, 1, S, rank) latents and (B, 1, S, R) rotary keys."""

    def __init__(self, layer: Any, expand: Expansion, latents: Tensor, rotary: Tensor) -> None:
        self.layer, self.expand, self.latents, self.rotary = layer, expand, latents, rotary
        self.rank: int = latents.shape[3]
        self.sizes: tuple[int, int] = layer.qk_nope_head_dim, layer.v_head_dim
        self.expanded: tuple[Tensor, Tensor] | None = None

    def saves_work(self, queries: int) -> bool:
        """Whether expanding the keys would cost more than wider heads do, with no lists of keys."""
        if torch.compiler.is_exporting():  # An export must serve any length.
            return False
        keys, both = self.latents.shape[2], sum(self.sizes)
        wider = queries * keys * max(2 * self.rank - both, 0)
        return wider < (keys - queries) * self.rank * both

    def _matrices(self) -> tuple[Tensor, ...]:
        """The (H, size, rank) matrices that give the keys and the values."""
        return self.layer.kv_b_proj.weight.unflatten(0, (-1, sum(self.sizes))).split(self.sizes, 1)

    def keys(self) -> Tensor:
        """(B, 1, S, rank + R). The values are their first `rank` channels."""
        return torch.cat([self.latents, self.rotary.to(self.latents.dtype)], 3)

    def queries(self, q: Tensor) -> Tensor:
        absorbed = torch.einsum("bshn,hnr->bshr", q[..., : self.sizes[0]], self._matrices()[0])
        return torch.cat([absorbed, q[..., self.sizes[0] :].to(absorbed.dtype)], 3)

    def outputs(self, out: Tensor) -> Tensor:
        return torch.einsum("bshr,hvr->bshv", out, self._matrices()[1]).contiguous()


class Expanded(Lazy):
    """The keys (0) or the values (1) that `expand_kv` would give. A cache of those builds them."""

    def __init__(self, source: Latents, which: int) -> None:
        self.source, self.which = source, which

    @property
    def shape(self) -> torch.Size:
        source = self.source
        batch, _, length, rotary = source.rotary.shape
        heads = source.layer.kv_b_proj.weight.shape[0] // sum(source.sizes)
        size = source.sizes[1] if self.which else source.sizes[0] + rotary
        return torch.Size((batch, heads, length, size))

    def tensor(self) -> Tensor:
        source = self.source
        if source.expanded is None:
            source.expanded = source.expand(source.layer, source.latents, source.rotary)
        return source.expanded[self.which]


def latents_of(key: Any, value: Any) -> Latents | None:
    """None if the model has touched the expanded keys or values."""
    if not (isinstance(key, Expanded) and isinstance(value, Expanded)):
        return None
    untouched = key.source is value.source and key.source.expanded is None
    return key.source if untouched and (key.which, value.which) == (0, 1) else None


def _can_absorb(layer: Any, latents: Tensor, rotary: Tensor) -> bool:
    """An adapter, quantisation, sharding or a hook needs the projection itself to be called."""
    if not hasattr(layer, "config") or layer.config._attn_implementation != NAME:
        return False
    projection = layer.kv_b_proj
    return (
        type(projection) is nn.Linear
        and type(projection.weight) in (nn.Parameter, Tensor)
        and projection.bias is None
        and not is_observed(projection)
        and latents.ndim == rotary.ndim == 4
        and latents.shape[1] == rotary.shape[1] == 1
        and latents.shape[3] + rotary.shape[3] <= _WIDEST_HEAD
    )


def _is_usual(expand: Expansion) -> bool:
    """Whether it only projects, splits into heads and appends the rotary keys."""
    numbers = torch.arange(-60, 60, dtype=torch.float32, device="cpu").view(2, 1, 4, 15)
    latents, rotary = numbers.split([10, 5], 3)
    layer = SimpleNamespace(qk_nope_head_dim=3, v_head_dim=2, qk_rope_head_dim=5)
    layer.kv_b_proj = lambda x: x.flip(-1)
    keys, values = latents.flip(-1).view(2, 4, 2, 5).transpose(1, 2).split([3, 2], 3)
    expected = torch.cat([keys, rotary.expand(-1, 2, -1, -1)], 3), values
    try:
        found = expand(layer, latents, rotary)
        return all(torch.equal(x, y) for x, y in zip(found, expected, strict=True))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def make_expansion_lazy(kind: type) -> None:
    """Wraps the `expand_kv` of a layer class. Layers that are not on Rapt behave as before."""
    owner = next((x for x in kind.__mro__ if "expand_kv" in vars(x)), None)
    if owner is None:
        return
    expand = vars(owner)["expand_kv"]
    if hasattr(expand, "_rapt_lazy") or not _is_usual(expand):
        return

    @functools.wraps(expand)
    def expand_kv(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 2 or not _can_absorb(self, args[0], args[1]):
            return expand(self, *args, **kwargs)
        source = Latents(self, expand, args[0], args[1])
        return Expanded(source, 0), Expanded(source, 1)

    vars(expand_kv)["_rapt_lazy"] = True
    setattr(owner, "expand_kv", expand_kv)  # noqa: B010
