"""`return_max_scores`, in every kernel family."""

import math
import random

import pytest
import torch
from cases import BF16, FP8, FP16, FP32, Case, for_reference, integers, over, require, with_lengths
from draws import draw_cache, draw_shape, draw_variant

import rapt
from rapt import accuracy, reference

DECODE = Case(b=3, h=8, hk=2, sq=2, sk=3000, causal=True, k_side="used", page=16)


def in_float64(value):
    if isinstance(value, tuple):
        return tuple(map(in_float64, value))
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def require_max_scores(arguments, found):
    """They have the tolerance of the LSE."""
    exact = {name: in_float64(x) for name, x in for_reference(arguments).items()}
    wanted = reference.attention(**exact, return_max_scores=True)[2]
    tolerance = 1e-4 * wanted.masked_fill(wanted == -math.inf, 0).abs().clamp(1)
    require(dict(max_scores=found), dict(max_scores=accuracy.Expected(wanted, tolerance)))


def check(case, device):
    arguments = case.but(inference=True).arguments(device)
    out, lse, max_scores = rapt.attention(**arguments, return_lse=True, return_max_scores=True)
    rapt.check_errors()
    require_max_scores(arguments, max_scores)
    require(dict(out=out, lse=lse), accuracy.expect(for_reference(arguments), None, None))


@over(
    [
        Case(d=128, causal=True, sq=700, sk=500, h=4, hk=2),  # The first rows see nothing.
        Case(d=128, sq=130, sk=2500, sinks=True),  # Split-KV.
        Case(b=5, sq=400, bias="k", mask="qk", scale=-0.2, q_side="gaps", k_side="gaps"),
        Case(b=40, sq=70, h=4, dtype=FP16),
        Case(d=320, sq=150, window=(40, 3)),
        Case(dtype=FP32, sq=200, softcap=3.0),
        Case(dtype=FP8, sq=150, descale="h"),
        Case(cache_dtype=FP8, sq=300, descale="h", crowded=True),
        DECODE,
    ]
)
def test_max_scores(case, device):
    check(case, device)


@pytest.mark.parametrize("seed", range(12))
def test_random_combinations_on_the_cpu(seed):
    rng = random.Random(seed)
    case = draw_variant(rng, [BF16, FP16, FP32])
    case = draw_cache(rng, case) if seed % 2 else case
    sq, sk = (rng.randint(1, 4), 1300) if seed % 3 == 0 else (rng.randint(1, 150), 140)
    check(draw_shape(rng, case, sq, sk), torch.device("cpu"))


@pytest.mark.parametrize("sq", [2, 300])
def test_slowly_rising_scores_give_the_last_exactly(sq, device):
    """A lazy or speculative softmax never moves its maximum here."""
    q, k = (torch.zeros(1, n, 3, 64, dtype=BF16, device=device) for n in (sq, 1024))
    table = torch.arange(1024, device=device) / 1024 + torch.tensor([[-9], [2], [0]]).to(device)
    table[2, 600] = -math.nan
    found = rapt.attention(
        q, k, k, score_mod=lambda x, b, h, i, j: table[h, j], return_max_scores=True
    )[1]
    wanted = table.amax(-1)[None, :, None].expand(1, 3, sq)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@over(
    [DECODE, Case(b=3, sq=400, sk=410, bias="k", mask="qk", scale=-0.2, k_side="used")],
    [dict(inference=True)],
)
def test_a_bad_sequence_gives_nan(case, gpu):
    arguments = with_lengths(case, [300, 200, 100], gpu)
    good = rapt.attention(**arguments, return_max_scores=True)[1]
    arguments["seqlens_k"] = integers([300, -1, 100], gpu)
    found = rapt.attention(**arguments, return_max_scores=True)[1]
    with pytest.raises(rapt.BadLengthsError):
        rapt.check_errors()
    good[1] = math.nan
    torch.testing.assert_close(found, good, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("route", ["eager", "compiled", "mapped"])
def test_they_have_no_gradient_and_change_none(route, device):
    arguments = Case(d=128, causal=True, sq=300, h=4, hk=2).arguments(device)
    inputs = [arguments[name] for name in "qkv"]

    def attend(q, k, v):
        return rapt.attention(q, k, v, causal=True, return_max_scores=True)

    if route == "mapped":
        out, max_scores = (x[0] for x in torch.vmap(attend)(*(x[None] for x in inputs)))
    else:
        run = torch.compile(attend, backend="aot_eager", fullgraph=True)
        out, max_scores = (attend if route == "eager" else run)(*inputs)
    assert not max_scores.requires_grad
    require_max_scores(arguments, max_scores)
    (dv,) = torch.autograd.grad(out.sum(), inputs[2])
    (wanted,) = torch.autograd.grad(rapt.attention(**arguments).sum(), inputs[2])
    torch.testing.assert_close(dv, wanted)
