"""Finds the modules that hold PyTorch's attention function under its own name."""

import operator
import sys
from types import ModuleType
from typing import Any

import torch

NAME = "scaled_dot_product_attention"

# A search takes a millisecond, so it is repeated only after an import.
_searched: list[Any] = []
_found: list[Any] = []


def _may_be_given_ours(module: Any, original: Any) -> bool:
    if not issubclass(type(module), ModuleType):
        return False
    names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
    if names.get(NAME) is not original or names.get("__name__", "").partition(".")[0] == "torch":
        return False
    # A subclass or a mode may compare that name with the function that it is shown.
    classes = (x for x in list(names.values()) if issubclass(type(x), type))
    return not any("__torch_function__" in vars(x) and x is not torch.Tensor for x in classes)


def importers_of(original: Any) -> set[Any]:
    modules = list(sys.modules.values())
    if len(modules) != len(_searched) or not all(map(operator.is_, modules, _searched)):
        _searched[:] = modules
        _found[:] = [x for x in modules if _may_be_given_ours(x, original)]
    # A script or a notebook goes on importing names.
    return {x for x in (*_found, sys.modules.get("__main__")) if _may_be_given_ours(x, original)}
