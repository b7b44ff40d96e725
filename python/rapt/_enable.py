"""The switch that routes PyTorch's own attention and norms through Rapt."""

import threading
import warnings
from typing import Any

import torch

from rapt._importers import NAME, importers_of

_lock = threading.RLock()
# What `enable` has replaced, as (owner, name, original, replacement).
_replaced: list[tuple[Any, str, Any, Any]] = []
# One for each `enable` that is in force. Blocks in different threads may end in any order.
_holders: set["_Enabled"] = set()


class _Enabled:
    """Used in a `with` statement, it undoes the `enable` that returned it, and no other."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _holders.discard(self)
            if not _holders:
                disable()


def _held(owner: Any, name: str) -> Any:
    """An attribute as it was set. `getattr` would unwrap a static method."""
    return vars(owner)[name] if name in vars(owner) else getattr(owner, name)


def enable() -> _Enabled:
    """Runs PyTorch's attention functions and layers on Rapt.

    So do eager calls of `F.layer_norm` and `F.rms_norm`. A call that Rapt cannot take still runs on
    PyTorch; for attention, there is one warning for each reason. It holds in all threads until
    `disable`, or to the end of the block in `with rapt.enable():`.
    """
    # They import PyTorch's compiler, which takes a second or two.
    from rapt import _private, _replacements, _routing

    holder = _Enabled()
    with _lock:
        if not _replaced:
            # Something that wrapped Rapt's function may have put it back after `disable`.
            known = (_private.PYTORCH_ATTENTION, _routing.scaled_dot_product_attention)
            if vars(torch.nn.functional)[NAME] not in known:
                # Context parallelism does this. Its shards must not be taken for the whole.
                warnings.warn(
                    "rapt.enable() does nothing, because something else has already replaced "
                    "torch.nn.functional.scaled_dot_product_attention",
                    stacklevel=2,
                )
                return holder
            original, ours = known
            imported = [(x, NAME, ours) for x in importers_of(original)]
            for owner, name, replacement in (*_replacements.REPLACEMENTS, *imported):
                _replaced.append((owner, name, _held(owner, name), replacement))
                setattr(owner, name, replacement)
            _routing.enabled = True
        _holders.add(holder)
    return holder


def disable() -> None:
    """Undoes every `enable`."""
    with _lock:
        if not _replaced:
            return
        from rapt import _routing

        _routing.enabled = False
        _holders.clear()
        while _replaced:
            owner, name, original, replacement = _replaced.pop()
            if hasattr(owner, name) and _held(owner, name) is replacement:
                setattr(owner, name, original)
