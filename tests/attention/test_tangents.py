"""Forward mode: the kernels' tangents against the accuracy rule, and the ways to ask for them."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases import (
    BF16,
    FP8,
    FP16,
    FP32,
    Case,
    attention,
    check,
    check_tangents,
    filled,
    misaligned,
    over,
    random_dlse,
    random_tangents,
    require,
    require_same,
    restrided,
)
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap

import rapt
from rapt import accuracy, reference

PLAIN = Case(b=2, sq=150, sk=300)


@over(
    [
        PLAIN.but(crowded=True),
        PLAIN.but(sinks=True, causal=True, h=4, hk=2, b=4, q_side="gaps", k_side="gaps"),
        PLAIN.but(d=128, crowded=True, causal=True),
        PLAIN.but(d=72, dv=40, dtype=FP16, layout="bhsd"),
        PLAIN.but(d=200, dv=136, sinks=True),
        PLAIN.but(dtype=FP32, d=80, sinks=True, causal=True),
    ]
)
def test_tangents_of_all_inputs(case, device):
    arguments = case.arguments(device)
    check_tangents(arguments, random_tangents(arguments))


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_tangent_of_one_input(name, device):
    arguments = PLAIN.arguments(device)
    check_tangents(arguments, random_tangents(arguments, [name]))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_shift_of_whole_rows_cancels_where_values_have_a_large_mean(dtype, device):
    arguments = PLAIN.but(dtype=dtype, d=64 if dtype == BF16 else 80).arguments(device)
    tangents = random_tangents(arguments)
    filled(arguments, v=arguments["v"] + 50)
    tangents["k"] += 100
    check_tangents(arguments, tangents)


def test_huge_scores_and_values(device):
    arguments = PLAIN.arguments(device)
    tangents = random_tangents(arguments)
    check_tangents(filled(arguments, q=arguments["q"] * 1e4), tangents)
    arguments = PLAIN.but(dtype=FP32, d=80).arguments(device)
    tangents = random_tangents(arguments)
    filled(arguments, q=arguments["q"] * 1e-3, v=arguments["v"].abs() * 1e37)
    check_tangents(arguments, {name: x * 1e-3 for name, x in tangents.items()})


def test_layouts_that_must_be_copied(device):
    arguments = PLAIN.arguments(device)
    tangents = random_tangents(arguments)
    expected = accuracy.evaluate_tangents(attention, arguments, tangents)
    for tensors in (arguments, tangents):  # PyTorch gives a tangent the strides of its primal.
        tensors["k"] = restrided(tensors["k"].detach(), (0, 3, 2, 1))
        tensors["v"] = misaligned(tensors["v"].detach())
    require_same(accuracy.evaluate_tangents(attention, arguments, tangents), expected)


def test_the_tangents_of_hidden_scores_do_not_count(device):
    arguments = PLAIN.but(causal=True).arguments(device)
    tangents = random_tangents(arguments)
    expected = accuracy.evaluate_tangents(attention, arguments, tangents)
    tangents["k"][:, -1] = math.nan
    found = accuracy.evaluate_tangents(attention, arguments, tangents)
    require_same(*({"tangent": x["out_tangent"][:, :-1]} for x in (found, expected)))


def test_tangents_of_the_tensors_of_a_score_function(device):
    def with_function(attend, table, gates, **arguments):
        def score_mod(score, b, h, i, j):
            by_distance = table[h, (i - j).clamp(-20, 20)]
            return score * gates[b, j].sigmoid() + by_distance * table[0, (i * j) % 41]

        return attend(**arguments, score_mod=score_mod)

    arguments = PLAIN.but(softcap=5.0, bias="hk", alibi="h", causal=True).arguments(device)
    arguments.pop("deterministic")
    arguments["table"] = torch.randn(41, 2, device=device).T
    arguments["gates"] = torch.randn(2, 300, device=device, dtype=BF16)
    tangents = random_tangents(arguments, ["q", "bias", "alibi_slopes", "table", "gates"])
    require(
        accuracy.evaluate_tangents(partial(with_function, attention), arguments, tangents),
        accuracy.expect_tangents(arguments, tangents, partial(with_function, reference.attention)),
    )


@over([PLAIN.but(sinks=True), PLAIN.but(sq=60, sk=100), PLAIN.but(dtype=FP32, d=80)])
def test_the_output_has_the_fused_backward_pass(case, device):
    arguments = case.arguments(device)
    tangents = random_tangents(arguments)

    def under_jvp(attend, **given):
        primals = {name: given[name] for name in tangents}
        return jvp(lambda varied: attend(**given | varied), (primals,), (tangents,))[0]

    def without_lse(**given):
        """The output's residual is then part of what forward saves."""
        return under_jvp(rapt.attention, **given), attention(**given)[1]

    check(arguments, dlse=random_dlse(arguments), function=partial(under_jvp, attention))
    check(arguments, function=without_lse)


