"""The kernels for sequences whose keys fit one tile. Each test checks that they run."""

import math

import pytest
import torch
from cases import (
    FP16,
    FP32,
    Case,
    attention,
    check,
    check_uneven,
    for_reference,
    over,
    random_dlse,
    random_dout,
    require,
    require_finite,
    require_same,
    run,
)

import rapt
from rapt import accuracy

PACKED = dict(q_side="packed", k_side="packed")


def require_plan(arguments, *phrases):
    """The plan must have these phrases, or else both short kernels. Other GPUs than Hopper have
    those kernels for fewer cases, and skip a case that has none of them."""
    plan = rapt.explain(**arguments)
    found = [phrase in plan for phrase in phrases or ("short forward", "short backward")]
    if "Hopper" in plan:
        assert all(found)
    elif "short " not in plan or not any(found):
        pytest.skip("this GPU leaves the case to the kernels for any length")
    return arguments


def reaching(case, device, *phrases):
    return require_plan(case.arguments(device), *phrases)


def check_short(case, device, *phrases):
    arguments = reaching(case, device, *phrases)
    check(arguments, dlse=random_dlse(arguments) if case.dlse else None)
    rapt.check_errors()


@over(
    [Case(sk=sk) for sk in (1, 31, 33, 64, 77, 97, 128, 129, 161, 197, 208)],
    [dict(b=3, sq=1), dict(b=2, h=3, sq=197)],
)
def test_every_size_of_tile(case, gpu):
    check_short(case, gpu)


@pytest.mark.sanitize
@over(
    [
        Case(d=8, sk=20),
        Case(d=32, sk=49, layout="bhsd"),
        Case(d=24, dv=56, sk=200, dtype=FP16),
        Case(d=36, dv=101, sk=50),
        Case(d=72, sk=90, dtype=FP16),
        Case(d=128, dv=32, sk=30),
        Case(d=128, sk=120),
        Case(d=160, sk=29),
        Case(d=256, sk=32, dtype=FP16),
    ],
    [dict(b=2, h=4, hk=2, dlse=True)],
)
def test_head_sizes(case, gpu):
    check_short(case.but(sq=60), gpu)
    check_short(case.but(sq=70), gpu, "short backward")  # Some get the usual forward.


@over(
    [
        Case(sk=60, causal=True),
        Case(sk=200, window=(30, 5), alibi="bh"),
        Case(sk=90, dropout_p=0.3, dlse=True),
        Case(sk=150, dropout_p=0.1, mask="bqk", causal=True),
        Case(sk=120, mask="bk", pattern="padding", scale=-0.2),
    ],
    [dict(b=3, sq=140)],
)
def test_options(case, gpu):
    check_short(case, gpu)


@over([Case(sk=100, softcap=5.0), Case(sk=60, sinks=True), Case(sk=250), Case(sk=90, bias="bk")])
def test_forward_saves_for_a_backward_of_any_length(case, gpu):
    check_short(case, gpu, "short forward", "\nbackward")


def test_backward_may_ask_for_a_gradient_that_forward_did_not_expect(gpu):
    arguments = reaching(Case(sq=40, bias="k"), gpu, "short forward", "\nbackward")
    bias, dout = arguments["bias"].detach(), random_dout(arguments)
    others = {name: x.detach() if name in "qkv" else x for name, x in arguments.items()}

    def loss(biases):
        return (torch.vmap(lambda x: rapt.attention(**others | {"bias": x}))(biases) * dout).sum()

    dbias = torch.func.grad(loss)(bias[None])[0]
    require(dict(dbias=dbias), {"dbias": accuracy.expect(for_reference(arguments), dout)["dbias"]})


@over(
    [Case(d=32, sq=49, b=5000, h=4), Case(sq=70, sk=120, b=1300, h=4, hk=2)],
)
def test_blocks_go_round_their_table_of_items(case, gpu):
    check_short(case, gpu)


@pytest.mark.sanitize
@over([Case(sk=77, h=3), Case(d=36, dv=72, sk=100, h=6, hk=2, causal=True)], [dict(sq=1500)])
def test_many_queries_are_split_among_blocks(case, gpu):
    check_short(case, gpu, "short forward", "short backward", "queries split")
    plan = rapt.explain(**case.arguments(gpu))
    assert "Hopper" not in plan or plan.count("queries split") == 2


@pytest.mark.sanitize
@over(
    [
        Case(d=32, b=300, h=3, bias="hqk"),
        Case(d=32, b=700, h=1, bias="qk"),
        Case(d=32, b=3, h=3, bias="bhqk"),
        Case(d=32, outer=40, b=4, h=3, bias="hqk", bias2="bhqk", bias_dtype=FP32, causal=True),
        Case(sk=100, b=100, h=3, bias="hqk", dropout_p=0.2, mask="bk"),
    ],
    [dict(sq=49)],
)
def test_a_bias_and_its_gradient_stay_in_registers(case, gpu):
    check_short(case, gpu, "short forward", "short backward", "bias in registers")


