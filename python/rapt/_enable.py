"""The switch that routes PyTorch's own attention through Rapt."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

# What `enable` has replaced, as (module, name, original, replacement).
_replaced: list[tuple[Any, str, Callable[..., Any], Callable[..., Any]]] = []


class _Enabled:
    """Used in a `with` statement, it undoes the `enable` that returned it."""

    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()


def enable() -> _Enabled:
    """Runs `F.scaled_dot_product_attention` and `nn.MultiheadAttention` on Rapt, in all threads.

    A call that Rapt cannot take still runs on PyTorch, with one warning for each reason. It lasts
    until `disable`, or to the end of the block in `with rapt.enable():`.
    """
    # They import PyTorch's compiler, which takes a second or two.
    from rapt import _replacements, _routing

    was_enabled = bool(_replaced)
    if was_enabled:
        return _Enabled(was_enabled)
    if torch.nn.functional.scaled_dot_product_attention is not _routing.PYTORCH_ATTENTION:
        # Context parallelism does this, and the shards it passes must not be taken for the whole.
        warnings.warn(
            "rapt.enable() does nothing, because something else has already replaced "
            "torch.nn.functional.scaled_dot_product_attention",
            stacklevel=2,
        )
        return _Enabled(was_enabled)
    for module, name, replacement in _replacements.REPLACEMENTS:
        _replaced.append((module, name, getattr(module, name), replacement))
        setattr(module, name, replacement)
    _routing.enabled = True
    return _Enabled(was_enabled)


def disable() -> None:
    """Undoes `enable`."""
    if not _replaced:
        return
    from rapt import _routing

    _routing.enabled = False
    while _replaced:
        module, name, original, replacement = _replaced.pop()
        if getattr(module, name) is replacement:
            setattr(module, name, original)
