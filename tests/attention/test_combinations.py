"""Every option combines with every other: seeded random draws against the reference."""

import random

import pytest
import torch
from cases import BF16, FP16, FP32, Case, check_case, over

SIDES = ["fixed", "used", "packed", "gaps"]


def draw_variant(rng, dtypes):
    """What a GPU kernel is compiled for."""

    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.4 else otherwise

    def axes():
        return "".join(axis for axis in "obhqk" if rng.random() < 0.7) or "1"

    bias = sometimes(axes())
    return Case(
        dtype=rng.choice(dtypes),
        d=rng.choice([rng.randint(1, 256), 8 * rng.randint(1, 32), 64, 128]),
        dv=sometimes(8 * rng.randint(1, 32)),
        q_side=sometimes(rng.choice(SIDES[1:]), "fixed"),
        k_side=rng.choice(SIDES),
        causal=sometimes(True, False),
        window=sometimes((rng.randint(0, 300), rng.choice([None, rng.randint(0, 300)]))),
        softcap=sometimes(rng.choice([1.5, 30.0])),
        mask=sometimes(axes()),
        bias=bias,
        bias2=bias and sometimes(axes()),
        bias_dtype=bias and sometimes(FP32),
        alibi=sometimes(rng.choice(["h", "bh"])),
        sinks=sometimes(True, False),
        dropout_p=sometimes(rng.choice([0.1, 0.5]), 0.0),
        deterministic=sometimes(True, False),
    )


def draw_shape(rng, case, shortest):
    hk = rng.randint(1, 2)
    sq, sk = (rng.randint(shortest, 400) for _ in range(2))
    packed = {case.q_side, case.k_side} & {"packed", "gaps"}
    offsets = [0, rng.randint(-100, 300), "each"]
    return case.but(
        outer=None if packed else rng.choice([None, None, 2]),
        b=rng.randint(2, 4),
        h=hk * rng.randint(1, 3),
        hk=hk,
        sq=sq,
        sk=sk,
        layout="bshd" if packed else rng.choice(["bshd", "bhsd"]),
        index_dtype=rng.choice([torch.int32, torch.int64]),
        q_offset=rng.choice(offsets if sq == sk else [None, None, *offsets]),
        pattern=rng.choice(["random", "blocks", "padding"]) if case.mask else "random",
        dlse=rng.random() < 0.5,
        seed=rng.randrange(1000),
    )


def draw(seed, *, variants, shapes, dtypes, shortest):
    rng = random.Random(seed)
    drawn = [draw_variant(rng, dtypes) for _ in range(variants)]
    return [draw_shape(rng, case, shortest) for case in drawn for _ in range(shapes)]


@over(draw(1, variants=12, shapes=3, dtypes=[BF16, FP16], shortest=130))
def test_random_combinations(case, device):
    check_case(case, device)


@over(draw(2, variants=60, shapes=1, dtypes=[BF16, FP16, FP32], shortest=1))
@pytest.mark.parametrize("device", [torch.device("cpu")], ids=str)
def test_more_combinations_where_nothing_is_compiled(case, device):
    check_case(case, device)
