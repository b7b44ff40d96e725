"""Has a norm or an activation write autocast's type at once, where readers.py proves that it may.

That saves a cast in each direction, and the float32 tensors between them.
"""

import ast
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from rapt._fuse import classes, norms, probing, readers, recompute, source
from rapt._private import is_autocasting


class _Site:
    """Stands in for one call `self.child(x)`."""

    def __init__(self, function: Any, place: Any) -> None:
        self.function, self.place = function, place
        self.proofs: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    def __call__(self, module: nn.Module, child: Any, x: Any) -> Any:
        if is_autocasting() and type(x) is Tensor and (run := classes.typed_forward(child)):
            if module not in self.proofs:
                self.proofs[module] = readers.prove(module, self.function, self.place)
            premises, dtype = self.proofs[module], probing.setting_of(x)[1]
            if dtype and premises is not None and readers.hold(premises, module):
                return recompute.offer(run(child, x, dtype))
        return child(x)


def rule(node: Any, editor: source.Editor) -> ast.AST | None:
    if not source.child_called(node, editor.function):
        return None
    site = editor.name_for(_Site(editor.function, source.place_of(node)))
    return ast.Call(site, [node.func.value, node.func, *node.args], [])


def find(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The children whose results can have 16 bits."""
    children = {
        name: x
        for name, x in module.named_children()
        if classes.typed_forward(x) or norms.is_pytorchs(x)
    }
    function = inspect.unwrap(classes.own_class(module).forward)
    node: Any
    for node in source.nodes(function) if children else ():
        child = children.get(source.child_called(node, function) or "")
        if child is not None and readers.prove(module, function, source.place_of(node)) is not None:
            yield "cast", child
