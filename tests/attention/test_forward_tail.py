"""The last items of Hopper's forward pass: split along their keys, or sorted under a mask."""

import math

import pytest
import torch
from cases import (
    BF16,
    FP16,
    FP32,
    Case,
    check,
    filled,
    over,
    plan_of,
    random_dlse,
    require_same,
    require_values,
)
from test_options import EVERY_OPTION

import rapt

SPLIT = "ways to fill the GPU"
FEW_QUERIES = Case(sq=70, sk=5000)


def check_plan_and_results(arguments, words, dlse=None):
    (forward,) = (line for line in plan_of(arguments).splitlines() if line.startswith("forward"))
    assert words in forward
    return check(arguments, dlse=dlse)


@over(
    [
        Case(),
        Case(d=40),
        Case(d=128),
        Case(d=256, dtype=FP16),
        Case(mask="bhqk", pattern="blocks"),
        Case(dropout_p=0.1, sinks=True),
        EVERY_OPTION.but(window=(4000, 30)),
    ],
    [
        dict(h=1, sq=17, sk=30000),
        dict(b=3, h=10, hk=2, sq=57, sk=4100, layout="bhsd"),
        dict(h=1, sq=4500, causal=True),
        dict(h=1, sq=3000, sk=4300, causal=True, q_offset=-1000),
    ],
)
def test_too_few_queries_to_fill_the_gpu(case, gpu):
    arguments = case.arguments(gpu)
    check_plan_and_results(arguments, SPLIT, random_dlse(arguments))


@over([Case(d=128), Case(d=256, dtype=FP16)], [dict(b=35, h=4, hk=2, sq=120, sk=4100)])
def test_whole_items_and_then_split_ones(case, gpu):
    check_plan_and_results(case.arguments(gpu), SPLIT)


@pytest.mark.parametrize("key", [0, 2500, 4999])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_key_that_outweighs_all_the_other_parts(key, dtype, gpu):
    arguments = FEW_QUERIES.but(dtype=dtype).arguments(gpu)
    arguments["q"].detach()[..., 0] = 8
    arguments["k"].detach()[..., 0] = 0
    arguments["k"].detach()[:, key, :, 0] = 30
    results = check_plan_and_results(arguments, SPLIT)
    require_values(results, out=arguments["v"][:, key, None])


def test_values_with_a_large_mean_and_huge_scores(gpu):
    arguments = FEW_QUERIES.arguments(gpu)
    arguments["v"].detach().add_(100)
    arguments["q"].detach()[:, ::3] *= 300
    check_plan_and_results(arguments, SPLIT)


def test_parts_that_are_hidden_or_far_below_the_rest(gpu):
    arguments = FEW_QUERIES.but(bias="qk", bias_dtype=FP32).arguments(gpu)
    bias = arguments["bias"].detach()[0, 0]
    bias[0], bias[1, :4000], bias[2, 900:], bias[3, :4999] = -math.inf, -1e9, -1e9, -math.inf
    results = check_plan_and_results(arguments, SPLIT)
    require_same({"out": results["out"][:, 0]}, dict(out=0))
    require_same({"out": results["out"][:, 3]}, dict(out=arguments["v"][:, -1]))


def test_deterministic_mode_splits_nothing(gpu):
    assert SPLIT not in plan_of(FEW_QUERIES.but(deterministic=True).arguments(gpu))


@over(
    [Case(b=21, h=8, sq=700), Case(b=21, h=8, hk=2, d=128, sq=330, sk=900)],
    [
        dict(mask="bk", pattern="padding"),
        dict(mask="bhqk", pattern="blocks"),
        dict(mask="qk", pattern="blocks", causal=True, q_offset=-200),
        dict(mask="bq"),
    ],
)
def test_masked_items_are_each_taken_once_in_any_order(case, gpu):
    check_plan_and_results(case.arguments(gpu), "longest first")


def test_a_graph_sorts_by_the_mask_of_each_replay(gpu):
    arguments = Case(b=21, h=8, sq=700, mask="bk", pattern="padding", inference=True).arguments(gpu)
    assert "longest first" in plan_of(arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rapt.attention(**arguments)
    for _ in range(3):
        filled(arguments, mask=arguments["mask"].roll(1, 0))
        graph.replay()
        require_same({"out": out}, {"out": check(arguments)["out"]})
