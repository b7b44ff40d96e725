"""Proves from a model's source that a result is read only by autocast's matrix products.

Those round their inputs to 16 bits, so such a result may have 16 bits from the start. The proof
follows it through variables, views, functions and child modules, along every branch. Whatever it
does not know counts as another reader: a residual sum, a `return`, a question about its `dtype`.
"""

import ast
import inspect
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rapt import _private
from rapt._fuse import classes, source

Path = tuple[str, ...]  # Of attributes, from the module whose `forward` has the result.
Premises = dict[Path, Any]  # What the proof found there, by `_state_of`.

_PRODUCTS = (nn.functional.linear, torch.addmm)
_MOVES = (torch.roll, nn.functional.pad)  # These and the next commute with rounding.
_VIEWS = frozenset(("view", "reshape", "permute", "transpose", "flatten", "contiguous"))
_SIZES = frozenset(("shape", "size", "dim", "ndim", "device"))
_INTROSPECTION = frozenset(("locals", "vars", "eval", "exec"))
_PLAIN_WEIGHTS = (nn.Parameter, Tensor, type(None))
_DEEPEST_CALL = 8
_OBSERVED = object()


class _UnprovedError(Exception):
    pass


def _at(module: Any, path: Path) -> Any:
    for name in path:
        module = getattr(module, name, None)
    return module


def _state_of(x: Any) -> Any:
    """What decides which code runs when x is called."""
    if not isinstance(x, nn.Module):
        return getattr(x, "__func__", x)
    if classes.is_observed(x) or type(_private.own_weight(x)) not in _PLAIN_WEIGHTS:
        return _OBSERVED
    return classes.own_class(x).forward


def hold(premises: Premises, module: nn.Module) -> bool:
    """False while a reader has a hook, or after it was replaced, as by an adapter."""
    return all(_state_of(_at(module, path)) is state for path, state in premises.items())


class _Walk:
    """One call of one function. `holders` are the variables that may hold the result."""

    def __init__(self, proof: "_Proof", function: Any, path: Path | None, depth: int) -> None:
        node = source.definition(function)
        if node is None or depth > _DEEPEST_CALL or _INTROSPECTION & {*function.__code__.co_names}:
            raise _UnprovedError
        self.proof, self.function, self.node = proof, function, node
        self.path, self.depth = path, depth  # The path is that of `self`, in a method.
        self.holders: set[str] = set()
        self.returns_it = False

    def hold_in(self, name: str) -> None:
        code = self.function.__code__
        if name not in code.co_varnames or name in code.co_cellvars:
            raise _UnprovedError
        self.holders.add(name)

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    if self.is_result(value):
                        self.hold_in(name)
                    else:
                        self.holders.discard(name)
                case ast.Assign([ast.Tuple(targets)], value):
                    self.forbid(value, *(x for x in targets if not isinstance(x, ast.Name)))
                    self.holders -= {x.id for x in targets if isinstance(x, ast.Name)}
                case ast.If(test, body, otherwise):
                    self.forbid(test)
                    before = set(self.holders)
                    self.run(body)
                    after, self.holders = self.holders, before
                    self.run(otherwise)
                    self.holders |= after
                case ast.Return(value) if value is not None:
                    self.returns_it |= self.is_result(value)
                case ast.Assign() | ast.AugAssign() | ast.Expr():
                    self.forbid(*ast.iter_child_nodes(statement))
                case _:  # Such as a loop, or a `with` that may turn autocast off.
                    if any(map(self.names_it, ast.walk(statement))):
                        raise _UnprovedError

    def names_it(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return self.depth == 0 and source.place_of(node) == self.proof.place
        return isinstance(node, ast.Name) and node.id in self.holders

    def forbid(self, *nodes: ast.AST) -> None:
        if any(map(self.is_result, nodes)):
            raise _UnprovedError

    def is_result(self, node: ast.AST) -> bool:
        """Whether an expression may be the result, or a view of it."""
        if self.names_it(node):
            return True
        match node:
            case ast.Attribute(value, name) if name in _SIZES:
                self.is_result(value)
            case ast.Compare(value, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                self.is_result(value)
            case ast.IfExp(test, first, second):
                self.forbid(test)
                return self.is_result(first) | self.is_result(second)
            case ast.Call(ast.Attribute(value, name), given, named) if (
                name in _VIEWS and self.is_result(value)
            ):
                self.forbid(*given, *named)
                if name == "view" and len(given) < 2:  # It may be given a type.
                    raise _UnprovedError
                return True
            case ast.Call():
                return self.call(node)
            case _:
                self.forbid(*ast.iter_child_nodes(node))
        return False

    def call(self, node: ast.Call) -> bool:
        self.forbid(node.func)
        slots: list[Any] = [i for i, x in enumerate(node.args) if self.is_result(x)]
        if slots and any(isinstance(x, ast.Starred) for x in node.args):
            raise _UnprovedError
        slots += [x.arg for x in node.keywords if self.is_result(x.value)]
        if not slots:
            return False
        if self.path is not None and (name := source.own_attribute(node.func, self.function)):
            return self.call_attribute((*self.path, name), slots)
        callee = self.resolved(node.func)
        if callee in _PRODUCTS and "out" not in (x.arg for x in node.keywords):
            self.proof.products += 1
            return False
        if callee in _MOVES and slots == [0]:
            return True
        return self.enter(callee, None, slots)

    def resolved(self, node: ast.expr) -> Any:
        code = self.function.__code__
        match node:
            case ast.Name(name) if (
                name not in code.co_varnames + code.co_cellvars + code.co_freevars
            ):
                return self.function.__globals__.get(name)
            case ast.Attribute(value, name) if inspect.ismodule(owner := self.resolved(value)):
                return getattr(owner, name, None)
        return None

    def call_attribute(self, path: Path, slots: list[Any]) -> bool:
        root = self.proof.module
        callee = _at(root, path)
        state = self.proof.premises[path] = _state_of(callee)
        if callee is None:  # This branch cannot run.
            return False
        if isinstance(callee, MethodType) and callee.__self__ is _at(root, path[:-1]):
            path = path[:-1]
        elif not isinstance(callee, nn.Module):
            raise _UnprovedError
        return self.enter(state, path, [x + 1 if type(x) is int else x for x in slots])

    def enter(self, function: Any, path: Path | None, slots: list[Any]) -> bool:
        if not isinstance(function, FunctionType):
            raise _UnprovedError
        walk, code = _Walk(self.proof, function, path, self.depth + 1), function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for slot in slots:
            name = names[slot] if type(slot) is int and slot < code.co_argcount else slot
            if name not in names:
                raise _UnprovedError
            walk.hold_in(name)
        walk.run(walk.node.body)
        return walk.returns_it


class _Proof:
    def __init__(self, module: nn.Module, place: Any) -> None:
        self.module, self.place = module, place
        self.premises: Premises = {}
        self.products = 0


def prove(module: nn.Module, function: Any, place: Any) -> Premises | None:
    """For the call at this place in a method of the module. None if it may have other readers."""
    proof = _Proof(module, place)
    try:
        walk = _Walk(proof, function, (), 0)
        walk.run(walk.node.body)
    except _UnprovedError:
        return None
    return proof.premises if proof.products and not walk.returns_it else None
