"""Calls of PyTorch's own functions, while `enable` has put others in their place.

Tensor subclasses and modes recognise a call by comparing it with what torch.nn.functional holds
under that name. So the module has to show the original to the thread that is calling it, and to no
other: the rest are running on Rapt, and checkpointing needs them to stay there.
"""

import threading
import types
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

_lock = threading.Lock()
_shown: list[tuple[int, str, Callable[..., Any]]] = []  # (thread, name, original)


class _ShowingOriginals(types.ModuleType):
    """The class of torch.nn.functional while `_shown` has items. Its dictionary is untouched."""

    def __getattribute__(self, name: str) -> Any:
        for thread, shown_name, original in tuple(_shown):
            if shown_name == name and thread == threading.get_ident():
                return original
        return super().__getattribute__(name)


def showing(original: Callable[..., Any], call: Callable[[], Any]) -> Any:
    """Makes the call, during which this thread finds `original` in torch.nn.functional."""
    item = (threading.get_ident(), original.__name__, original)
    with _lock:
        _shown.append(item)
        F.__class__ = _ShowingOriginals
    try:
        return call()
    finally:
        with _lock:
            _shown.remove(item)
            if not _shown:
                F.__class__ = types.ModuleType
