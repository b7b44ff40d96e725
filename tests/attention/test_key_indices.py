"""`key_indices`: each query attends to a list of keys."""

import math

import pytest
import torch
from cases import (
    FP8,
    FP16,
    FP32,
    Case,
    attention,
    check,
    check_case,
    fitted,
    for_reference,
    integers,
    misaligned,
    over,
    random_dout,
    require,
    require_same,
    require_values,
    restrided,
    run,
    weights_of,
)

import rapt
from rapt import accuracy, reference

LATENT = Case(h=64, hk=1, d=576, dv=512, sq=37, sk=300, chosen=128, latent="value_dim")
DECODE = LATENT.but(b=3, sq=1, sk=500, k_side="used", inference=True)
BLOCKS = Case(h=64, hk=4, d=128, sq=70, sk=700, chosen=4, index_block=64, causal=True)
SMALL = Case(b=2, h=8, hk=2, sq=40, sk=150, chosen=50)


@over(
    [
        LATENT,
        LATENT.but(h=128, chosen=200, causal=True, sinks=True, dlse=True),
        LATENT.but(h=16, chosen=70, latent="view", index_dtype=torch.int64),
        LATENT.but(h=8, b=2, chosen=5, latent=None, layout="bhsd"),
        LATENT.but(d=512, chosen=640, causal=True, sinks=True),
        LATENT.but(d=512, h=128, chosen=63, latent="view", dtype=FP16),
        LATENT.but(d=512, h=16, b=4, q_side="packed", k_side="packed", causal=True),
        LATENT.but(h=32, b=4, q_side="gaps", k_side="gaps", sinks=True),
    ]
)
def test_training_with_one_wide_key_head(case, device):
    check_case(fitted(case, device), device)


@over(
    [
        DECODE.but(h=128, sq=2, page=64, causal=True),
        DECODE.but(h=16, b=1, sk=3000, chosen=2048, page=16),
        DECODE.but(h=8, d=512, chosen=1000, sinks=True, latent="view"),
        DECODE.but(page=64, cache_dtype=FP8, descale="b", chosen=300),
        DECODE.but(h=16, sq=30, q_side="packed", page=16, causal=True, latent=None),
    ]
)
def test_caches_with_one_wide_key_head(case, device):
    check_case(fitted(case, device), device)


