"""Random option sets, each in many random shapes and layouts, against the reference.

A GPU spends most of the time compiling, so each set keeps to a narrow range of lengths. Its
problems are copied and launched together, and small ones are checked on the CPU, since processes
that share a GPU wait for one another whenever they synchronise.
"""

import itertools
import math
import random

import pytest
import torch
from cases import (
    BF16,
    FP8,
    FP16,
    FP32,
    check_tangents,
    check_weights,
    fitted,
    for_reference,
    random_dlse,
    random_dout,
    random_tangents,
    room_for_reference,
    run,
)
from draws import SIDES, draw_cache, draw_layout, draw_lists, draw_shape, draw_variant, draw_wide
from torch.utils._pytree import tree_map_only

import rapt
from rapt import accuracy

pytestmark = pytest.mark.stress

CPU = torch.device("cpu")
MOST_SCORES_ON_CPU = 1_000_000
MOST_WIDE_ROWS = 100_000  # The reference copies the keys for each head.
WIDE_STEP = 16


def pytest_generate_tests(metafunc):
    first = metafunc.config.getoption("stress_seed")
    seeds = range(first, first + (metafunc.config.getoption("stress") or 12))
    steps = {
        test_an_option_set_in_many_shapes_and_layouts: 1,
        test_an_option_set_with_wide_heads: WIDE_STEP,
    }
    metafunc.parametrize("seed", seeds[:: steps.get(metafunc.function, 4)])


def spread(rng, low, high):
    """Every octave is as likely as any other, and one length in four is at the edge of a tile."""
    length = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    if rng.random() < 0.25:
        length = round(length / 64) * 64 + rng.randint(-1, 1) if length > 32 else length
    return min(max(length, low), high)


def scores_of(case):
    """To the reference, reading a head's keys costs as much as some more queries."""
    return (case.outer or 1) * case.b * case.h * (case.sq + 16) * case.sk


