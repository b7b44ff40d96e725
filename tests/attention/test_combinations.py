"""Every option combines with every other: seeded random draws against the reference."""

import random

import pytest
import torch
from cases import BF16, FP16, FP32, check_case, check_weights, over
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
