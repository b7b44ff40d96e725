"""What the code of a module does about attention, as far as can be told without running it."""

import contextlib
import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import nn
from transformers import AttentionInterface, PreTrainedModel

from rapt.integrations.transformers._attend import attend

# Every model reaches these, and they speak of attention and masks on nobody's behalf.
_FRAMEWORK = re.compile(r"(torch|transformers(?!\.models\.))(\.|$)")
_TENSOR_TEST = re.compile(r"isinstance \w*mask\w* (\w+ ){0,2}Tensor |is_tensor \w*mask")
_DROPPED_MASK = re.compile(r"^ +attention_mask = None$", re.MULTILINE)
_OPTIONAL_MASK = re.compile(
    r"""
    ^(\ +)if\ \w*mask\ is\ not\ None:\n
    \1\ +\w+\ =\ create_causal_mask\(.*\n
    (\1\ .*\n|\n)*  # The rest of the block,
    (?!\1(el|\ )|\n)  # which has no other branch.
    """,
    re.MULTILINE | re.VERBOSE,
)

_Result = TypeVar("_Result")


def _cached(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    """`functools.cache`, whose annotations do not let a class be a key."""
    return functools.cache(function)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@_cached
def _forward_functions(kind: type) -> list[types.FunctionType]:
    """`forward`, and the methods and global functions that it names, directly or not."""
    found: list[types.FunctionType] = []
    pending = [inspect.getattr_static(kind, "forward", None)]
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function) if callable(function) else None
        if not isinstance(function, types.FunctionType) or function in found:
            continue
        if _FRAMEWORK.match(function.__module__ or ""):
            continue
        found.append(function)
        names = {name for code in _codes(function.__code__) for name in code.co_names}
        for name in names:
            pending += [function.__globals__.get(name), inspect.getattr_static(kind, name, None)]
            if "super" in names:
                pending += [vars(base).get(name) for base in kind.__mro__]
    return found


def _words(code: types.CodeType) -> str:
    """The names and strings that `code` uses, in order, each followed by a space."""
    return "".join(f"{x.argval} " for x in dis.get_instructions(code) if isinstance(x.argval, str))


@_cached
def _looks_up_attention(kind: type) -> bool:
    for function in _forward_functions(kind):
        for code in _codes(function.__code__):
            for name in code.co_names:
                is_registry = isinstance(function.__globals__.get(name), AttentionInterface)
                if is_registry or name == "ALL_ATTENTION_FUNCTIONS":
                    # The functions are items and not attributes, so `getattr` finds its default.
                    return f"getattr {name} " not in _words(code)
    return False


def uses_interface(module: nn.Module) -> bool:
    """Whether `module` calls the attention function that its config names."""
    return _looks_up_attention(type(module)) or any(x is attend for x in vars(module).values())


@_cached
def tests_for_tensor(kind: type) -> bool:
    """Whether the forward pass of `kind` asks if something called a mask is a tensor."""
    codes = (code for function in _forward_functions(kind) for code in _codes(function.__code__))
    texts = (_words(x) for x in codes if "Tensor" in x.co_names or "is_tensor" in x.co_names)
    # A test ahead of the call that makes the mask is of the caller's padding mask.
    return any(_TENSOR_TEST.search(re.split(r"create_\w+_mask ", x, maxsplit=1)[-1]) for x in texts)


@_cached
def names_in_code(kind: type) -> frozenset[str]:
    """The variables, attributes, keywords and strings in the forward pass of `kind`."""
    codes = [code for function in _forward_functions(kind) for code in _codes(function.__code__)]
    items = [x for code in codes for x in (code.co_varnames, code.co_names, *code.co_consts)]
    names = (name for x in items for name in (x if isinstance(x, tuple) else (x,)))
    return frozenset(name for name in names if isinstance(name, str))


@_cached
def negates_mask(kind: type) -> bool:
    """Whether `kind` calls `logical_not` on its attention mask."""
    codes = (x.__code__ for x in _forward_functions(kind) if "logical_not" in x.__code__.co_names)
    return any("attention_mask logical_not " in _words(code) for code in codes)


def pools_tokens(kind: type) -> bool:
    """Whether `kind` reduces runs of tokens to one, to make patches."""
    return "scatter_reduce" in names_in_code(kind)


def chooses_blocks_among_padding(kind: type) -> bool:
    """Whether `kind` chooses blocks of keys by an indexer that is not told of the padding."""
    return "block_indices" in names_in_code(kind) and not drops_mask_for_blocks(kind)


def appends_pool(kind: type) -> bool:
    """Whether `kind` appends compressed keys to those of its window, and a bias to its mask."""
    return {"compressor", "block_bias", "sliding_window", "cat"} <= names_in_code(kind)


@_cached
def declared_inputs(kind: type) -> frozenset[str]:
    """The parameters of `forward`, and of the methods that it calls."""
    functions = _forward_functions(kind)
    return frozenset(name for x in functions for name in inspect.signature(x).parameters)


def _source_matches(kind: type, name: str, pattern: re.Pattern[str]) -> bool:
    """Reading source is slow, so this searches only the functions that use `name`."""
    for function in _forward_functions(kind):
        if name in function.__code__.co_names + function.__code__.co_varnames:
            with contextlib.suppress(OSError):
                if pattern.search(inspect.getsource(function)):
                    return True
    return False


@_cached
def masks_only_with_padding(kind: type) -> bool:
    """Whether `kind` makes its causal mask only when it is given a padding mask."""
    return _source_matches(kind, "create_causal_mask", _OPTIONAL_MASK)


@_cached
def drops_mask_for_blocks(kind: type) -> bool:
    """Whether `kind` passes `block_indices` in place of its mask, and so loses its padding."""
    return _source_matches(kind, "block_indices", _DROPPED_MASK)


def has_eager_function(kind: type) -> bool:
    return any("eager" in x.__name__ for x in _forward_functions(kind))


def eager_ignores_is_causal(kind: type) -> bool:
    """Whether `kind` has an eager function, and neither it nor `forward` reads `is_causal`."""
    return has_eager_function(kind) and "is_causal" not in names_in_code(kind)


def _globals_in_files_of(kind: type) -> list[object]:
    """The globals of the files that define `kind` and its bases."""
    files = {x.__module__ for x in kind.__mro__ if not _FRAMEWORK.match(x.__module__)}
    return [x for name in files & sys.modules.keys() for x in vars(sys.modules[name]).values()]


def models_in_files_of(kind: type) -> list[type[PreTrainedModel]]:
    classes = (x for x in _globals_in_files_of(kind) if isinstance(x, type))
    return [x for x in classes if issubclass(x, PreTrainedModel)]


def class_tables(kind: type) -> list[dict[str, type]]:
    """The tables in the files of `kind` that give an attention class for each implementation."""
    tables = (x for x in _globals_in_files_of(kind) if type(x) is dict)
    return [x for x in tables if isinstance(x.get("eager"), type)]
