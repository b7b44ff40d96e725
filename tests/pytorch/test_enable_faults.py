"""Under `enable`, a kernel that cannot be compiled costs one warning. Real faults are raised."""

import os

import pytest
import torch
import torch.nn.functional as F
from processes import python
from support import check_left_to_pytorch, enabled_afresh, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

from rapt import _core

NOT_COMPILED = RuntimeError("NVRTC 12.4 could not compile hopper/backward/kernel.cu:\nits log")
COMPILER_FAULTS = {
    "rejected": NOT_COMPILED,
    "missing": NotImplementedError("running on a GPU needs NVRTC 12.4 to 13.x, and none was found"),
    "not_loaded": RuntimeError("CUDA error 222 (unsupported toolchain) while loading rapt_forward"),
}
REAL_FAULTS = {
    "memory": torch.OutOfMemoryError("CUDA out of memory"),
    "memory_for_code": RuntimeError("CUDA error 2 (out of memory) while loading rapt_forward"),
    "address": RuntimeError("CUDA error 700 (an illegal memory access) while launching a kernel"),
    "lengths": _core.BadLengthsError("an earlier call met bad lengths or pages"),
}


def fail_plans(monkeypatch, error, *, empty_too=False):
    """Makes planning fail, except for an empty batch, which compiles nothing. Lists the tries."""
    tries = []

    def failing(function):
        def fail(tensors, *rest):
            if not (tensors[0].numel() or empty_too):
                return function(tensors, *rest)
            tries.append(tensors)
            raise error

        return fail

    for name in ("forward", "try_forward", "explain"):
        monkeypatch.setattr(_core, name, failing(getattr(_core, name)))
    return tries


def attend(x, dropout_p=0.0):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout_p)


@pytest.mark.parametrize("fault", COMPILER_FAULTS)
def test_pytorch_takes_over_and_the_compiler_is_not_asked_again(fault, monkeypatch):
    tries = fail_plans(monkeypatch, COMPILER_FAULTS[fault])
    x, y = torch.randn(1, 2, 9, 8, requires_grad=True), torch.randn(1, 2, 300, 16)
    check_left_to_pytorch(lambda: (with_gradients(attend, x), attend(y)), "could not be compiled")
    assert len(tries) == 2


def test_compiled_code_finds_out_while_it_is_traced(monkeypatch):
    fail_plans(monkeypatch, NOT_COMPILED)
    torch.compiler.reset()
    function = torch.compile(attend, backend="eager", fullgraph=True)
    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    check_left_to_pytorch(lambda: with_gradients(function, x), "NVRTC 12.4")


def test_the_fast_path_falls_back_too(monkeypatch):
    module, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 9, 16)
    fail_plans(monkeypatch, NOT_COMPILED)
    with torch.no_grad():
        expected = module(x, x, x, need_weights=False)
        with enabled_afresh() as notices:
            torch.testing.assert_close(module(x, x, x, need_weights=False), expected)
    assert len(notices) == 1


def test_checkpointing_repeats_the_dropout_of_the_call_that_failed(monkeypatch):
    fail_plans(monkeypatch, NOT_COMPILED)
    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    results = []
    for function in (attend, lambda *x: checkpoint(attend, *x, use_reentrant=False)):
        torch.manual_seed(1)
        with enabled_afresh():
            results.append(with_gradients(function, x, 0.5))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("fault", REAL_FAULTS)
def test_real_faults_reach_the_caller(fault, monkeypatch):
    error = REAL_FAULTS[fault]
    fail_plans(monkeypatch, error, empty_too=fault in ("memory", "lengths"))
    with enabled_afresh() as notices, pytest.raises(type(error)) as raised:
        attend(torch.randn(1, 2, 9, 8))
    assert raised.value is error
    assert not notices


def test_a_report_of_bad_lengths_is_not_taken_for_a_refusal(monkeypatch):
    fail_plans(monkeypatch, REAL_FAULTS["lengths"])
    with enabled_afresh(), pytest.raises(_core.BadLengthsError):
        attend(torch.randn(1, 2, 9, 8))


@pytest.mark.slow
def test_a_program_trains_without_nvrtc(gpu, tmp_path):
    script = """
import warnings, torch, rapt
x = torch.randn(2, 2, 99, 64, device="cuda", dtype=torch.half, requires_grad=True)
with rapt.enable(), warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    for mask in (None, x[0, 0, :, 0].expand(99, 99) > -1):
        torch.nn.functional.scaled_dot_product_attention(x, x, x, mask).sum().backward()
assert sum("could not be compiled" in str(warning.message) for warning in seen) == 1
assert x.grad.isfinite().all()
"""
    python("-c", script, env={"RAPT_NVRTC": os.fspath(tmp_path / "libnvrtc.so")})
