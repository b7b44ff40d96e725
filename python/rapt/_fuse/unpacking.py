"""Makes the gradient of `qkv.unbind(0)` in the memory order of `qkv`.

PyTorch stacks the three gradients with that axis outermost. If `qkv` was permuted, as in most
vision transformers, the stack is slow, and a second copy then undoes the permutation.
"""

import ast
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rapt._fuse import classes, recompute, source
from rapt._fuse.probing import is_ordinary


def _unbind(x: Any, axis: int) -> Any:
    """The same views as `x.unbind(axis)`."""
    is_recorded = type(x) is Tensor and x.requires_grad and torch.is_grad_enabled()
    if not is_recorded or not is_ordinary((x,)) or axis >= x.dim() or x.is_contiguous():
        return x.unbind(axis)
    recompute.drop_input_of(x)
    strides = x.stride()
    order = sorted(range(len(strides)), key=lambda i: -strides[i])
    rest = [i for i in order if i != axis]
    back = [*map(rest.index, sorted(rest))]
    return tuple([part.permute(back) for part in x.permute(order).unbind(order.index(axis))])


def rule(node: ast.AST, editor: source.Editor) -> ast.AST | None:
    match node:
        case ast.Call(ast.Attribute(x, "unbind"), [ast.Constant(0) as axis], []):
            return ast.Call(editor.name_for(_unbind), [x, axis], [])
    return None


def find(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    kind = classes.own_class(module)
    if classes.names_used(kind) >= {"unbind", "permute"} and source.applies(kind.forward, rule):
        yield "unbind", module
