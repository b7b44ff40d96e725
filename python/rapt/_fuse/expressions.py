"""Swaps the pieces that are expressions within a module's `forward`.

Each kind has a `find`, for the modules that would gain, and a `rule` that edits the source.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from rapt._fuse import casts, classes, modulation, norms, source, unpacking

_KINDS = (modulation, casts, unpacking)


@functools.cache
def _rewritten(function: Any) -> Any:
    return source.rewritten(function, [x.rule for x in _KINDS])


def _forward_of(kind: Any) -> Callable[..., Any]:
    return _rewritten(kind.forward) or kind.forward


def swap(model: nn.Module) -> Iterator[classes.Finding]:
    for module in model.modules():
        for piece, part in [found for x in _KINDS for found in x.find(module)]:
            can_copy = _rewritten(classes.own_class(module).forward) is not None
            reason = classes.install(module, _forward_of) if can_copy else classes.NOT_COPIED
            if not reason and norms.is_pytorchs(part):
                norms.install(part)
            yield piece, part, reason