@pytest.mark.sanitize
@over(
    [
        Case(d=32, sq=144, bias="hqk"),
        Case(sq=197, bias="hqk"),
        Case(sq=70, sk=83, bias="bqk", bias_dtype=FP32, hk=2, causal=True, dropout_p=0.1),
        Case(sq=100, sk=120, bias="bk"),
        Case(sq=1500, sk=60, bias="qk"),
    ],
    [dict(h=4)],
)
def test_the_gradient_of_any_other_shared_bias_is_summed_in_l2(case, gpu):
    check_short(case.but(b=1 if case.sq > 200 else 70), gpu, "summed in L2")


@pytest.mark.sanitize
@over(
    [
        Case(sq=90, **PACKED),
        Case(sq=90, q_side="gaps", k_side="gaps", causal=True, hk=4),
        Case(sq=90, q_side="used", k_side="used", dropout_p=0.2, dlse=True),
        Case(sq=280, sk=120, k_side="used", q_offset="each", causal=True),
        Case(sq=150, **PACKED),
    ],
    [dict(b=70, h=8)],
)
def test_ragged_batches(case, gpu):
    check_short(case, gpu)


@over([Case(b=70, h=4, sq=90, bias="bqk", **PACKED), Case(b=2, sq=150, bias="bhqk")])
def test_a_bias_that_is_not_learned_need_not_be_shared(case, gpu):
    arguments = case.arguments(gpu)
    arguments["bias"].requires_grad_(False)
    check(require_plan(arguments))


def test_a_mixed_batch_keeps_its_sequences_apart(gpu):
    """Long on either side, empty on either side, and NaN, among many that are short."""
    lengths = [(30, 30), (700, 20), (20, 700), (0, 9), (9, 0), (40, 40), *[(17, 25)] * 90]
    offsets = torch.tensor([(0, 0), *lengths], device=gpu).cumsum(0)
    (q_start, k_start), (q_end, k_end), (sq, sk) = offsets[[5, 6, -1]].tolist()
    arguments = Case(h=4, sq=sq, sk=sk).arguments(gpu)
    arguments |= {name: arguments[name].detach()[0].requires_grad_() for name in "qkv"}
    arguments["cu_seqlens_q"], arguments["cu_seqlens_k"] = offsets.T.contiguous()
    require_plan(arguments, "short backward")
    dout = random_dout(arguments)
    clean = check_uneven(arguments, dout)

    spoilt = dict.fromkeys(("q", "out", "dq"), slice(q_start, q_end))
    spoilt |= dict.fromkeys(("k", "v", "dk", "dv"), slice(k_start, k_end))
    dout[spoilt["q"]] = math.nan
    for name in "qkv":
        arguments[name].detach()[spoilt[name]] = math.nan
    results = run(arguments, dout)
    del results["lse"]
    for name, x in results.items():
        x[spoilt[name]] = clean[name][spoilt[name]]
    require(results, {name: x for name, x in accuracy_of(clean).items() if name != "lse"})


def accuracy_of(results):
    """The long sequences sum their gradients in any order, which may change the last bit."""
    eps = torch.finfo(torch.bfloat16).eps
    return {
        name: accuracy.Expected(
            x.double(), eps * float(x.detach().nan_to_num(neginf=0).abs().max())
        )
        for name, x in results.items()
    }


@pytest.mark.parametrize("cut", [50, 150])
def test_backward_from_merged_results(cut, gpu):
    arguments = reaching(Case(b=2, sq=100, sk=200, causal=True, q_offset=100), gpu)
    dout, dlse = random_dout(arguments), random_dlse(arguments)
    with torch.no_grad():
        blocks = [
            dict(arguments, q_offset=100 - keys.start, **{n: arguments[n][:, keys] for n in "kv"})
            for keys in (slice(0, cut), slice(cut, 200))
        ]
        out, lse = rapt.merge(*zip(*(attention(**block) for block in blocks), strict=True))
        parts = [rapt.attention_backward(dout, out=out, lse=lse, dlse=dlse, **x) for x in blocks]
    dq, dk, dv = zip(*parts, strict=True)
    results = dict(dq=sum(x.float() for x in dq), dk=torch.cat(dk, 1), dv=torch.cat(dv, 1))
    require(results, accuracy.expect(for_reference(arguments), dout, dlse))


@over([Case(sk=90, dropout_p=0.3), Case(sk=197)], [dict(sq=70, scale=1.0)])
def test_a_row_with_one_dominant_key_has_no_gradient(case, gpu):
    arguments = reaching(case, gpu)
    arguments["q"].detach()[..., 0] = 64
    arguments["k"].detach()[:, -1, :, 0] = 64
    results = run(arguments, random_dout(arguments))
    require_finite(results)
    require_same(results, dict(dq=0, dk=0))


@over(
    [Case(deterministic=True), Case(k_side="used", d=40), Case(k_side="used", d=128)],
    [dict(b=2, sq=sq, sk=sk) for sq, sk in ((1, 33), (31, 2), (33, 1), (127, 129), (129, 127))],
)
def test_the_other_kernels_still_take_short_tails(case, gpu):
    arguments = case.arguments(gpu)
    assert "short" not in rapt.explain(**arguments)
    check(arguments)