@over(
    [
        BLOCKS,
        BLOCKS.but(index_block=128, chosen=3, b=2, k_side="used", q_offset=300),
        BLOCKS.but(h=40, hk=1, sk=3000, chosen=8, b=3, q_side="used", window=(900, 0), sinks=True),
        BLOCKS.but(h=6, hk=2, d=72, dv=40, dtype=FP16, b=3, sq=300, q_side="gaps", k_side="gaps"),
        BLOCKS.but(b=3, sq=1, index_block=128, chosen=16, k_side="used", page=64),
        Case(h=24, hk=2, d=256, sq=50, sk=301, chosen=40, index_block=4, shared_lists=True),
    ]
)
def test_blocks_of_keys(case, device):
    if device.type == "cpu":
        case = case.but(h=case.h // case.hk, hk=1, sq=min(case.sq, 5), sk=140)
    check_case(case, device)


@pytest.mark.sanitize
@over(
    [
        LATENT.but(b=2, sq=3, sk=70, chosen=70, q_side="gaps", k_side="gaps", sinks=True),
        DECODE.but(h=16, sk=100, chosen=130, page=16, cache_dtype=FP8),
        SMALL.but(sq=9, chosen=11, index_block=7, mask="bqk", bias="hqk", dropout_p=0.2),
        BLOCKS.but(h=16, hk=1, sk=200),
        SMALL.but(sq=9, k_side="used", deterministic=True),
        SMALL.but(sq=1, chosen=300, inference=True),  # Lists are split.
        LATENT.but(sq=1, chosen=1100, inference=True),
    ]
)
def test_a_few_small_calls(case, device):
    check_case(fitted(case, device), device)


@over([SMALL.but(chosen=0, sinks=True), SMALL.but(sq=0), SMALL.but(sk=0), SMALL.but(b=0)])
def test_nothing_to_attend_to(case, device):
    check_case(case, device)


def test_the_meaning_of_entries(device):
    """The scores are equal and the values are one-hot, so the output holds the counts."""
    lists = [[1, -1, 1], [2, 0, -7], [-1, -1, -1]]
    counts = torch.tensor([[0, 0, 0, 2, 2, 2, 0, 0], [1, 1, 1, 0, 0, 0, 1, 1], [0] * 8])
    v = torch.eye(8, device=device).view(1, 8, 1, 8)
    options = dict(key_indices=integers(lists, device).view(1, 3, 1, 3), index_block=3)
    sums = counts.sum(-1, keepdim=True)
    for function in (reference.attention, attention):
        out, lse = function(q=0 * v[:, :3], k=v, v=v, **options)
        results = dict(out=out[0, :, 0], lse=lse[0].T)
        require_values(results, out=counts / sums.clamp(min=1), lse=sums.log())


def test_a_repeated_key_does_not_raise_the_greatest_score(device):
    arguments = SMALL.but(sk=20, inference=True).arguments(device)
    maxima = rapt.attention(**arguments, return_max_scores=True)[1]
    wide = for_reference(arguments) | {name: arguments[name].double() for name in "qkv"}
    expected = reference.attention(**wide, return_max_scores=True)[2]
    torch.testing.assert_close(maxima.double(), expected, rtol=1e-4, atol=1e-4)


def test_a_score_function_sees_true_positions(device):
    table = torch.randn(8, 190, device=device)

    def learned(slopes):
        return lambda s, b, h, i, j: s * (1 + b) + slopes[h, j - i + 40]

    arguments = SMALL.but(dtype=FP32).arguments(device)
    check(arguments | dict(score_mod=learned(table)))
    gradients = []  # The accuracy rule differentiates only what is an argument.
    for function, leaf in ((reference.attention, table.double()), (attention, table.clone())):
        wide = {name: arguments[name].detach().to(leaf.dtype) for name in "qkv"}
        given = for_reference(arguments) | wide | dict(score_mod=learned(leaf.requires_grad_()))
        gradients += torch.autograd.grad(function(**given)[0].square().sum(), leaf)
    require_values(dict(table=gradients[1]), roundings=64, table=gradients[0])


@over([SMALL.but(sq=5, chosen=9), LATENT.but(sq=2, sk=20, h=16, chosen=3, sinks=True)])
def test_keys_that_no_list_names_may_hold_anything(case, device):
    arguments = case.arguments(device)
    lists = arguments["key_indices"]
    lists.masked_fill_(lists == 0, -1)  # A kernel might read key 0 for an empty slot.
    dout = random_dout(arguments)
    expected = accuracy.expect(for_reference(arguments), dout)
    unnamed = reference.times_chosen(lists, 1, case.sk).sum(1).mT == 0
    for x in filter(torch.is_tensor, (arguments["k"], arguments["v"])):
        x.detach()[unnamed] = math.nan
    require(run(arguments, dout), expected)


def test_lists_may_have_any_strides(device):
    arguments = SMALL.arguments(device)
    lists = arguments["key_indices"]
    for each in (restrided(lists, (3, 0, 2, 1)), misaligned(lists), lists[:1, :1].expand_as(lists)):
        check(arguments | dict(key_indices=each))


@over([SMALL.but(sinks=True), LATENT.but(h=16, b=2, sq=9, sk=20)])
def test_repeatable_bits_whatever_else_is_in_the_batch(case, device):
    arguments = case.but(deterministic=True).arguments(device)
    dout = random_dout(arguments)
    results = run(arguments, dout)
    require_same(run(arguments, dout), results)
    last = {name: x[1:] for name, x in arguments.items() if torch.is_tensor(x) and x.dim() == 4}
    alone = run(arguments | last, dout[1:])
    require_same(alone, {name: x[1:] for name, x in results.items() if name != "dsinks"})


def test_weights_report_bad_lists_and_lengths():
    arguments = SMALL.but(b=3, q_side="packed", k_side="packed").arguments(torch.device("cpu"))
    with pytest.raises(rapt.BadLengthsError, match="max_seqlen_k is 149"):
        weights_of(arguments, max_seqlen_k=149)
    arguments["key_indices"][0] = 150
    with pytest.raises(rapt.BadLengthsError, match="key_indices has 150"):
        weights_of(arguments)


@pytest.mark.parametrize("lists", [True, False])
def test_every_way_to_say_that_the_values_are_the_keys(lists, device):
    arguments = SMALL.but(chosen=50 if lists else None, latent="value_dim").arguments(device)
    dout = random_dout(arguments)
    expected = accuracy.expect(for_reference(arguments), dout)
    q, k, _, value_dim = map(arguments.pop, ("q", "k", "v", "value_dim"))
    for v, size in ((None, value_dim), (k, value_dim), (k, None)):
        out, lse = rapt.attention(q, k, v, value_dim=size, return_lse=True, **arguments)
        dq, dk = torch.autograd.grad(out, (q, k), dout)
        require(dict(out=out, dq=dq, dk=dk), expected)
    with torch.no_grad():
        dq, dk = rapt.attention_backward(dout, q, k, None, out, lse, value_dim=64, **arguments)
        require(dict(dq=dq, dk=dk), expected)
        _, dk, dv = rapt.attention_backward(dout, q, k, k, out, lse, **arguments)
        require(dict(dk=dk.float() + dv), expected)


def test_time_and_memory_do_not_follow_the_length():
    """These keys share one row of memory, which a GPU would first expand."""
    k = torch.randn(1, 1, 1, 64).bfloat16().expand(1, 2**29, 1, 64)
    q = torch.randn(1, 100, 8, 64).bfloat16()
    lists = torch.randint(2**29, (1, 100, 1, 50))
    out = rapt.attention(q, k, k, key_indices=lists)
    require_values(dict(out=out), out=k[:, :1])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (dict(key_indices=[0]), TypeError, "key_indices must be a tensor"),
        (dict(key_indices=torch.zeros(2, 5, 1, 3)), TypeError, "key_indices has dtype float32"),
        (dict(key_indices=torch.zeros(2, 5, 3).int()), ValueError, "key_indices has shape"),
        (dict(key_indices=torch.zeros(2, 5, 4, 3).int()), ValueError, "Hk = 2"),
        (dict(key_indices=torch.zeros(1, 5, 1, 3).int()), ValueError, "key_indices has shape"),
        (dict(key_indices=None, index_block=4), ValueError, "key_indices is not given"),
        (dict(index_block=0), ValueError, "index_block is 0"),
        (dict(index_block=1.5), TypeError, "index_block"),
        (dict(index_block=2**29), ValueError, "may choose at most"),
        (dict(v=None), TypeError, "v must be a tensor"),
        (dict(value_dim=4), ValueError, "value_dim is given, but so is v"),
        (dict(v=None, value_dim=9), ValueError, "value_dim is 9"),
        (dict(v=None, value_dim=0), ValueError, "value_dim is 0"),
        (dict(v=None, value_dim=4.0), TypeError, "value_dim must be an int"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    arguments = Case(b=2, h=4, hk=2, sq=5, d=8, chosen=3).arguments(torch.device("cpu"))
    with pytest.raises(error, match=words):
        rapt.attention(**arguments | changes)