def thinned(case):
    """With fewer sequences or key heads, if that makes the reference cheap."""
    for fewer in (
        dict(outer=None),
        dict(b=min(case.b, 2)),
        dict(h=case.h // case.hk, hk=1),
        dict(b=1),
    ):
        if scores_of(case) > MOST_SCORES_ON_CPU / 3:
            case = case.but(**fewer)
    return case


def crowded(case):
    """Enough work for the blocks of a GPU to take several items each."""
    return case.but(b=max(min(30_000 // max(case.sq, case.sk), 1500) // case.h, 1), outer=None)


def short(rng):
    sk = spread(rng, 8, 256)
    return rng.choice([sk, spread(rng, 2, 256)]), sk


def long(rng):
    sk = spread(rng, 260, 700)
    return rng.choice([sk, spread(rng, 130, 700)]), sk


def lopsided(rng):
    return rng.sample([spread(rng, 1, 128), spread(rng, 700, 3000)], 2)


def decoding(rng):
    return rng.choice([1, 1, spread(rng, 2, 8)]), spread(rng, 30, 5000)


def draw_set(seed, count, lists=False):
    rng = random.Random(seed)
    lengths = [short, long, decoding, long, short, decoding, lopsided][seed % 7]
    variant = draw_variant(rng, [BF16, FP16] * 10 + [FP32], chance=rng.choice([0.1, 0.25, 0.4]))
    if lengths is decoding or rng.random() < 0.25:
        variant = draw_cache(rng, variant)
    elif lengths is short and rng.random() < 0.6:  # Few ragged batches get the short kernels.
        variant = variant.but(q_side="fixed", k_side="fixed", deterministic=False)
    longest_q, longest_k = lengths(rng)
    group = rng.choice([1, 4, 5, 8] if lengths is decoding else [1, 1, 2, 3])
    if lists:
        variant, group = draw_lists(rng, variant), group * rng.choice([1, 4, 8])
        longest_q = min(longest_q, 600 // group)
    crowding = rng.choice([0, 0, 1 if max(longest_q, longest_k) < 50 else 0.12])

    def draw_case():
        sq, sk = (spread(rng, math.ceil(0.7 * n), n) for n in (longest_q, longest_k))
        case = draw_shape(rng, variant, sk if longest_q == longest_k else sq, sk)
        case = case.but(h=case.hk * group, b=spread(rng, 1, 6))
        return crowded(case) if rng.random() < crowding else thinned(case)

    return [draw_case() for _ in range(count)]


def draw_wide_set(seed, count):
    """The sets are few, so the main choices take turns."""
    rng = random.Random(seed)
    turn = seed // WIDE_STEP
    kind = ["training", "decoding", "prefill"][turn % 3]
    variant = draw_variant(rng, [BF16, FP16], chance=0.3 if turn % 7 >= 5 else 0).but(
        q_side=rng.choice(["fixed"] * 2 + SIDES),
        causal=rng.random() < 0.6,
        sinks=rng.random() < 0.4,
    )
    if kind == "training" and turn % 4 == 0:  # Only these have their scores stored in backward.
        variant = variant.but(q_side="fixed", k_side="fixed")
    if kind != "training":
        variant = variant.but(inference=True, page=[None, 16, 64][turn // 3 % 3])
        if variant.page:
            variant = variant.but(k_side="used")
        if turn % 7 in (1, 4):
            variant = variant.but(cache_dtype=FP8, descale=rng.choice([None, "1", "bh"]))
    if turn % 2:
        block = rng.choice([1, 1, 4, 64])
        variant = variant.but(chosen=spread(rng, 20, 2048) // block + 1, index_block=block)
    is_multi_head = turn % 8 in (0, 5)
    variant = draw_wide(rng, variant, latent=not is_multi_head and turn % 9 != 7)
    if kind == "training" and variant.chosen:  # These sizes have a backward kernel of their own.
        variant = variant.but(d=576 if turn % 4 == 1 else 512, dv=512)
    group = (
        rng.randint(1, 2) if is_multi_head else rng.choice([8, 16, 64, 128, rng.randint(8, 128)])
    )
    longest_q = spread(rng, 1, 4) if kind == "decoding" else spread(rng, 95, 300)

    def draw_case():
        sq = spread(rng, math.ceil(0.7 * longest_q), longest_q)
        case = draw_shape(rng, variant, sq, spread(rng, 60, 6000 if kind == "decoding" else 1500))
        if case.q_offset == "each" and variant.q_side == variant.k_side == "fixed":
            case = case.but(q_offset=None)  # It would take other kernels.
        heads = case.hk if is_multi_head else 1
        case = case.but(h=heads * group, hk=heads, b=spread(rng, 1, 6))
        for fewer in (dict(outer=None), dict(b=min(case.b, 2)), dict(b=1)):
            if (case.outer or 1) * case.b * case.h * (case.sq + case.sk) > MOST_WIDE_ROWS:
                case = case.but(**fewer)
        return case.but(sk=min(case.sk, MOST_WIDE_ROWS // case.h))

    return [draw_case() for _ in range(count)]


def draw_call(case):
    """The arguments, `dout` and `dlse`, on the CPU."""
    rng = random.Random(case.seed)

    def laid_out(x):
        scatter = x.is_floating_point() and x.ndim >= 3 and rng.random() < 0.5
        return draw_layout(rng, x) if scatter else x

    arguments = case.arguments(CPU)
    dout = None if case.inference else random_dout(arguments)
    dlse = random_dlse(arguments) if case.dlse and not case.inference else None
    return tree_map_only(torch.Tensor, laid_out, (arguments, dout, dlse))


def moved(tree, device):
    """Every tensor in `tree`, with its strides and its neighbouring bytes, in a single copy."""
    pieces = []

    def add(x):
        storage = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        pieces.extend([storage, storage.new_empty(-len(storage) % 256)])

    tree_map_only(torch.Tensor, add, tree)
    whole = torch.cat(pieces).to(device)
    starts = iter([0, *itertools.accumulate(map(len, pieces))][::2])

    def take(x):
        start = next(starts) // x.itemsize + x.storage_offset()
        view = whole.view(x.dtype).as_strided(x.shape, x.stride(), start)
        return view.detach().requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, take, tree)


def results_of(case, arguments, dout, dlse):
    """An inference call that asks for no LSE may get another kernel."""
    if case.inference and not case.dlse:
        return dict(out=rapt.attention(**arguments))
    return run(arguments, dout, dlse)


def faults_of(case, call, results):
    arguments, dout, dlse = call
    expected = accuracy.expect(for_reference(arguments), dout, dlse)
    return [f"{case}: {text}" for text in accuracy.mismatches(results, expected)]


def check_all(cases, device):
    host_calls = [draw_call(case) for case in cases]
    calls = moved(host_calls, device)
    for case, (arguments, _, _) in zip(cases, calls, strict=True):
        if case.block_mask:  # What its function captures cannot be moved.
            arguments["mask"] = case.arguments(device)["mask"]
    results = [results_of(case, *call) for case, call in zip(cases, calls, strict=True)]
    rapt.check_errors()
    host_results = moved(results, CPU)

    faults = []
    for i, case in enumerate(cases):
        if max(case.d, case.dv or 0) > 256:
            with room_for_reference(calls[i][0], results[i]["out"]):
                faults += faults_of(case, calls[i], results[i])
        elif scores_of(case) <= MOST_SCORES_ON_CPU:
            faults += faults_of(case, host_calls[i], host_results[i])
        else:
            faults += faults_of(case, calls[i], results[i])
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def test_an_option_set_in_many_shapes_and_layouts(seed, device, pytestconfig):
    check_all(draw_set(seed, 25 if pytestconfig.getoption("stress") else 2), device)


def test_an_option_set_with_lists_of_keys(seed, device, pytestconfig):
    check_all(draw_set(seed, 15 if pytestconfig.getoption("stress") else 1, lists=True), device)


def test_an_option_set_with_wide_heads(seed, device, pytestconfig):
    cases = draw_wide_set(seed, 6 if pytestconfig.getoption("stress") else 1)
    check_all([fitted(case, device) for case in cases], device)


def test_the_weights_of_an_option_set(seed, device, pytestconfig):
    for case in draw_set(seed, 5 if pytestconfig.getoption("stress") else 1):
        dtype = BF16 if case.dtype == FP8 else case.dtype
        case = thinned(case.but(dtype=dtype, cache_dtype=None, descale=None, page=None))
        arguments = moved(draw_call(case)[0], device)
        if case.block_mask:
            arguments["mask"] = case.arguments(device)["mask"]
        check_weights(arguments, average=case.dlse)
    rapt.check_errors()


def test_an_option_set_with_too_few_queries_to_fill_a_gpu(seed, gpu):
    rng = random.Random(seed)
    variant = draw_variant(rng, [BF16, FP16], chance=0.2)
    variant = variant.but(q_side="fixed", k_side="fixed", deterministic=False)
    queries = spread(rng, 2, 300)
    cases = (draw_shape(rng, variant, queries, spread(rng, 1200, 4000)) for _ in range(5))
    check_all([thinned(x.but(q_offset=rng.choice([None, None, 700]))) for x in cases], gpu)


def test_the_tangents_of_an_option_set(seed, device, pytestconfig):
    rng = random.Random(seed)
    variant = draw_variant(rng, [BF16, FP16] * 3 + [FP32], chance=rng.choice([0.1, 0.25, 0.4]))
    names = ["q", "k", "v", "bias", "sinks", "alibi_slopes"]
    names = [rng.choice("qkv"), *(name for name in names if rng.random() < 0.7)]
    for _ in range(8 if pytestconfig.getoption("stress") else 1):
        case = thinned(draw_shape(rng, variant, *[short, long, lopsided][seed % 3](rng)))
        arguments = case.arguments(device)
        check_tangents(arguments, random_tangents(arguments, names))
