"""Every option combines with every other: seeded random draws against the reference."""

import random

import pytest
import torch
from cases import BF16, FP16, FP32, check_case, check_tangents, check_weights, over, random_tangents
from draws import draw_cache, draw_lists, draw_shape, draw_variant


def draw(seed, *, variants, shapes, dtypes, shortest):
    rng = random.Random(seed)
    drawn = [draw_variant(rng, dtypes) for _ in range(variants)]
    return [
        draw_shape(rng, case, rng.randint(shortest, 400), rng.randint(shortest, 400))
        for case in drawn
        for _ in range(shapes)
    ]


@over(draw(1, variants=4, shapes=2, dtypes=[BF16, FP16], shortest=130))
def test_random_combinations(case, device):
    check_case(case, device)


@over(draw(2, variants=60, shapes=1, dtypes=[BF16, FP16, FP32], shortest=1))
@pytest.mark.parametrize("device", [torch.device("cpu")], ids=str)
def test_more_combinations_where_nothing_is_compiled(case, device):
    check_case(case, device)


@over(draw(3, variants=3, shapes=2, dtypes=[BF16, FP16], shortest=60))
def test_weights_of_random_combinations(case, device):
    check_weights(case.arguments(device), average=case.dlse)


@over(draw(4, variants=16, shapes=1, dtypes=[BF16, FP16, FP32], shortest=1))
def test_weights_of_more_combinations_where_nothing_is_compiled(case):
    check_weights(case.arguments(torch.device("cpu")), average=case.dlse)


def draw_with_lists(seed, count, dtypes, longest):
    rng = random.Random(seed)

    def one():
        variant = draw_lists(rng, draw_variant(rng, dtypes))
        case = draw_shape(rng, variant, rng.randint(1, longest // 4), rng.randint(1, longest))
        return case.but(h=case.h * rng.choice([1, 1, 3, 6]), b=2)

    return [one() for _ in range(count)]


def for_caches(cases):
    rng = random.Random(0)
    cases = (case.but(k_side="used", q_offset=case.q_offset or 0) for case in cases)
    return [draw_cache(rng, case) for case in cases]


@over(draw_with_lists(5, 2, [BF16, FP16], 300) + for_caches(draw_with_lists(6, 1, [BF16], 300)))
def test_random_combinations_with_lists(case, device):
    check_case(case, device)


@over(
    draw_with_lists(7, 16, [BF16, FP16, FP32], 120)
    + for_caches(draw_with_lists(8, 6, [BF16, FP16], 120))
)
def test_more_lists_where_nothing_is_compiled(case):
    check_case(case, torch.device("cpu"))


@over(draw_with_lists(9, 3, [BF16, FP32], 100))
def test_weights_and_tangents_with_lists(case):
    check_weights(case.arguments(torch.device("cpu")), average=case.dlse)
    check_some_tangents(case, torch.device("cpu"))


def check_some_tangents(case, device):
    arguments = case.arguments(device)
    tangents = random_tangents(arguments)
    rng = random.Random(case.d)  # Cases that share a forward kernel share this one too.
    names = [name for name in tangents if rng.random() < 0.8] or ["k"]
    check_tangents(arguments, {name: tangents[name] for name in names})


@over(draw(3, variants=3, shapes=2, dtypes=[BF16, FP16], shortest=130))
def test_random_combinations_with_tangents(case, device):
    check_some_tangents(case, device)


@over(draw(4, variants=12, shapes=1, dtypes=[BF16, FP16, FP32], shortest=1))
@pytest.mark.parametrize("device", [torch.device("cpu")], ids=str)
def test_more_tangents_where_nothing_is_compiled(case, device):
    check_some_tangents(case, device)
