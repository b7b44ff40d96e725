"""Attention over blocks of keys, joined by the caller, where one float32 cannot hold the LSE."""

import math
from functools import partial

import pytest
import torch
from cases import (
    BF16,
    FP16,
    FP32,
    Case,
    attention,
    check,
    filled,
    for_reference,
    mean_value,
    over,
    random_dlse,
    random_dout,
    require,
    require_finite,
    require_same,
    require_values,
    run,
)
from torch.utils.checkpoint import checkpoint

import rapt
from rapt import _ops, accuracy
from rapt._attention import flatten
from rapt.compat import flash_attn

LOWEST = torch.finfo(FP32).min
SUM_ROUNDINGS = {BF16: 2, FP32: 16}
# On Hopper these reach the kernels for few queries, for short sequences and for the rest.
SHAPES = pytest.mark.parametrize(("sq", "sk"), [(1, 1100), (70, 90), (200, 1100)])


def blocks_of(k, v, bias=None, sinks=None, **arguments):
    """The calls for three unequal blocks of keys. The second has any sinks."""
    ends = (0, k.shape[1] // 10, k.shape[1] * 2 // 5, k.shape[1])
    for i, keys in enumerate(map(slice, ends, ends[1:])):
        own = dict(bias=None if bias is None else bias[..., keys], sinks=sinks if i == 1 else None)
        yield dict(arguments, k=k[:, keys], v=v[:, keys], **own)


def merged(carry=lambda lse: lse, **arguments):
    outs, lses = zip(*(attention(**block) for block in blocks_of(**arguments)), strict=True)
    return rapt.merge(outs, [carry(lse) for lse in lses])


@torch.no_grad()
def by_hand(arguments, dout, dlse=None, carry=lambda lse: lse, keep=lambda out: out):
    """The results of `merge`, and the gradients of `attention_backward`."""
    out, lse = merged(**arguments)
    backward = partial(rapt.attention_backward, dout, out=keep(out), lse=carry(lse), dlse=dlse)
    dq, dk, dv = zip(*(backward(**block)[:3] for block in blocks_of(**arguments)), strict=True)
    dq = sum(x.float() for x in dq).to(out.dtype)
    return dict(out=out, lse=lse, dq=dq, dk=torch.cat(dk, 1), dv=torch.cat(dv, 1))


def buried(dtype, device, value=-1e9, sq=70, sk=90, **options):
    """All the scores of every second row are `value`. The other rows are ordinary."""
    arguments = Case(dtype, sq=sq, sk=sk, bias="qk", bias_dtype=FP32, **options).arguments(device)
    arguments["q"].detach()[:, ::2] = 0
    arguments["bias"].detach()[..., ::2, :] = value
    return arguments


@SHAPES
@pytest.mark.parametrize(("dtype", "value"), [(BF16, -1e9), (BF16, LOWEST), (FP32, -1e9)], ids=str)
def test_rows_wholly_under_a_huge_bias(dtype, value, sq, sk, device):
    arguments = buried(dtype, device, value, sq, sk)
    dout, dlse = random_dout(arguments), random_dlse(arguments)
    # A bias that is the same for all keys changes only the LSE.
    level = arguments | dict(bias=arguments["bias"].detach().clamp(min=-10).requires_grad_())
    expected = run(level, dout, dlse)
    expected["lse"][..., ::2] = value
    for results in (run(arguments, dout, dlse, merged), by_hand(arguments, dout, dlse)):
        require_values(results, roundings=2, lse=expected["lse"])
        others = {name: expected[name] for name in ("out", "dq", "dk", "dv")}
        require_values(results, roundings=SUM_ROUNDINGS[dtype], **others)


@SHAPES
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("k", [-3 * 2**8, 5 * 2**20, -7 * 2.0**80], ids=["-2e8", "1e12", "-2e30"])
def test_huge_equal_products(k, dtype, sq, sk, device):
    """The scale is no power of two, so no float holds a score."""
    arguments = filled(Case(dtype, sq=sq, sk=sk, scale=0.3).arguments(device), q=3 * 2**12, k=k)
    dout = random_dout(arguments)
    dv = dout.double().sum(1, keepdim=True) / sk
    results = by_hand(arguments, dout)
    require_values(results, roundings=SUM_ROUNDINGS[dtype], out=mean_value(arguments), dv=dv)
    require_finite(results)


@pytest.mark.parametrize("sk", [90, 1100])
def test_a_sink_as_low_as_the_scores_gets_one_share(sk, device):
    arguments = filled(buried(BF16, device, sq=1, sk=sk, sinks=True), sinks=-1e9, v=1)
    dout = torch.ones_like(random_dout(arguments))
    share = 1 / (sk + 1)
    for function in (attention, merged):
        results = run(arguments, dout, function=function)
        require_values(results, out=1 - share)
        require_values(results, roundings=2**16, dsinks=-64 * share * (1 - share))


def test_the_gradient_reaches_an_lse_that_was_made_a_leaf(device):
    with torch.no_grad():
        parts = [attention(**block) for block in blocks_of(**buried(FP32, device, sq=1))]
    outs, lses = zip(*parts, strict=True)
    _, lse = rapt.merge(outs, [lse.requires_grad_() for lse in lses])
    for gradient, share in zip(torch.autograd.grad(lse.sum(), lses), (0.1, 0.3, 0.6), strict=True):
        require_values(dict(dlse=gradient), roundings=16, dlse=share)


def test_a_merged_result_can_be_merged_again(device):
    arguments = buried(FP32, device, sq=1)
    require_values(run(arguments, function=in_turn), roundings=16, out=mean_value(arguments))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("side", ["fixed", "used", "gaps"])
def test_the_lse_is_a_plain_tensor_and_the_sum_of_its_terms(side, layout, device):
    case = Case(b=4, sq=40, layout=layout, q_side=side, k_side=side, scale=30.0, sinks=True)
    out, lse = attention(**case.arguments(device))
    assert type(lse) is torch.Tensor
    assert lse.is_contiguous()
    require_values(dict(lse=lse.detach()), roundings=1e-3, lse=rapt.lse_terms(lse).double().sum(-1))
    assert rapt.merge([out], [lse], layout=layout)[1].is_contiguous()


def test_terms_can_be_copied(device):
    def copy(lse):
        return rapt.lse_terms(lse).cpu().contiguous().to(device)

    arguments = buried(BF16, device, deterministic=True)
    dout, dlse = random_dout(arguments), random_dlse(arguments)
    expected = run(arguments, dout, dlse, merged)
    require_same(run(arguments, dout, dlse, partial(merged, copy)), expected)
    require_same(by_hand(arguments, dout, carry=copy), by_hand(arguments, dout))
    with pytest.raises(ValueError, match="lse must be the tensor that attention or merge returned"):
        rapt.lse_terms(expected["lse"].clone())


@pytest.mark.parametrize("carry", [torch.clone, lambda lse: lse.add_(1)], ids=["copy", "changed"])
@torch.no_grad()
def test_rows_whose_weights_are_lost_are_nan(carry, device):
    arguments = buried(FP32, device)
    out, _ = merged(carry, **arguments)
    assert out[:, ::2].isnan().all()
    require_values(dict(out=out[:, 1::2]), roundings=16, out=attention(**arguments)[0][:, 1::2])


@pytest.mark.parametrize("value", [-1e9, LOWEST])
def test_a_rounded_lse_is_enough_where_one_part_has_all_the_weight(value, device):
    outs = torch.randn(2, 1, 3, 1, 8, device=device)
    lses = torch.tensor([[value, -math.inf, 1e9], [0.0, value, 1e9 + 512]], device=device)
    out, lse = rapt.merge(outs.unbind(), lses.view(2, 1, 1, 3).unbind())
    require_same(dict(out=out, lse=lse), dict(out=outs[1], lse=lses[1]))
    # What was lost stays lost, so two such results cannot be weighed.
    again, _ = rapt.merge([out, out], [lse, lse])
    assert again[0, :, 0, 0].isnan().tolist() == [False, True, True]


@torch.inference_mode()
def test_terms_are_not_used_beside_an_overwritten_lse(device):
    parts = [attention(**block) for block in blocks_of(**buried(FP32, device, inference=True))]
    outs, lses = zip(*parts, strict=True)
    out, _ = rapt.merge(outs, [lse.zero_() for lse in lses])
    require_values(dict(out=out), roundings=4, out=sum(outs) / 3)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(("sq", "sk"), [(70, 90), (200, 1100)])
def test_backward_from_a_huge_rounded_lse_is_nan_unless_the_row_is_unused(sq, sk, dtype, device):
    arguments = buried(dtype, device, sq=sq, sk=sk)
    dout = random_dout(arguments)
    results = by_hand(arguments, dout, carry=torch.clone)
    assert all(x.isnan().all() for x in (results["dq"][:, ::2], results["dk"], results["dv"]))
    dout[:, ::2] = -0.0
    results, expected = by_hand(arguments, dout, carry=torch.clone), check(arguments, dout)
    others = {name: expected[name] for name in ("dq", "dk", "dv")}
    require_values(results, roundings=SUM_ROUNDINGS[dtype], **others)


@over(
    [Case(inference=True), Case(FP16, d=72, dv=20, inference=True)],
    [
        dict(sq=1, sk=1100),
        dict(sq=70),
        dict(sq=200, sk=4000, layout="bhsd"),
        dict(b=6, sq=300, q_side="gaps", k_side="gaps", causal=True),
    ],
)
def test_a_float32_output_has_more_bits_than_the_inputs(case, device):
    """With q = 0 every weight is exact, and the output is a mean of values that are all near 50."""
    arguments = filled(case.arguments(device), q=0)
    arguments["v"] += 50
    tensors, options = flatten(**arguments)
    out = _ops.FORWARD.call_operator(tensors, (*options, ()), float32_out=True)[0]
    exact = accuracy.expect(for_reference(arguments), None)["out"].value
    assert out.dtype == FP32
    require_values(dict(out=out), roundings=2**9, out=exact)


def far_from_zero(case, device):
    """Only the values' last bits differ. The keys' mean carries an error of delta into dq."""
    arguments = case.arguments(device)
    arguments["v"].detach().add_(24)
    arguments["k"].detach().add_(2)
    return arguments


def require_centred_gradients(results, arguments, dout):
    """A constant in the values changes no gradient, so plain's cancellation earns no allowance."""
    v = arguments["v"].detach()
    centred = (v - 24).requires_grad_()
    expected = accuracy.expect(for_reference(arguments | dict(v=centred)), dout)
    require({name: results[name] for name in ("dq", "dk", "dv")}, expected)


def in_turn(**arguments):
    first, *others = (attention(**block) for block in blocks_of(**arguments))
    for other in others:
        first = rapt.merge(*zip(first, other, strict=True))
    return first


@over(
    [Case(), Case(FP16, d=72, dv=20)],
    [dict(sq=1, sk=1100, b=8), dict(sq=70), dict(sq=200, sk=1100)],
)
def test_merging_keeps_what_rounding_took_from_the_outputs(case, device):
    arguments = far_from_zero(case, device)
    dout = random_dout(arguments)
    check(arguments, dout, function=merged)
    # Equal weights are exact in 16 bits, which leaves the outputs' rounding as delta's only error.
    arguments["q"].detach().zero_()
    for function in (merged, in_turn):
        require_centred_gradients(run(arguments, dout, function=function), arguments, dout)
    for keep in (lambda out: out, rapt.unrounded):
        require_centred_gradients(by_hand(arguments, dout, keep=keep), arguments, dout)


@over(
    [Case(inference=True), Case(FP16, d=72, dv=20, inference=True), Case()],
    [
        dict(sq=1, sk=1100),
        dict(sq=70),
        dict(sq=200, sk=1100, layout="bhsd"),
        dict(b=4, sq=130, q_side="gaps", k_side="gaps", causal=True),
    ],
)
def test_an_unrounded_output_has_more_bits_than_the_inputs(case, device):
    """With q = 0 every weight is exact, and the output is a mean of values that are all near 50."""
    arguments = filled(case.arguments(device), q=0)
    arguments["v"].detach().add_(50)
    exact = accuracy.expect(for_reference(arguments), None)["out"].value
    out, lse = attention(**arguments)
    again, _ = rapt.merge([out, out], [lse, lse], layout=case.layout)
    for x in (out, again):
        require_values(dict(out=rapt.unrounded(x)), roundings=2**9, out=exact)


@pytest.mark.parametrize("change", [torch.clone, lambda out: out.add_(0)], ids=["copy", "changed"])
@pytest.mark.parametrize("sk", [2, 512])
@torch.no_grad()
def test_an_output_that_the_caller_made_is_taken_as_exact(change, sk, device):
    """The output of 257 rounds to 256. Each key then has a dS of (v - 256) / sk, and dq is 8."""
    channel = torch.eye(64)[0]
    values = torch.tensor([256, 258] * (sk // 2))[:, None, None] * channel
    arguments = filled(Case(sq=1, sk=sk, scale=1.0).arguments(device), q=0, k=8 * channel, v=values)
    out, lse = attention(**arguments)
    dout = channel.to(out).expand(out.shape)
    backward = partial(rapt.attention_backward, dout, lse=lse, **arguments)
    require_values(dict(dq=backward(out=out)[0] + 8), dq=8)
    out = change(out)
    require_values(dict(dq=backward(out=out)[0]), dq=8 * channel)
    both, _ = rapt.merge([out, attention(**arguments)[0]], [lse, lse])
    require_same(dict(out=rapt.unrounded(both)), dict(out=256.5 * channel))
    with pytest.raises(ValueError, match="out must be the tensor that merge or attention"):
        rapt.unrounded(out)


@torch.inference_mode()
def test_a_stale_residual_adds_at_most_half_a_last_place(device):
    """PyTorch counts no changes in place here."""
    out, _ = attention(**Case(sq=70, inference=True).arguments(device))
    out.normal_()[:, 0] = math.inf
    require_values(dict(out=rapt.unrounded(out)), roundings=2**15, out=out)


def test_an_lse_from_a_compiled_checkpoint_is_only_its_float(device):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(q, k, v, bias):
        out, lse = checkpoint(
            rapt.attention, q, k, v, bias=bias, return_lse=True, use_reentrant=False
        )
        return out, rapt.merge([out, out], [lse, lse])[0]

    out, again = twice(*map(buried(FP32, device, sq=2).get, ("q", "k", "v", "bias")))
    assert again[:, 0].isnan().all()
    require_values(dict(out=again[:, 1]), out=out[:, 1])


def test_flash_attentions_own_lse_keeps_its_terms(device):
    q, k, v = map(filled(Case(sq=9, inference=True).arguments(device), q=2**13, k=-512).get, "qkv")
    options = (0.0, 0.125, False, -1, -1, 0.0, None, False)
    out, lse, *_ = flash_attn._flash_attn_forward(q, k, v, *options)
    dout, dv = torch.ones_like(out), torch.empty_like(v)
    flash_attn._flash_attn_backward(dout, q, k, v, out, lse, None, None, dv, *options)
    require_values(dict(dv=dv), dv=1)


class Merged(torch.nn.Module):
    def forward(self, q, k, v, bias):
        return merged(q=q, k=k, v=v, bias=bias)


def compiled_whole(inputs):
    return torch.compile(Merged(), backend="aot_eager", fullgraph=True)(*inputs)[0]


def compiled_parts(inputs):
    call = torch.compile(partial(rapt.attention, return_lse=True), backend="aot_eager")
    parts = [call(**block) for block in blocks_of(*inputs[1:], q=inputs[0])]
    return rapt.merge(*zip(*parts, strict=True))[0]


def exported(inputs):
    return torch.export.export(Merged(), inputs).module()(*inputs)[0]


def mapped(inputs):
    return torch.vmap(Merged())(*(x[None] for x in inputs))[0][0]


@pytest.mark.parametrize("route", [compiled_whole, compiled_parts, exported, mapped])
def test_the_terms_reach_merge_on_every_route(route, device):
    arguments = buried(FP32, device, sq=1)
    out = route(tuple(arguments[name] for name in ("q", "k", "v", "bias")))
    dout = random_dout(arguments)
    results = dict(out=out, dv=torch.autograd.grad(out, arguments["v"], dout)[0])
    require_values(results, roundings=16, out=mean_value(arguments), dv=dout / 90)


@pytest.mark.parametrize("route", [compiled_whole, compiled_parts, exported, mapped])
def test_the_residuals_reach_merge_on_every_route(route, device):
    arguments = far_from_zero(Case(sq=20, sk=90, bias="qk"), device)
    out = route(tuple(arguments[name] for name in ("q", "k", "v", "bias")))
    dout = random_dout(arguments)
    gradients = torch.autograd.grad(out, [arguments[name] for name in "qkv"], dout)
    require_centred_gradients(
        dict(zip(("dq", "dk", "dv"), gradients, strict=True)), arguments, dout
    )


def test_the_residuals_reach_a_backward_pass_that_is_itself_differentiated(device):
    arguments = far_from_zero(Case(sq=70), device)
    dout, inputs = random_dout(arguments), [arguments[name] for name in "qkv"]
    gradients = torch.autograd.grad(merged(**arguments)[0], inputs, dout, create_graph=True)
    require_centred_gradients(
        dict(zip(("dq", "dk", "dv"), gradients, strict=True)), arguments, dout
    )
