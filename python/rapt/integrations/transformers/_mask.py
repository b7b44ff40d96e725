"""The mask that a model gets: to the model that of "eager", to Rapt a `Pattern`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from rapt._private import version
from rapt.integrations.transformers._lazy import Lazy
from rapt.integrations.transformers._pattern import Pattern, Rule
from rapt.integrations.transformers._probe import recognise

# Sets of config classes, which `_loading` fills. `make_mask` is given no more of a model than that.
NEEDS_TENSORS: set[type] = set()  # The mask must be the very tensor of "eager".
NEEDS_BOOLEANS: set[type] = set()  # It must be the boolean tensor of "sdpa".
HAS_CAUSAL_LAYERS: set[type] = set()  # A layer would be causal if it were given no mask.


class LazyMask(Lazy):
    """Acts as the additive (B, 1, Sq, Sk) mask of "eager", which it builds only if a model uses it.

    Most models only hand their mask to the attention function, which reads `pattern`. Others slice
    it, edit it or add it to scores of their own, and must find the values that they were written
    for.
    """

    requires_grad = False

    def __init__(
        self,
        pattern: Pattern,
        dtype: torch.dtype,
        view_of: "tuple[LazyMask, int, int] | None" = None,
    ) -> None:
        self.pattern, self.dtype, self.device = pattern, dtype, pattern.device
        self.view_of = view_of  # Another mask, and the range of its rows that this one shares.
        self.built: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        batch, queries, keys = self.pattern.shape
        return torch.Size((batch, 1, queries, keys))

    def tensor(self) -> Tensor:
        if self.view_of is not None:
            whole, start, stop = self.view_of
            return whole.tensor()[:, :, start:stop]
        if self.built is None:
            # An inference tensor would not count the changes that `is_edited` looks for.
            compiling = torch.compiler.is_compiling()
            with contextlib.nullcontext() if compiling else torch.inference_mode(False):
                built = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
                visible = self.pattern.dense()
                if visible is not None:
                    built = built.masked_fill(~visible, torch.finfo(self.dtype).min)
            self.built = built
        return self.built

    def is_edited(self) -> bool:
        """Whether the tensor may differ from `pattern`. Compiled code cannot read a version."""
        if self.view_of is not None:
            return self.view_of[0].is_edited()
        return self.built is not None and (torch.compiler.is_compiling() or version(self.built) > 0)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Stays lazy on another device, where a model that is split over several sends it."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.is_edited() or target.dtype != self.dtype or kwargs.get("copy"):
            return self.tensor().to(*args, **kwargs)
        if target.device == self.device:
            return self
        return LazyMask(self.pattern.to(target.device), self.dtype)

    def __getitem__(self, index: Any) -> Any:
        """Stays lazy for a range of rows, which models take when they need only the last tokens."""
        if isinstance(index, tuple) and len(index) in (3, 4):
            ranges = [_range(part, size) for part, size in zip(index, self.shape, strict=False)]
            rows = ranges[2]
            others = [ranges[axis] == (0, self.shape[axis]) for axis in (0, 1, 3)[: len(index) - 1]]
            if rows is not None and all(others):
                if rows == (0, self.shape[2]):
                    return self
                return LazyMask(self.pattern.rows(*rows), self.dtype, (self, *rows))
        return self.tensor()[index]

    # These are errors on an additive mask, so the model was written for the boolean one of "sdpa".
    def __invert__(self) -> Tensor:
        return self.tensor() != 0

    def __and__(self, other: Tensor) -> Tensor:
        return (self.tensor() == 0) & other

    def __or__(self, other: Tensor) -> Tensor:
        return (self.tensor() == 0) | other


def _range(index: Any, size: int) -> tuple[int, int] | None:
    """The start and stop of `index`, if it is a slice of consecutive items, and not empty."""
    if not isinstance(index, slice) or index.step is not None:
        return None
    start, stop = index.start or 0, size if index.stop is None else index.stop
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        return None
    start, stop = (max(x + size, 0) if x < 0 else min(x, size) for x in (start, stop))
    return (start, stop) if start < stop else None


def _every_key(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key >= 0


def _padding(mask: Any, device: torch.device, options: dict[str, Any]) -> Tensor | None:
    """The keys that are not padding, or None if it may be left out and is found to mask nothing."""
    covers_the_keys = (
        type(mask) is Tensor
        and not masking_utils.is_tracing(mask)
        and (mask.shape, mask.dtype, mask.device)
        == ((options["batch_size"], options["kv_length"]), torch.bool, device)
        and type(options["kv_offset"]) is int
        and options["kv_offset"] == 0
    )
    if not covers_the_keys:
        return masking_utils.sdpa_mask(mask_function=_every_key, **options)
    # The same result, without the ten launches that take a tenth of a small model's time.
    may_skip = options["allow_is_causal_skip"] or options["allow_is_bidirectional_skip"]
    return None if may_skip and mask.all() else mask[:, None, None]


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **options: Any,
) -> Any:
    """The mask of one forward pass. Its arguments are those of transformers' `sdpa_mask`."""
    if isinstance(attention_mask, LazyMask):  # Transformers passes on a finished mask as it is.
        return attention_mask
    options |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    options |= {"q_offset": q_offset, "kv_offset": kv_offset, "attention_mask": attention_mask}
    config_class = type(options.get("config"))
    if config_class in NEEDS_BOOLEANS:
        options["allow_is_causal_skip"] = False
        return masking_utils.sdpa_mask(mask_function=mask_function, **options)
    if config_class in NEEDS_TENSORS:
        return masking_utils.eager_mask(mask_function=mask_function, **options)

    shape = (batch_size, q_length, kv_length)
    device = torch.empty(0, device=options.get("device", "cpu")).device
    # `use_vmap` marks a function of the model's own, which may do anything with its indices.
    use_vmap = bool(options.get("use_vmap"))
    parts = None if use_vmap else recognise(mask_function)
    left, right, segments = (None, None, None) if parts is None else parts
    may_skip = parts is not None and options.get("allow_is_bidirectional_skip")
    padding = None
    if attention_mask is not None:
        skips = {"allow_is_causal_skip": right == 0 and options.get("allow_is_causal_skip")}
        skips |= {"allow_is_bidirectional_skip": may_skip, "use_vmap": False}
        padding = _padding(attention_mask, device, options | skips)
    all_visible = left is None and right is None and segments is None and padding is None
    if all_visible and may_skip and config_class not in HAS_CAUSAL_LAYERS:
        return None
    # The arithmetic also copies a static cache's length, which the layers go on to change.
    pattern = Pattern(shape, device, left, right, q_offset - kv_offset, padding, segments)
    if parts is None:
        pattern.rules = (Rule(mask_function, device, q_offset + 0, kv_offset, use_vmap),)
        pattern.blocks = pattern.try_blocks()
        if pattern.blocks is None:
            pattern = Pattern(shape, device, visible=pattern.dense())
    elif torch.compiler.is_compiling():  # Each layer would build its own.
        pattern.blocks = pattern.try_blocks()
    return LazyMask(pattern, options.get("dtype", torch.float32))