@pytest.mark.parametrize("rows", [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(rows, device):
    arguments = PLAIN.but(sq=rows[0], sk=rows[1]).arguments(device)
    found = accuracy.evaluate_tangents(attention, arguments, random_tangents(arguments))
    assert not any(x.any() for x in found.values())


# The rest is about PyTorch's routes, which do not depend on the device.


def small(count, dtype=FP32):
    return [torch.randn(1, 5, 2, 4, dtype=dtype) for _ in range(count)]


def pair_of(attend, q, k, v):
    out, lse = attend(q=q, k=k, v=v, causal=True, bias=q.sum(-1).mT.unsqueeze(-1) * k[0, :, 0, 0])
    return out.sin() + lse.mT.unsqueeze(-1)


def by_duals(f, q, k, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(q, v), k, v)).tangent


def without_grad(f, q, k, v):
    with torch.no_grad():
        return jvp(f, (q, k, v), (k, v, q))


def of_vmap(f, q, k, v):
    stack = torch.stack([q, k])
    return jvp(vmap(lambda q: f(q, k, v)), (stack,), (stack.cos(),))


def of_grad(f, q, k, v):
    gradient = grad(lambda *inputs: f(*inputs).square().sum(), argnums=(0, 1, 2))
    return jvp(gradient, (q, k, v), (k, v, q))


def both_differentiated(f, q, k, v):
    inputs = [x.clone().requires_grad_() for x in (q, k, v, q.cos())]
    out, tangent = jvp(lambda q, k: f(q, k, inputs[2]), tuple(inputs[:2]), (inputs[3], q))
    return torch.autograd.grad((out * tangent).sum(), inputs)


def only_the_tangent_learns(f, q, k, v):
    return grad(lambda t: jvp(lambda q: f(q, k, v), (q,), (t,))[1].square().sum())(v)


def backward_among_duals(f, q, k, v):
    k = k.clone().requires_grad_()
    with forward_ad.dual_level():
        (dk,) = torch.autograd.grad(f(forward_ad.make_dual(q, v), k, v).square().sum(), k)
        return tuple(forward_ad.unpack_dual(dk))


def jacobian(f, q, k, v):
    return jacfwd(f, argnums=(0, 2))(q, k, v)


def curvature(f, q, k, v):
    return hessian(lambda k: f(q, k, v).sum())(k)


def compiled(f, q, k, v):
    def step(q):
        return jvp(lambda q: f(q, k, v), (q,), (k,))

    if q.dtype != torch.float64:
        step = torch.compile(step, backend="aot_eager", fullgraph=True)
    return step(q)


@pytest.mark.parametrize(
    "derive",
    [
        by_duals,
        without_grad,
        of_vmap,
        of_grad,
        both_differentiated,
        only_the_tangent_learns,
        backward_among_duals,
        jacobian,
        curvature,
        compiled,
    ],
)
def test_routes(derive):
    inputs = small(3)
    expected = derive(partial(pair_of, reference.attention), *(x.double() for x in inputs))
    found = derive(partial(pair_of, attention), *inputs)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_a_compiled_call_does_not_lose_hidden_tangents():
    f, inputs = partial(pair_of, attention), small(3)
    found = torch.compile(of_vmap, backend="aot_eager")(f, *inputs)
    torch.testing.assert_close(found, of_vmap(f, *inputs))


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("width", [4, 3])  # PyTorch has a fused kernel for the first only.
def test_through_enable(recording, width):
    def attend(q, k, bias):
        return F.scaled_dot_product_attention(q, k, k[..., :width], bias)

    inputs, tangents = ((*small(2), torch.randn(2, 2)) for _ in range(2))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = jvp(attend, inputs, tangents)
    with rapt.enable(), torch.set_grad_enabled(recording), torch.profiler.profile() as profile:
        torch.testing.assert_close(jvp(attend, inputs, tangents), expected)
    names = [x.name for x in profile.events()]
    assert any("attention_tangent" in x for x in names)
    assert not any("attention_forward" in x for x in names)


def test_what_has_no_tangent_raises():
    q, k, v = small(3, BF16)
    with pytest.raises(TypeError, match="k has dtype float8_e4m3, but fp8 has no tangents"):
        jvp(lambda q: rapt.attention(q, k.to(FP8), v.to(FP8)), (q,), (q,))
    with pytest.raises(ValueError, match="page_table is given, but a paged cache has no tangents"):
        jvp(lambda q: rapt.attention(q, k, v, page_table=torch.tensor([[0]])), (q,), (q,))
    with pytest.raises(NotImplementedError, match="no jvp inside another jvp"):
        jacfwd(jacfwd(lambda q: rapt.attention(q, k, v).sum()))(q)
