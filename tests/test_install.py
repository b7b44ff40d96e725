"""One build serves any recent PyTorch, with or without a GPU, and keeps to itself."""

import re
from pathlib import Path

import pytest
import torch
from processes import output_of, python

import rapt
from rapt import _core

TRAIN = """
import rapt, torch
q = torch.zeros(1, 4, 1, 8)
v = torch.arange(4.0).view(1, 4, 1, 1).requires_grad_()
out = rapt.attention(q, q, v)
out.sum().backward()
assert out.flatten().tolist() == [1.5] * 4 and v.grad.flatten().tolist() == [1] * 4
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "/libgomp" in line}
assert len(runtimes) <= 1, runtimes
print(torch.__version__)
"""
THIS_BUILD = {"PYTHONPATH": str(Path(rapt.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}


def symbols(kind):
    listing = output_of("nm", "-DC", "--format=just-symbols", kind, _core.__file__)
    return listing.splitlines()


def test_the_extension_exports_only_its_own_symbols():
    assert [name for name in symbols("--defined-only") if "rapt" not in name] == ["PyInit__core"]


def test_the_extension_links_neither_pytorch_nor_cuda():
    needed = symbols("--undefined-only")
    assert "PyTuple_New" in needed
    assert not [x for x in needed if re.search(r"\b(at|c10|torch)::|^(cu[A-Z]|cuda|nvrtc)", x)]


def test_it_runs_with_no_gpu_and_shares_pytorchs_openmp():
    assert python("-c", TRAIN, env=THIS_BUILD).strip() == torch.__version__


def test_it_runs_under_another_pytorch(pytestconfig):
    if not (other := pytestconfig.getoption("other_python")):
        pytest.skip("needs --other-python")
    assert output_of(other, "-c", TRAIN, env=THIS_BUILD).strip() != torch.__version__


def test_a_pytorch_that_is_too_old_is_named():
    script = "import torch; torch.Tensor.__dlpack_c_exchange_api__ = None; import rapt"
    error = python("-c", script, status=1)
    assert "ImportError: Rapt needs PyTorch 2.10 or later" in error
    assert f"but found {torch.__version__}" in error
