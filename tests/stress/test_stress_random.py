"""Random option sets, each in many random shapes and layouts, against the reference.

A GPU spends most of the time compiling, so each set keeps to one range of lengths. Its problems
are launched together and small ones are checked on the CPU, since processes that share a GPU wait
for one another whenever they synchronise.
"""

import math
import random

import pytest
import torch
from cases import BF16, FP16, FP32, for_reference, random_dlse, random_dout, run
from draws import draw_cache, draw_layout, draw_shape, draw_variant
from torch.utils._pytree import tree_map_only

import rapt
from rapt import accuracy

pytestmark = pytest.mark.stress

CPU = torch.device("cpu")
MOST_SCORES_ON_CPU = 200_000


def pytest_generate_tests(metafunc):
    first = metafunc.config.getoption("stress_seed")
    metafunc.parametrize("seed", range(first, first + (metafunc.config.getoption("stress") or 12)))


def spread(rng, low, high):
    """Every octave is as likely as any other, and one length in four is at the edge of a tile."""
    length = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    if rng.random() < 0.25:
        length = round(length / 64) * 64 + rng.randint(-1, 1) if length > 32 else length
    return min(max(length, low), high)


def crowded(case):
    """Enough work for the blocks of a GPU to take several items each."""
    return case.but(b=min(40_000 // max(case.sq, case.sk), 1500) // case.h, outer=None)


def short(rng, variant):
    sq = spread(rng, 2, 128)
    case = draw_shape(rng, variant, sq, rng.choice([sq, spread(rng, 2, 128)]))
    if rng.random() < 0.06:
        return crowded(case)
    return case.but(b=spread(rng, 1, 8), outer=None)


def long(rng, variant):
    sq = spread(rng, 129, 600)
    case = draw_shape(rng, variant, sq, rng.choice([sq, spread(rng, 129, 600)]))
    if rng.random() < 0.06 and max(case.sq, case.sk) < 400:
        return crowded(case)
    return case.but(b=rng.randint(1, 2), h=case.hk * rng.randint(1, 2), outer=None)


def lopsided(rng, variant):
    lengths = rng.sample([spread(rng, 1, 128), spread(rng, 500, 3000)], 2)
    case = draw_shape(rng, variant, *lengths)
    return case.but(b=rng.randint(1, 2), h=case.hk)


def decoding(rng, variant):
    case = draw_shape(rng, variant, rng.choice([1, 1, spread(rng, 2, 8)]), spread(rng, 2, 5000))
    return case.but(b=spread(rng, 1, 6), h=case.hk * rng.choice([1, 4, 5, 8]), outer=None)


def draw_set(seed, count):
    rng = random.Random(seed)
    lengths = [short, long, decoding, long, short, decoding, lopsided][seed % 7]
    variant = draw_variant(rng, [BF16, FP16] * 10 + [FP32], chance=rng.choice([0.1, 0.25, 0.4]))
    if lengths is decoding or rng.random() < 0.25:
        variant = draw_cache(rng, variant)
    return [lengths(rng, variant) for _ in range(count)]


class Problem:
    def __init__(self, case, device):
        self.case, trains = case, not case.inference
        self.arguments = case.arguments(CPU)
        self.dout = random_dout(self.arguments) if trains else None
        self.dlse = random_dlse(self.arguments) if trains and case.dlse else None
        rng = random.Random(case.seed)

        def upload(x):
            scatter = x.is_floating_point() and x.ndim >= 3 and rng.random() < 0.5
            return draw_layout(rng, x, device) if scatter else moved(x, device)

        self.call = tree_map_only(torch.Tensor, upload, (self.arguments, self.dout, self.dlse))

    def launch(self):
        self.results = run(*self.call)

    def faults(self):
        case, results = self.case, self.results
        small = (case.outer or 1) * case.b * case.h * case.sq * case.sk <= MOST_SCORES_ON_CPU
        arguments, dout, dlse = (self.arguments, self.dout, self.dlse) if small else self.call
        if small:
            results = {name: x.cpu() for name, x in results.items()}
        expected = accuracy.expect(for_reference(arguments), dout, dlse)
        return [f"{case}: {text}" for text in accuracy.mismatches(results, expected)]


def moved(x, device):
    return x.detach().to(device).requires_grad_(x.requires_grad)


def test_an_option_set_in_many_shapes_and_layouts(seed, device, pytestconfig):
    cases = draw_set(seed, 25 if pytestconfig.getoption("stress") else 2)
    problems = [Problem(case, device) for case in cases]
    for problem in problems:
        problem.launch()
    rapt.check_errors()
    if faults := [text for problem in problems for text in problem.faults()]:
        pytest.fail("\n".join(faults), pytrace=False)
