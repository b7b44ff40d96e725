"""Runs `self.norm(x) * (1 + scale) + shift`, as diffusion transformers write it, in one pass.

A `.float()` before the norm and a `.type_as(...)` after the whole go into that pass too.
"""

import ast
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rapt._fuse import classes, norms, probing, source


def _on_rapt(norm: Any, x: Any, widens: bool, like: Any, terms: Any) -> Tensor | None:
    tensors = (x, *terms, *(() if like is None else (like,)))
    plan_of = getattr(classes.typed_forward(norm), "plan_of", None)
    if plan_of is None or any(type(t) is not Tensor for t in tensors):
        return None
    if not (probing.is_ordinary(tensors) and probing.is_supported(*tensors) and x.is_contiguous()):
        return None
    if any(t.dim() != x.dim() or (t.requires_grad and t.shape[-2:-1] != (1,)) for t in terms):
        return None  # The gradient of a row for each token would take much memory.
    given = x.new_empty((1,) * (x.dim() - 1) + x.shape[-1:], dtype=torch.float32) if widens else x
    weight, bias, plan = plan_of(norm, given)
    if not isinstance(plan, tuple) or (like is not None and like.device != x.device):
        return None
    dtype = plan[-1] or given.dtype
    for t in terms:
        dtype = torch.promote_types(dtype, t.dtype)
    with contextlib.suppress(ValueError):  # Such as terms that broadcast in another way.
        return norms.run(
            x, weight, bias, (*plan[:-1], dtype if like is None else like.dtype), *terms
        )
    return None


def _modulated(norm: Any, x: Any, widens: bool, like: Any, *terms: Any) -> Any:
    if (y := _on_rapt(norm, x, widens, like, terms)) is not None:
        return y
    y = norm(x.float() if widens else x)
    y = y * (1 + terms[0]) + terms[1] if terms else y
    return y if like is None else y.type_as(like)


def _is_simple(node: ast.AST) -> bool:
    """Whether it may as well be evaluated before the norm."""
    match node:
        case ast.Call(ast.Attribute(value, "unsqueeze"), [ast.Constant()], []):
            return _is_simple(value)
        case ast.Subscript() | ast.Tuple() | ast.Slice():
            return all(map(_is_simple, ast.iter_child_nodes(node)))
    return isinstance(node, ast.Name | ast.Constant | ast.Load)


def _arguments(node: ast.AST, function: Any) -> list[Any] | None:
    """Those of `_modulated`, if this is such an expression."""
    like, terms = None, []
    match node:
        case ast.Call(ast.Attribute(inner, "type_as"), [ast.Name() as other], []):
            node, like = inner, other
    match node:
        case ast.BinOp(
            ast.BinOp(inner, ast.Mult(), ast.BinOp(ast.Constant(1), ast.Add(), scale)),
            ast.Add(),
            shift,
        ) if _is_simple(scale) and _is_simple(shift):
            node, terms = inner, [scale, shift]
    if not isinstance(node, ast.Call) or not source.child_called(node, function):
        return None
    x, widens = node.args[0], False
    match x:
        case ast.Call(ast.Attribute(inner, "float"), [], []):
            x, widens = inner, True
    if not terms and not (widens and like):
        return None
    return [node.func, x, ast.Constant(widens), like or ast.Constant(None), *terms]


def rule(node: ast.AST, editor: source.Editor) -> ast.AST | None:
    arguments = _arguments(node, editor.function)
    return None if arguments is None else ast.Call(editor.name_for(_modulated), arguments, [])


def find(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    children = {name: x for name, x in module.named_children() if norms.is_norm(x)}
    function = inspect.unwrap(classes.own_class(module).forward)
    for node in source.nodes(function) if children else ():
        if (arguments := _arguments(node, function)) and arguments[0].attr in children:
            yield "modulation", children[arguments[0].attr]
