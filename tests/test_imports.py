"""Which names the package may use, and what importing it may cost."""

import ast
import re
from pathlib import Path

import pytest
from processes import python

import rapt
from rapt import _private

PACKAGE = Path(rapt.__file__).parent
# `bench` calls Rapt's peers by their private names, and checks them against the reference.
MODULES = [
    x.relative_to(PACKAGE) for x in sorted(PACKAGE.rglob("*.py")) if x.parent.name != "bench"
]

# Of named tuples, of transformers, and Rapt's own.
NOT_OF_PYTORCH = re.compile(r"_(fields|asdict|replace|make|attn_impl\w+|supports_\w+|rapt_\w+)$")


def dotted_names(module):
    """All that a module imports, and every chain of attributes that it reads or writes."""
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{x.name}" for x in node.names)
        elif isinstance(node, ast.Attribute):
            yield f"{getattr(node.value, 'id', '')}.{node.attr}"


def is_private(name):
    owner, *attributes = name.split(".")
    ours = owner in ("rapt", "self", "cls")
    return not ours and any(
        re.match("_[^_]", x) and not NOT_OF_PYTORCH.match(x) for x in attributes
    )


def users_of(is_meant):
    found = {str(x): sorted(filter(is_meant, dotted_names(x))) for x in MODULES}
    return {module: names for module, names in found.items() if names}


def test_one_module_holds_the_private_names_of_pytorch():
    found = users_of(is_private)
    assert "torch._C" in found.pop("_private.py")
    assert not found


def test_only_the_accuracy_rule_uses_the_reference():
    found = users_of(lambda name: name.startswith("rapt.reference"))
    assert found.keys() == {"accuracy.py"}


@pytest.mark.parametrize("name", _private._ON_DEMAND)
def test_pytorch_has_the_names_that_are_looked_up_on_demand(name):
    assert callable(getattr(_private, name))


def test_importing_needs_neither_those_names_nor_the_compiler():
    script = """
import sys, torch
del torch._fused_sdp_choice, torch._addmm_activation, torch._native_multi_head_attention
import rapt
assert "torch._dynamo" not in sys.modules
"""
    python("-c", script)
