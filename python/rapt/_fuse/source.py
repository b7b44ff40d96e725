"""Reads a function's source, and compiles a copy in which some expressions call Rapt."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from rapt._fuse import classes

_ANNOTATIONS = __future__.annotations.compiler_flag


@functools.lru_cache(8)
def _compiled(file: str, text: str) -> tuple[ast.Module, set[CodeType]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import has shown them.
        tree = ast.parse(text, file)
        return tree, set(classes.codes(compile(tree, file, "exec", dont_inherit=True)))


@functools.cache
def definition(function: Any) -> ast.FunctionDef | None:
    """None unless the source is there, and compiles to the very code that is running."""
    if not isinstance(function, FunctionType):
        return None
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        tree, codes = _compiled(code.co_filename, text)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree) if code in codes else ():
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                return node
    return None


def own_attribute(node: ast.AST, function: FunctionType) -> str | None:
    """The name, if this is `self.name`."""
    match node:
        case ast.Attribute(ast.Name(owner), name) if (owner,) == function.__code__.co_varnames[:1]:
            return name
    return None


def nodes(function: Any) -> Iterable[ast.AST]:
    return ast.walk(tree) if (tree := definition(function)) else ()


def child_called(node: ast.AST, function: FunctionType) -> str | None:
    """The name, if this is `self.name(x)`."""
    match node:
        case ast.Call(callee, [x], []) if not isinstance(x, ast.Starred):
            return own_attribute(callee, function)
    return None


def place_of(node: ast.expr) -> tuple[int | None, ...]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


class Editor(ast.NodeTransformer):
    """Offers each node, the outermost first, to rules that return its replacement or None."""

    def __init__(self, function: FunctionType, rules: Iterable["Rule"]) -> None:
        self.function, self.rules = function, rules
        self.helpers: dict[str, Any] = {}

    def name_for(self, helper: Callable[..., Any]) -> ast.expr:
        """An expression for the helper. It becomes a constant, so the globals stay as they are."""
        self.helpers[key := f"<rapt helper {len(self.helpers)}>"] = helper
        return ast.Attribute(ast.Constant(key), "__call__", ast.Load())

    def visit(self, node: ast.AST) -> ast.AST:
        for rule in self.rules:
            if (found := rule(node, self)) is not None:
                node = ast.copy_location(found, node)
                break
        return self.generic_visit(node)

    def linked(self, code: CodeType) -> CodeType:
        def link(x: Any) -> Any:
            if isinstance(x, CodeType):
                return self.linked(x)
            return self.helpers.get(x, x) if type(x) is str else x

        return code.replace(co_consts=tuple(map(link, code.co_consts)))


Rule = Callable[[ast.AST, Editor], ast.AST | None]


def _edited(function: FunctionType, rules: Iterable[Rule]) -> classes.Body | None:
    code, node = function.__code__, definition(function)
    if node is None or any(x.startswith("_") and "__" in x[1:-2] for x in code.co_names):
        return None  # Private names are spelled by the class around them.
    editor, node = Editor(function, rules), copy.deepcopy(node)
    node.body = [editor.visit(x) for x in node.body]  # type: ignore[misc]
    if not editor.helpers:
        return None
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    outer.body[0].body = [node]
    module = compile(
        ast.fix_missing_locations(outer),
        code.co_filename,
        "exec",
        _ANNOTATIONS & code.co_flags,
        True,
    )
    found = next(x for x in classes.codes(module) if x.co_name == code.co_name)
    if found.co_freevars != code.co_freevars:
        return None
    return editor.linked(found), function.__globals__


def rewritten(function: Any, rules: Iterable[Rule]) -> Any:
    """A copy of a function, decorators included. None if no rule applies, or it cannot be made."""
    return classes.copied(function, lambda inner: _edited(inner, rules))


@functools.cache
def applies(function: Any, rule: Rule) -> bool:
    return rewritten(function, (rule,)) is not None
