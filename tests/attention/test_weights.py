"""`rapt.attention_weights`. test_combinations.py draws its options at random."""

import math

import pytest
import torch
from cases import (
    BF16,
    FP8,
    FP32,
    Case,
    check_weights,
    filled,
    integers,
    over,
    packed,
    require_same,
    require_values,
    weights_of,
)

import rapt
from rapt import _chunks

SMALL = Case(b=2, h=4, hk=2, sq=70, sk=131)


@over(
    [
        SMALL,
        SMALL.but(outer=2, layout="bhsd", causal=True, scale=-0.3),
        SMALL.but(sq=1, sinks=True),
        SMALL.but(sq=131, sk=70, window=(20, 0)),
        SMALL.but(d=200, dropout_p=0.3, bias="hqk", bias2="bk", mask="bqk"),
        SMALL.but(dtype=FP32, d=72, causal=True),
    ]
)
@pytest.mark.parametrize("average", [False, True], ids=["heads", "mean"])
def test_weights_and_gradients(case, average, device):
    check_weights(case.arguments(device), average)


def test_they_are_what_attention_used(device):
    arguments = SMALL.but(sk=64, dropout_p=0.4, sinks=True, inference=True).arguments(device)
    filled(arguments, v=torch.eye(64)[:, None])
    out, weights = rapt.attention(**arguments).transpose(1, 2), weights_of(arguments)
    assert torch.equal(out == 0, weights == 0)
    require_values(dict(weights=weights), weights=out, roundings=2)


def test_a_float32_result_has_the_digits_that_rounding_takes(device):
    arguments = SMALL.but(inference=True).arguments(device)
    weights = weights_of(arguments, dtype=FP32)
    require_same(dict(rounded=weights.to(BF16)), dict(rounded=weights_of(arguments)))
    require_values(dict(sums=weights.sum(-1)), sums=1, roundings=32)


@pytest.mark.parametrize("size", [30, 1e4, 1e12])
def test_rows_sum_to_one_whatever_the_size_of_the_scores(size, device):
    arguments = SMALL.but(inference=True).arguments(device)
    arguments["q"] *= size
    require_values(dict(sums=weights_of(arguments, dtype=FP32).sum(-1)), sums=1, roundings=256)


@pytest.mark.parametrize(
    "case",
    [
        Case(dtype=FP32, d=224, scale=3.0, inference=True, **options)
        for options in (
            dict(sq=3, sk=5),
            dict(sq=2, sk=60, sinks=True),
            dict(sq=5, sk=70, causal=True, bias="hk", alibi="h"),
        )
    ],
    ids=str,
)
def test_few_large_float32_scores(case):
    """With so few, plain's error is often small by chance."""
    for seed in range(40):
        check_weights(case.but(seed=seed).arguments(torch.device("cpu")))


def test_a_score_function_and_the_gradient_of_its_table(device):
    arguments = SMALL.but(causal=True).arguments(device)
    table = torch.randn(4, 201, device=device, requires_grad=True)
    weights = weights_of(arguments, score_mod=lambda s, b, h, i, j: s + table[h, j - i + 69])
    distance = torch.arange(131, device=device) - torch.arange(70, device=device)[:, None]
    expected = weights_of(arguments, bias=table[None, :, distance + 69])
    dweights = torch.randn_like(weights)
    dtable, wanted = (torch.autograd.grad(x, table, dweights)[0] for x in (weights, expected))
    require_values(
        dict(weights=weights, dtable=dtable.to(BF16)), weights=expected, dtable=wanted, roundings=2
    )


def test_packed_sequences_are_padded_with_zeros(device):
    arguments = packed(Case(sq=100, inference=True), device, [0, 30, 30, 100])
    tight = check_weights(arguments)
    assert tight.shape == (3, 2, 70, 70)
    padded = weights_of(arguments, max_seqlen_q=200, max_seqlen_k=129)
    assert torch.equal(padded, torch.nn.functional.pad(tight, (0, 59, 0, 130)))


@pytest.mark.parametrize("side", "qk")
def test_a_sequence_that_the_result_cannot_hold_is_an_error(side, device):
    arguments = packed(Case(sq=100, inference=True), device, [0, 30, 100])
    with pytest.raises(rapt.BadLengthsError):  # noqa: PT012
        weights = weights_of(arguments, **{f"max_seqlen_{side}": 69})
        assert weights[0].isfinite().all()
        assert weights[1].isnan().all()
        rapt.check_errors()


def test_unused_rows_may_hold_anything(device):
    arguments = SMALL.arguments(device)
    arguments |= dict(seqlens_q=integers([70, 9], device), seqlens_k=integers([5, 131], device))
    arguments["q"].detach()[1, 9:] = arguments["k"].detach()[0, 5:] = math.nan
    check_weights(arguments, average=True)


@pytest.mark.parametrize("extents", [dict(b=0), dict(sq=0), dict(sk=0)], ids=str)
def test_an_empty_result(extents, device):
    arguments = SMALL.but(**extents).arguments(device)
    weights = weights_of(arguments)
    assert weights.numel() == 0
    assert not torch.autograd.grad(weights.sum(), arguments["q"])[0].any()


@over(
    [SMALL.but(softcap=5.0, dropout_p=0.2, bias="bqk"), SMALL.but(q_side="gaps", k_side="packed")]
)
@pytest.mark.parametrize("average", [False, True], ids=["heads", "mean"])
def test_gradients_in_chunks(case, average, monkeypatch):
    monkeypatch.setattr(_chunks, "SCORES", 9000)
    check_weights(case.arguments(torch.device("cpu")), average)


@pytest.mark.parametrize(
    ("changes", "error", "name"),
    [
        (dict(dropout_p=0.1), ValueError, "dropout_key"),
        (dict(return_lse=True), TypeError, "return_lse"),
        (dict(dtype=torch.float16), TypeError, "dtype"),
        (dict(max_seqlen_q=70), ValueError, "max_seqlen_q"),
        (dict(page_table=torch.zeros(2, 1, dtype=torch.int32)), ValueError, "page_table"),
        (dict(k=torch.zeros(2, 9, 2, 64, dtype=FP8)), TypeError, "k has dtype"),
        (dict(k=torch.zeros(2, 9, 3, 64, dtype=BF16)), ValueError, "k has 3 heads"),
        (dict(q=torch.zeros(64, dtype=BF16)), ValueError, "q has shape"),
        (dict(q=None), TypeError, "q must be a tensor"),
        (dict(layout="sbhd"), ValueError, "layout"),
    ],
)
def test_a_bad_argument_is_named(changes, error, name):
    with pytest.raises(error, match=name):
        weights_of(SMALL.arguments(torch.device("cpu")) | changes)
