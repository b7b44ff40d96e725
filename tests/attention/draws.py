"""Random options, shapes and layouts."""

import math

import torch
from cases import FP8, FP32, Case

SIDES = ["fixed", "used", "packed", "gaps"]
SLOPES = [dict(alibi=axes, learned_alibi=x) for axes in ("h", "bh") for x in (False, True)]


def draw_variant(rng, dtypes, chance=0.4):
    """What a GPU kernel is compiled for."""

    def sometimes(value, otherwise=None):
        return value if rng.random() < chance else otherwise

    def axes():
        return "".join(axis for axis in "obhqk" if rng.random() < 0.7) or "1"

    bias = sometimes(axes())
    case = Case(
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
        **sometimes(rng.choice(SLOPES), {}),
        sinks=sometimes(True, False),
        dropout_p=sometimes(rng.choice([0.1, 0.5]), 0.0),
        deterministic=sometimes(True, False),
    )
    if not case.mask or rng.random() < 0.5:
        return case
    size = rng.choice([(64, 64), (128, 128), (64, 192), (48, 100)])
    return case.but(block_mask=rng.choice(["function", "lists", "both"]), block_size=size)


def draw_cache(rng, variant):
    """The variant for inference, perhaps with pages or in fp8."""
    variant = variant.but(inference=True)
    if rng.random() < 0.5:
        side = rng.choice(["fixed", "used", "used"])
        variant = variant.but(page=rng.choice([1, 7, 16, 64, 100, 256]), k_side=side)
    if variant.dtype != FP32 and rng.random() < 0.5:
        types = rng.choice([dict(dtype=FP8), dict(cache_dtype=FP8)])
        variant = variant.but(**types, descale=rng.choice([None, "1", "h", "bh"]))
    return variant


def draw_lists(rng, variant):
    """The variant with `key_indices`, and perhaps with values that are part of the keys."""
    block = rng.choice([1, 1, 1, 4, 7, 64, 128])
    variant = variant.but(
        chosen=rng.choice([1, rng.randint(1, 200), 64, 128]) // block + (block > 1),
        index_block=block,
        shared_lists=rng.random() < 0.5,
    )
    if rng.random() < 0.6:
        return variant
    return variant.but(
        dv=min(variant.d, variant.dv or 512), latent=rng.choice(["view", "value_dim"])
    )


def draw_wide(rng, variant, latent):
    """The variant with heads over 256, and if `latent`, with values that are part of the keys."""
    d = rng.choice([576, 576, 512, 8 * rng.randint(33, 72)])
    dv = rng.choice([min(d, 512)] * 3 + [8 * rng.randint(1, min(d, 512) // 8)])
    if not latent and rng.random() < 0.2:
        d, dv = 8 * rng.randint(1, 32), 8 * rng.randint(33, 64)
    return variant.but(d=d, dv=dv, latent="value_dim" if latent else None)


def draw_shape(rng, case, sq, sk):
    hk = rng.randint(1, 2)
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


def draw_layout(rng, x):
    """A copy of `x` with its axes in a random order and NaN in the gaps between."""
    order = rng.sample(range(x.ndim - 1), x.ndim - 1)
    order.insert(rng.randrange(x.ndim) if rng.random() < 0.05 else x.ndim - 1, x.ndim - 1)
    gaps = [*(rng.choice([0, 0, 0, 1, 2]) for _ in order[1:]), rng.choice([0] * 6 + [16] * 3 + [3])]
    shape = [size + gap for size, gap in zip(x.shape, gaps, strict=True)]
    around = torch.empty_permuted(shape, order, dtype=x.dtype).fill_(math.nan)
    inside = tuple(slice(gap, None) for gap in gaps)
    around[inside] = x.detach()
    return around[inside].requires_grad_(x.requires_grad)
