"""The switch that routes PyTorch's own attention and norms through Rapt."""

import sys
import threading
import warnings
from types import ModuleType
from typing import Any

import torch

_lock = threading.RLock()
# What `enable` has replaced, as (owner, name, original, replacement).
_replaced: list[tuple[Any, str, Any, Any]] = []
# One for each `enable` that is in force. Blocks in different threads may end in any order.
_holders: set["_Enabled"] = set()
# The modules that had imported PyTorch's function by name, at the last `enable`.
_importers: list[ModuleType] = []
_NAME = "scaled_dot_product_attention"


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


def _find_importers(original: Any) -> list[ModuleType]:
    found = []
    for name, module in sys.modules.copy().items():
        if not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
        if names.get(_NAME) is not original or name.partition(".")[0] == "torch":
            continue
        # A subclass or a mode may compare that name with the function that it is shown.
        classes = (x for x in list(names.values()) if issubclass(type(x), type))
        if not any("__torch_function__" in vars(x) and x is not torch.Tensor for x in classes):
            found.append(module)
    return found


def enable() -> _Enabled:
    """Runs PyTorch's attention functions and layers on Rapt.

    So do eager calls of `F.layer_norm` and `F.rms_norm`. A call that Rapt cannot take still runs on
    PyTorch; for attention, there is one warning for each reason. It holds in all threads until
    `disable`, or to the end of the block in `with rapt.enable():`.
    """
    return _switch_on(search=True)


def resume() -> _Enabled:
    """`enable` for the same modules as the last time. Searching them all takes a millisecond."""
    return _switch_on(search=False)


def _switch_on(search: bool) -> _Enabled:
    # They import PyTorch's compiler, which takes a second or two.
    from rapt import _private, _replacements, _routing

    holder = _Enabled()
    with _lock:
        if not _replaced:
            # Something that wrapped Rapt's function may have put it back after `disable`.
            known = (_private.PYTORCH_ATTENTION, _routing.scaled_dot_product_attention)
            if vars(torch.nn.functional)[_NAME] not in known:
                # Context parallelism does this. Its shards must not be taken for the whole.
                warnings.warn(
                    "rapt.enable() does nothing, because something else has already replaced "
                    "torch.nn.functional.scaled_dot_product_attention",
                    stacklevel=3,
                )
                return holder
            original, ours = known
            if search:
                _importers[:] = _find_importers(original)
            imported = [(x, _NAME, ours) for x in _importers if vars(x).get(_NAME) is original]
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
