"""Kernels must not read what an earlier one has yet to write, whatever else the GPU is doing.

Repeating one input hides such a race, since the workspace still holds the last call's copy. So
these calls take turns between two inputs.
"""

import pytest
import torch
from cases import FP32, Case, attention, misaligned, random_dout, require_values, restrided, run
from processes import python

import rapt
from rapt import _core

TURNS = 24
PACKED = dict(q_side="packed", k_side="packed")


@pytest.fixture(autouse=True)
def _usual_allocator(_poisoned, monkeypatch):
    """Filling each allocation would put other kernels between the calls."""
    monkeypatch.setattr(_core, "new_empty_strided", torch.Tensor.new_empty_strided)


def sdpa(q, k, v, bias, **_):
    out = rapt.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), bias)
    return out.transpose(1, 2), torch.zeros(())


def heads_last(x):
    return restrided(x, (0, 2, 3, 1))


def transposed(x):
    return restrided(x, (0, 1, 3, 2))


T5 = Case(b=32, h=12, sq=512, bias="hqk", mask="bk", pattern="padding")
CALLS = {
    "permuted bias": (T5, dict(bias=heads_last), attention),
    "permuted bias, no mask": (T5.but(mask=None), dict(bias=heads_last), attention),
    "odd bias": (T5.but(sq=515), {}, attention),
    "transposed float mask": (Case(b=4, h=16, sq=2048, bias="qk"), dict(bias=transposed), sdpa),
    "block mask": (Case(b=4, h=12, sq=2048, mask="bqk", pattern="blocks"), {}, attention),
    "misaligned": (T5.but(bias=None), dict.fromkeys("qkv", misaligned), attention),
    "short and long": (Case(b=200, h=8, sq=150, **PACKED), {}, attention),
    "short and long, bias": (
        Case(b=200, h=8, sq=150, bias="hqk", **PACKED),
        dict(bias=heads_last),
        attention,
    ),
    "split keys": (Case(h=4, sq=200, sk=8192), {}, attention),
    "float32": (Case(b=4, h=8, sq=512, dtype=FP32), {}, attention),
    "paged decode": (Case(b=8, h=8, hk=2, sq=1, sk=4096, k_side="used", page=16), {}, attention),
    "paged prefill": (Case(b=8, h=8, hk=2, sq=200, sk=999, k_side="used", page=16), {}, attention),
}


def inputs_of(case, layouts, device):
    arguments = case.arguments(device)
    if case.bias:  # Its gradient's kernel would be the first to need the copy.
        arguments["bias"] = arguments["bias"].detach()
    for name, layout in layouts.items():
        x = arguments[name]
        arguments[name] = layout(x.detach()).requires_grad_(x.requires_grad)
    return arguments, random_dout(arguments) if arguments["q"].requires_grad else None


@pytest.mark.parametrize("name", CALLS)
def test_changing_inputs(name, gpu):
    case, layouts, function = CALLS[name]
    inputs = [inputs_of(case.but(seed=seed), layouts, gpu) for seed in (0, 1)]
    # Each pass is repeated on one input until every copy that it could find is a right one.
    settled = [[run(*given, function=function) for _ in range(3)][-1] for given in inputs]

    torch.cuda.synchronize()  # The other stream must not get memory that these calls still use.
    memory = torch.empty(2, 2**26, dtype=torch.uint8, device=gpu)
    traffic = torch.cuda.Stream()
    torch.cuda._sleep(20_000_000)  # The calls queue up, and so run back to back.
    results = []
    for turn in range(TURNS):
        with torch.cuda.stream(traffic):
            memory[0].copy_(memory[1])
        results.append(run(*inputs[turn % 2], function=function))
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        # Gradients are summed in an order that varies.
        require_values(result, roundings=2, **settled[turn % 2])


@pytest.mark.slow
def test_changing_inputs_with_slow_auxiliary_kernels(gpu):
    tests = f"{__file__}::test_changing_inputs"
    python("-m", "pytest", "-q", tests, env={"RAPT_CUDA_DELAY_US": "300"})


LATE_QUERIES = """
import ctypes, sys, torch, rapt

def step():
    q = torch.zeros(2, 300, 4, 64, dtype=torch.bfloat16, device="cuda")
    new = torch.randn_like(q)
    expected = rapt.attention(new, new, new), rapt.softmax(new)
    torch.cuda._sleep(100_000_000)
    q.copy_(new)
    torch.testing.assert_close((rapt.attention(q, q, q), rapt.softmax(q)), expected)

if sys.argv[1] == "green":
    step()
    context = torch.cuda.GreenContext.create(32, 0)
    context.set_context()
else:
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
step()
"""


@pytest.mark.parametrize("kind", ["green", "own"])
@pytest.mark.slow
def test_a_call_runs_in_the_callers_context(kind, gpu):
    python("-c", LATE_QUERIES, kind)
