"""The gradient of the ALiBi slopes."""

import math

import pytest
import torch
from cases import FP16, FP32, Case, attention, check, over, random_dlse, random_dout, require_values
from test_options import EVERY_OPTION, PACKED

import rapt

LEARNED = Case(alibi="h", learned_alibi=True, b=2, h=4, hk=2, sq=150, sk=210)


def slope_gradient(arguments, dout):
    return torch.autograd.grad(attention(**arguments)[0], arguments["alibi_slopes"], dout)[0]


@over(
    [
        LEARNED.but(causal=True),
        LEARNED.but(alibi="bh", outer=2, q_offset="each", dlse=True),
        LEARNED.but(alibi="bh", b=1, sq=2, sk=2100),
        LEARNED.but(alibi="bh", b=9, sq=40, sk=50),
        LEARNED.but(b=1, h=1, hk=1, sq=1100, sk=130, deterministic=True),
        LEARNED.but(d=128, dtype=FP16, alibi="bh", causal=True, **PACKED),
        LEARNED.but(d=256, bias="hqk", window=(70, 10)),
        LEARNED.but(d=320, q_side="used", k_side="used", b=4),
        LEARNED.but(dtype=FP32, alibi="bh", layout="bhsd"),
        EVERY_OPTION.but(learned_alibi=True, **PACKED),
        EVERY_OPTION.but(learned_alibi=True, dtype=FP32, sq=140),
    ],
    stress=lambda case: case.dtype == FP32 and case.softcap,
)
def test_the_accuracy_rule(case, device):
    arguments = case.arguments(device)
    assert "dalibi_slopes" in check(arguments, dlse=random_dlse(arguments) if case.dlse else None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP32], ids=str)
def test_a_known_value(dtype, device):
    """With equal scores the LSE falls by the mean distance: (0 + 1 + 2 + 3) / 4 for each query."""
    x = torch.zeros(3, 4, 2, 64, device=device)
    slopes = torch.zeros(2, device=device, dtype=dtype, requires_grad=True)
    rapt.attention(x[:, :1], x, x, alibi_slopes=slopes, return_lse=True)[1].sum().backward()
    assert slopes.grad.dtype == dtype
    require_values(dict(dslopes=slopes.grad), roundings=4, dslopes=-3 * 1.5)


@over([LEARNED, LEARNED.but(alibi="bh")], [dict(b=0), dict(sq=0), dict(sk=0)])
def test_nothing_to_attend(case, device):
    arguments = case.arguments(device)
    require_values(dict(dslopes=slope_gradient(arguments, random_dout(arguments))), dslopes=0)


@over([LEARNED.but(alibi="bh", deterministic=True, causal=True, **PACKED)], [{}, dict(sq=60)])
def test_a_sequence_keeps_its_bits_in_any_batch(case, device):
    arguments = case.but(sk=case.sq).arguments(device)
    dout = random_dout(arguments)
    together = slope_gradient(arguments, dout)
    assert torch.equal(slope_gradient(arguments, dout), together)
    assert math.isfinite(together.sum())
    for i in range(case.b):
        rows, keys = (slice(*arguments[f"cu_seqlens_{x}"][i : i + 2].tolist()) for x in "qk")
        alone = dict(q=arguments["q"][None, rows], causal=True, deterministic=True)
        alone |= {name: arguments[name][None, keys] for name in "kv"}
        alone["alibi_slopes"] = arguments["alibi_slopes"][i : i + 1]
        assert torch.equal(slope_gradient(alone, dout[None, rows])[0], together[i])
