"""Memory outside the problem, extreme sizes and awkward layouts."""

import math

import pytest
import torch
from cases import (
    BF16,
    FP32,
    Case,
    attention,
    check,
    check_case,
    for_reference,
    integers,
    misaligned,
    over,
    packed,
    random_dlse,
    random_dout,
    require,
    require_same,
    require_values,
    restrided,
    run,
)
from torch.utils._pytree import tree_map

from rapt import _core, accuracy
from rapt.compat.flash_attn import flash_attn_varlen_func


def allocated_bytes(monkeypatch):
    """A list that gains the size of everything that Rapt allocates from now on."""
    sizes, allocate = [], _core.new_empty_strided

    def record(*arguments, **options):
        tensor = allocate(*arguments, **options)
        sizes.append(tensor.nbytes)
        return tensor

    monkeypatch.setattr(_core, "new_empty_strided", record)
    return sizes


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@over([Case(sq=1), Case(sq=200), Case(sq=200, dtype=FP32)], [dict(b=3, sk=256, deterministic=True)])
def test_unused_slots_are_never_read(garbage, case, device):
    arguments, sq = case.arguments(device), case.sq
    arguments["seqlens_k"] = integers([1, 65, 200], device)
    arguments["seqlens_q"] = integers([sq, (sq + 1) // 2, 1], device)
    dout = random_dout(arguments)

    def with_unused(value):
        for x, side in ((arguments["q"], "q"), (dout, "q"), *((arguments[n], "k") for n in "kv")):
            lengths = arguments[f"seqlens_{side}"]
            x.detach()[torch.arange(x.shape[1], device=device) >= lengths[:, None]] = value
        return arguments

    clean = check(with_unused(0), dout)
    require_same(run(with_unused(garbage), dout), clean)


@over([Case(), Case(d=128, causal=True), Case(d=512), Case(dtype=FP32)], [dict(sq=78)])
def test_a_sequence_of_nan_leaves_its_neighbours_alone(case, device):
    arguments = packed(case, device, [0, 5, 75, 78])
    dout = random_dout(arguments)
    expected = accuracy.expect(for_reference(arguments), dout)
    for x in (dout, *(arguments[name] for name in "qkv")):
        x.detach()[5:75] = math.nan
    results = run(arguments, dout)
    for name, x in results.items():
        middle = (slice(None), slice(5, 75)) if name == "lse" else slice(5, 75)
        x[middle] = expected[name].value[middle].to(x.dtype)
    require(results, expected)


def test_a_masked_key_may_hold_nan(device):
    arguments = Case(mask="qk").arguments(device)
    arguments["mask"][..., [3, 200]] = False
    clean = run(arguments)
    arguments["k"].detach()[:, [3, 200]] = math.nan
    require_same(run(arguments), clean)


@pytest.mark.parametrize(
    ("offsets", "used", "unowned"),
    [
        ([0, 30, 81], None, [*range(81, 96)]),
        ([0, 30, 96], [20, 60], [*range(20, 30), *range(90, 96)]),
    ],
    ids=["after", "between"],
)
def test_rows_that_nobody_owns_are_zero(offsets, used, unowned, device):
    arguments = packed(Case(sq=96), device, offsets)
    if used:
        arguments["seqlens_q"] = arguments["seqlens_k"] = integers(used, device)
    rows = {name: x[unowned] for name, x in check(arguments).items() if name != "lse"}
    require_same(rows, dict.fromkeys(rows, 0))


@pytest.mark.usefixtures("much_memory")
def test_offsets_beyond_32_bits(device):
    arguments = Case(b=5, sq=200, bias="bhqk").arguments(device)
    arguments["dout"] = random_dout(arguments)
    storage = torch.empty(4 * 2**30 + 2**20, dtype=BF16, device=device)
    for slot, name in enumerate(["q", "k", "v", "bias", "dout"]):
        x = arguments[name].detach()
        spread = storage.as_strided(x.shape, (2**30, *x.stride()[1:]), slot * 2**17).copy_(x)
        arguments[name] = spread.requires_grad_(name != "dout")
    dout = arguments.pop("dout")
    check(arguments, dout)


def test_a_huge_batch_of_single_tokens(device):
    q, k, v, dout = torch.randn(4, 9000, 1, 16, 128, dtype=BF16, device=device)
    arguments = dict(q=q.requires_grad_(), k=k.requires_grad_(), v=v.requires_grad_())
    results = run(arguments, dout)
    assert torch.equal(results["out"], v)
    assert torch.equal(results["dv"], dout)
    expected = accuracy.expect({name: x[-50:] for name, x in arguments.items()}, dout[-50:])
    require({name: x[-50:] for name, x in results.items()}, expected)


@over([Case(d=16, sq=2)], [dict(b=70000, h=1), dict(b=1, h=70000)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(case, device):
    check_case(case, device)


def test_empty_sequences(device):
    results = check(packed(Case(sq=7, sk=10), device, [0, 0, 3, 7, 7], [0, 6, 6, 10, 10]))
    rows = dict(dk=results["dk"][:6], dv=results["dv"][:6], out=results["out"][:3])
    require_same(rows, dict.fromkeys(rows, 0))


def test_a_longest_query_of_one_does_not_make_all_one(device):
    check(packed(Case(h=4, hk=1, sq=2, sk=90), device, [0, 1, 1, 2], [0, 20, 50, 90]))


def test_lengths_far_from_their_mean(device):
    check(packed(Case(h=1, sq=330), device, [*range(21), 30, 330]))


@pytest.mark.parametrize("stated", [100_000, 128])
def test_a_wrong_stated_maximum_changes_neither_results_nor_memory(stated, device, monkeypatch):
    def told(q, k, v, cu_seqlens_q, cu_seqlens_k, **_):
        out = flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, stated, stated)
        return out, torch.zeros(())

    arguments = packed(Case(sq=310), device, [0, 10, 310])
    dout = random_dout(arguments)
    sizes = allocated_bytes(monkeypatch)
    results = run(arguments, dout, function=told)
    del results["lse"]
    require(results, accuracy.expect(for_reference(arguments), dout))
    assert max(sizes) < 2**20 * (torch.get_num_threads() if device.type == "cpu" else 1)


@over([Case(sq=5)], [dict(b=0), dict(sq=0, sk=5), dict(sk=0), dict(sk=0, sinks=True, dlse=True)])
def test_empty_tensors(case, device):
    check_case(case, device)


def unit_axes_strided_oddly(x):
    strides = [7 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(x.shape, strides)


VIEWS = {
    "slice of a stack": lambda x: torch.stack([x * math.nan, x, x * math.nan], 2)[:, :, 1],
    "slice of wider rows": lambda x: torch.cat([x * math.nan, x], -1)[..., x.shape[-1] :],
    "heads first": lambda x: restrided(x, (0, 2, 1, 3)),
    "batch inside": lambda x: restrided(x, (1, 0, 2, 3)),
    "transposed": lambda x: restrided(x, (0, 3, 2, 1)),
    "every other element": lambda x: torch.stack([x, x * math.nan], -1)[..., 0],
    "misaligned": misaligned,
    "odd unit strides": unit_axes_strided_oddly,
}


@pytest.mark.parametrize("view", VIEWS)
@over([Case(b=2, h=4, hk=2), Case(d=40, h=1), Case(dtype=FP32, b=2)])
def test_views_equal_their_contiguous_copies(case, view, device):
    arguments = case.arguments(device)
    views = {name: VIEWS[view](arguments[name].detach()).requires_grad_() for name in "qkv"}
    results = check(arguments | views, VIEWS[view](random_dout(arguments)))
    require_same(results, run(arguments))


@pytest.mark.parametrize("view", ["slice of wider rows", "transposed", "misaligned"])
@over([Case(b=2, sq=200, bias="hqk"), Case(b=2, sq=200, mask="bhqk"), Case(sq=37, bias="hqk")])
def test_views_of_masks_and_biases(case, view, device):
    arguments = case.arguments(device)
    name = "bias" if case.bias else "mask"
    x = arguments[name]
    arguments[name] = VIEWS[view](x.detach()).to(x.dtype).requires_grad_(x.requires_grad)
    check(arguments)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "keys", "heads"])
def test_keys_and_values_with_stride_zero(axis, device):
    arguments = Case(b=2, h=4, sq=33, sk=200, mask="hqk").arguments(device)
    for name in "kv":
        arguments[name] = arguments[name].narrow(axis, 0, 1).expand_as(arguments[name])
    check(arguments)


@over(
    [Case(b=3, h=4, hk=2, sq=211, sk=300)],
    [
        dict(mask="bk"),
        dict(mask="qk", layout="bhsd", outer=2),
        dict(mask="qk", q_side="packed", k_side="packed"),
        dict(bias="qk"),
        dict(bias="hqk", bias2="bk"),
    ],
)
def test_expanded_masks_and_fixed_biases_cost_nothing(case, device, monkeypatch):
    def allocations(arguments):
        with monkeypatch.context() as patch:
            sizes = allocated_bytes(patch)
            check(arguments)
        return sizes

    def expanded(x):
        scores = (case.b, case.h, case.sq, case.sk)
        return x.expand(*([case.outer] if case.outer else []), *scores)

    arguments = case.arguments(device)
    name = "mask" if case.mask else "bias"
    arguments[name] = tree_map(torch.detach, arguments[name])
    repeated = arguments | {name: tree_map(expanded, arguments[name])}
    assert allocations(repeated) == allocations(arguments)


def test_gradients_of_a_plain_sum(device):
    arguments = Case().arguments(device)
    dout, dlse = random_dout(arguments), random_dlse(arguments)
    check(arguments, dout.new_ones(()).expand_as(dout), dlse.new_ones(()).expand_as(dlse))


@pytest.mark.parametrize("view", ["transposed", "misaligned"])
def test_saved_tensors_may_return_with_other_strides(view, device):
    def unpack(x):
        return VIEWS[view](x.to(device)) if x.ndim == 4 else x.to(device)

    def offloaded(**arguments):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().cpu(), unpack):
            return attention(**arguments)

    check(Case(sq=37, bias="hqk").arguments(device), function=offloaded)


@over([Case(bias="bk"), Case(bias="hqk"), Case(dropout_p=0.1)], [dict(b=32, sq=4096)])
def test_no_temporary_has_the_size_of_the_scores(case, device, monkeypatch):
    if device.type == "cpu":
        case = case.but(h=1, sq=1024, d=8)
    arguments = case.arguments(device)
    dout = random_dout(arguments)
    sizes = allocated_bytes(monkeypatch)
    results = run(arguments, dout)
    assert sum(sizes) < case.b * case.h * case.sq**2
    # Softmax rows sum to one, so without dropout dv sums to what dout does.
    if not case.dropout_p:
        sums = dict(dv=results["dv"].float().sum(1).to(BF16))
        require_values(sums, roundings=2, dv=dout.float().sum(1))
