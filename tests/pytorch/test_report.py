"""`rapt.report`, and calls in PyTorch's profiler."""

import re

import pytest
import torch
import torch.nn.functional as F
from processes import python
from support import enabled_afresh, normal
from torch.profiler import ProfilerActivity, profile

import rapt


def counted(run):
    before = rapt.report()
    run()
    return rapt.report() - before


def train(x):
    rapt.attention(x, x, x).sum().backward()


def family_of(x):
    """What runs a few keys, with heads of 64."""
    return "cpu" if x.is_cpu else "short"


@pytest.mark.parametrize("compiled", [False, True])
def test_calls_are_counted_by_operation_and_family(compiled, device):
    def model(x):
        return rapt.softmax(rapt.attention(x, x, x))

    function = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    x = normal(device, 2, 40, 2, 64)
    report = counted(lambda: (function(x) + function(x)).sum().backward())
    families = {"attention": family_of(x), "softmax": device.type}
    assert report.calls == {
        (f"{operation}_{direction}", family): 2
        for operation, family in families.items()
        for direction in ("forward", "backward")
    }
    assert re.search(rf"2 +attention_forward +{family_of(x)}", str(report))


def test_decoding_has_its_own_family(gpu):
    q, k = normal(gpu, 2, 1, 2, 64).detach(), normal(gpu, 2, 300, 2, 64).detach()
    assert counted(lambda: rapt.attention(q, k, k)).calls == {("attention_forward", "decode"): 1}


def test_what_does_not_run_is_not_counted():
    x = torch.randn(1, 4, 1, 8)

    def run():
        rapt.explain(x, x, x)
        with pytest.raises(rapt.BadLengthsError):
            rapt.attention(x, x, x, seqlens_k=torch.tensor([5]))

    assert str(counted(run)) == "Nothing ran on Rapt."


def test_every_fallback_is_counted_with_its_reason():
    x, module = torch.randn(2, 9, 8), torch.nn.MultiheadAttention(8, 2, batch_first=True)

    def run():
        for _ in range(3):
            F.scaled_dot_product_attention(*[x.double()] * 3)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            module(x, x, x)
            with torch.no_grad():
                module.eval()(x, x, x)

    with enabled_afresh():
        report = counted(run)
    assert not report.calls
    assert report.fallbacks == {
        ("attention", "Rapt has no kernels for torch.float64 on cpu"): 3,
        ("attention", "sdpa_kernel asks for the math back end"): 2,
    }
    assert re.search("Left to PyTorch:\n +3 +attention +Rapt has no kernels", str(report))


def test_the_time_spent_compiling(tmp_path):
    script = """
import torch, rapt, rapt.system
with rapt.system.warm("h100"):
    rapt.pack_mask(torch.ones(1, 1, 8, 8, dtype=torch.bool))
    first = rapt.report()
    rapt.pack_mask(torch.ones(1, 1, 8, 8, dtype=torch.bool))
assert first.compile_seconds > 0 and (rapt.report() - first).compile_seconds == 0
print(first)
"""
    assert "Compiled 1 kernel(s) in" in python("-c", script, env={"RAPT_CACHE_DIR": str(tmp_path)})


def test_calls_appear_in_the_profiler(device):
    x = normal(device, 2, 40, 2, 64)
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        train(x)
        with pytest.raises(TypeError):
            rapt.pack_mask(x)
        train(x)
    ours = [event for event in recorded.events() if event.name.startswith("rapt.attention")]
    names = [
        f"rapt.attention_{direction} ({family_of(x)})" for direction in ("forward", "backward")
    ]
    assert [event.name for event in ours] == names * 2
    # An event that was left open would hold the later ones.
    assert not [x for x in ours if x.cpu_parent and x.cpu_parent.name.startswith("rapt.")]
