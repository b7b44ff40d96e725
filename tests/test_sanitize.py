"""Every kernel, and each way in which it touches memory, at sizes that compute-sanitizer can bear.

The reference runs on the CPU, so that a sanitizer sees little but Rapt's own kernels.
"""

import pytest
import torch
from cases import FP8, FP32, Case, for_reference, over, random_dlse, random_dout, require, run
from row_cases import randn, run_norm, run_softmax
from test_max_scores import require_max_scores
from test_options import EVERY_OPTION

import rapt
from rapt import accuracy, system

pytestmark = pytest.mark.sanitize

CPU = torch.device("cpu")
PACKED = dict(q_side="packed", k_side="packed")
GAPS = dict(q_side="gaps", k_side="gaps")


def on_cpu(results):
    return {name: x.cpu() for name, x in results.items()}


def check_on_cpu(case, device):
    arguments = case.arguments(CPU)
    dout, dlse = (
        (None, None) if case.inference else (random_dout(arguments), random_dlse(arguments))
    )
    call = case.arguments(device)
    rapt.explain(**call)
    planned = system.kernel_counts()
    results = run(call, *(x if x is None else x.to(device) for x in (dout, dlse)))
    if case.dtype == FP8:  # Without an LSE it gets another kernel.
        results["out"] = rapt.attention(**call)
    assert system.kernel_counts() == planned, "the plan left out a kernel, so `rapt warm` would too"
    rapt.check_errors()
    require(on_cpu(results), accuracy.expect(for_reference(arguments), dout, dlse))


@over(
    [
        Case(),
        Case(d=128, causal=True, h=2, hk=1),
        Case(d=256, causal=True),
        Case(d=36, dv=101),
        Case(causal=True, **GAPS),
        Case(mask="bqk"),
        Case(block_mask="function", mask="b", h=2, hk=1),
        Case(block_mask="lists", mask="h", block_size=(64, 64), d=128),
        Case(block_mask="both", mask="bh", block_size=(48, 100), dtype=FP32),
        Case(bias="hqk"),
        Case(dropout_p=0.1, **PACKED),
        Case(bias="hqk", bias2="bk", sinks=True, deterministic=True),
        Case(alibi="bh", learned_alibi=True, causal=True, **GAPS),
        Case(d=264, causal=True, **GAPS),
        Case(d=264, causal=True, h=6, hk=1),
        Case(dtype=FP32),
        Case(d=7, dtype=FP32),
        EVERY_OPTION.but(dtype=FP32, deterministic=True, learned_alibi=True, **PACKED),
    ],
    [dict(b=3, sq=267, sk=273)],
)
def test_long_sequences(case, device):
    check_on_cpu(case, device)


@over(
    [
        Case(h=1, sq=70, sk=2500, d=40),
        Case(h=1, sq=70, sk=2500, d=256, causal=True),
        Case(b=45, h=6, hk=1, sq=65, sk=520, d=8, mask="bk", pattern="padding", inference=True),
        Case(b=3, h=1, sq=70, sk=4200, k_side="used", inference=True),
        Case(b=33, h=1, sq=150, sk=230, **GAPS),
    ]
)
def test_forward_schedules(case, device):
    """Split keys, sorted items and a table of tiles."""
    check_on_cpu(case, device)


def test_the_widest_heads(device):
    check_on_cpu(Case(d=520, b=1, h=1, hk=1, sq=35, sk=70, causal=True), device)


@over(
    [
        Case(b=5, sq=49, d=32, bias="hqk"),
        Case(b=9, sq=120, bias="hqk", mask="bk"),
        Case(b=5, sq=100, dropout_p=0.1, **PACKED),
        Case(b=67, h=4, sq=30, d=32, **PACKED),
        Case(b=2, sq=197),
        Case(b=5, sq=17, d=128, causal=True, mask="bk"),
        Case(b=5, sq=300, sk=77, d=40),
    ]
)
def test_short_sequences(case, device):
    check_on_cpu(case, device)


@over(
    [
        Case(sq=1, d=128, h=8),
        Case(sq=1, d=128, h=8, dtype=FP32),
        Case(sq=1, h=8, block_mask="function", mask="b"),
        Case(sq=1, h=8, k_side="used", page=256, deterministic=True),
        Case(sq=3, causal=True, k_side="used", sinks=True, page=16, h=8),
        Case(sq=1, k_side="used", page=7, cache_dtype=FP8, descale="bh", h=8),
        Case(sq=150, causal=True, q_side="packed", k_side="used", page=64, h=4),
        Case(sq=150, k_side="used", page=5, cache_dtype=FP8, descale="h"),
        Case(sq=150, d=128, causal=True, dtype=FP8, descale="bh"),
        Case(sq=150, d=40, k_side="used", page=16, dtype=FP8, scale=4.0),  # Redone in bfloat16.
        Case(sq=260, d=40, h=4, dtype=FP8, scale=4.0),  # And from copies of the keys.
    ],
    [dict(b=4, hk=2, sk=700, inference=True)],
)
def test_inference(case, device):
    check_on_cpu(case, device)


@over([Case(sq=300, **GAPS), Case(sq=60), Case(sq=1, sk=700, h=8)], [dict(b=3, inference=True)])
def test_max_scores(case, device):
    found = rapt.attention(**case.arguments(device), return_max_scores=True)[1]
    require_max_scores(case.arguments(CPU), found.cpu())


def test_appending_to_a_cache(device):
    caches = torch.zeros(2, 3, 4, 2, 64, dtype=torch.float16, device=device)
    new = torch.randn(2, 2, 3, 2, 64).half()
    lengths, table = torch.tensor([3, 0]), torch.tensor([[2, 0], [1, -1]])
    rapt.append_kv(
        *caches, *new.to(device), seqlens_k=lengths.to(device), page_table=table.to(device)
    )
    rapt.check_errors()
    assert torch.equal(caches.cpu().flatten(1, 2)[:, [11, 0, 1, 4, 5, 6]], new.flatten(1, 2))


# On a GPU a row then goes to a few lanes, a block, a cluster, and two passes.
@pytest.mark.parametrize("width", [24, 4097, 70001, 300001])
def test_softmax_and_layer_norm(width, device):
    # Loads take whole aligned packets of 16 bytes. With 8 rows, each allocation ends with one.
    x, dy = randn(2, 8, width, device=CPU)
    mask = torch.rand(8, width) > 0.3
    results = run_softmax(x.to(device), dy.to(device), mask.to(device))
    require(on_cpu(results), accuracy.expect_softmax(x, dy, mask))

    def inputs(x, dy):
        return dict(x=x, weight=dy[0], bias=dy[1])

    results = run_norm(inputs(x.to(device), dy.to(device)), dy.to(device))
    require(on_cpu(results), accuracy.expect_norm(inputs(x, dy), dy, eps=1e-5, centred=True))
