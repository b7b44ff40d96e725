"""Every option combines with every other: seeded random draws against the reference."""

import random

import pytest
import torch
from cases import BF16, FP16, FP32, check_case, check_tangents, check_weights, over, random_tangents
from draws import draw_shape, draw_variant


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
