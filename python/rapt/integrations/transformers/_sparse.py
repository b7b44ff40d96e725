"""Gets the choice of keys from layers that would give a registered function a mask, or too little.

| The layer | Here |
|---|---|
| Turns its lists into a mask, by `build_attention_mask_from_topk` | That mask is lazy |
| Extends its window's mask over a pool of compressed keys | It extends an empty one |
| Passes blocks of keys, and drops the counts of tokens that tell of padding | They are passed too |
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rapt.integrations.transformers._lazy import Lazy
from rapt.integrations.transformers._lists import KeyLists, read_lists, window_and_pool
from rapt.integrations.transformers._mask import LazyMask
from rapt.integrations.transformers._name import NAME
from rapt.integrations.transformers._pattern import Pattern

_BUILDER = "build_attention_mask_from_topk"
_BUILDER_PARAMETERS = ["topk_indices", "query_states", "kv_length"]


class ListedMask(Lazy):
    """The mask under which each query sees the keys in its row of `indices`, (B, Sq, n)."""

    def __init__(self, indices: Tensor, keys: int, build: Callable[[], Tensor]) -> None:
        self.indices, self.keys, self.build = indices, keys, build
        self.built: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.indices.shape[0], 1, self.indices.shape[1], self.keys))

    def tensor(self) -> Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built


def _lazily(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def builder(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        def build() -> Any:
            return original(config, topk_indices, query_states, kv_length)

        # As a method, it gets the layer in place of the config.
        settings: Any = config.config if isinstance(config, nn.Module) else config
        if settings._attn_implementation != NAME or topk_indices.ndim != 3:
            return build()
        return ListedMask(topk_indices, kv_length, build)

    vars(builder)["_rapt_lazy"] = True
    return builder


def make_builder_lazy(kind: type) -> None:
    """The function is a method of the layer, or a global of its file."""
    for base in kind.__mro__:
        for owner in (base, sys.modules.get(base.__module__)):
            original = getattr(owner, "__dict__", {}).get(_BUILDER)
            if (
                inspect.isfunction(original)
                and original.__module__.startswith("transformers.")
                and not hasattr(original, "_rapt_lazy")
                and [*inspect.signature(original).parameters][1:] == _BUILDER_PARAMETERS
            ):
                setattr(owner, _BUILDER, _lazily(original))


def pass_window(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. `attend` then gets the window's mask and the pool's apart."""
    given = kwargs.get("attention_mask")
    mask = given.get("sliding_attention") if isinstance(given, dict) else given
    if not isinstance(mask, LazyMask):
        return None
    pattern = mask.pattern
    is_window = pattern.left is not None and pattern.right == 0 and pattern.can_look_up()
    if is_window and not mask.is_edited() and layer.config._attn_implementation == NAME:
        kwargs = {**kwargs, "rapt_window": mask}
        shown: Any = torch.empty((*mask.shape[:3], 0), dtype=mask.dtype, device=mask.device)
    else:
        shown = mask.tensor()
    shown = {**given, "sliding_attention": shown} if isinstance(given, dict) else shown
    return args, {**kwargs, "attention_mask": shown}


def _pooled_lists(layer: Any, window: LazyMask, extension: Tensor, keys: int) -> KeyLists:
    """`extension` ends in the additive mask of the pool, of which an indexer may show few keys."""
    pool = extension[:, 0, :, extension.shape[3] - (keys - window.shape[3]) :] == 0
    most = getattr(getattr(layer.compressor, "indexer", None), "index_topk", None)
    return window_and_pool(window.pattern, pool, most)


def pass_counts(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook, for a layer whose mask comes from `create_compression_mask`."""
    if layer.config._attn_implementation != NAME:
        return None
    counts = kwargs.get("attention_mask")
    if not isinstance(counts, Tensor) or counts.ndim != 2 or counts.is_floating_point():
        raise ValueError(
            f"{type(layer).__name__} needs the result of create_compression_mask as the keyword "
            f'attention_mask to run on attn_implementation="{NAME}"'
        )
    return args, {**kwargs, "rapt_counts": counts}


def counted_mask(counts: Tensor, shape: tuple[int, int, int], dtype: torch.dtype) -> LazyMask:
    """The causal mask, from the running counts of real tokens that end with the last query's.

    They start with one negative number for each slot of a static cache that is not yet in use.
    """
    _, queries, keys = shape
    capacity, first = counts.shape[1] - 1, counts[0, 0]
    places = (torch.arange(keys, device=counts.device) - first).clamp(max=capacity - 1)
    real = (counts.diff() > 0).index_select(1, places)[:, None, None]
    return LazyMask(Pattern(shape, counts.device, None, 0, first + capacity - queries, real), dtype)


def _block_size(module: nn.Module) -> int:
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if not isinstance(size, int):
        raise ValueError(
            f"{type(module).__name__} passed block_indices, but has no indexer.block_size to say "
            'how many keys a block holds. Use attn_implementation="eager"'
        )
    return size


def choices_of(
    layer: nn.Module,
    mask: Any,
    window: LazyMask | None,
    indices: Tensor | None,
    block_indices: Tensor | None,
    shape: tuple[int, int, int],
    query: Tensor,
) -> tuple[Any, list[KeyLists]]:
    """What is left of the mask, and the lists that a key must be in as well."""
    choices, heads = [], query.shape[1]
    is_listed = isinstance(mask, ListedMask) and mask.built is None
    if window is not None and window.shape[3] == shape[2]:  # The pool is still empty.
        mask = window
    elif window is not None:
        choices.append(_pooled_lists(layer, window, mask, shape[2]))
    elif is_listed and mask.indices is not indices:
        choices.append(read_lists("topk_indices", mask.indices, 1, shape, heads))
    if choices or is_listed:
        mask = LazyMask(Pattern(shape, query.device), query.dtype)
    if indices is not None:
        choices.append(read_lists("indices", indices, 1, shape, heads))
    if block_indices is not None:
        choices.append(read_lists("block_indices", block_indices, _block_size(layer), shape, heads))
    return mask, choices
