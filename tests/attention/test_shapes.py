"""Head sizes, lengths, grouped heads, positions and ragged batches."""

import pytest
import torch
from cases import FP16, FP32, Case, check, check_case, over, random_dout, require_same, run

import rapt

TILED = dict(b=2, h=2, sq=401, sk=531)  # Several of the largest tiles each way, with tails.
CROWDED = dict(crowded=True, h=4, hk=2, sq=290, sk=395)


@over(
    [
        Case(d=8),
        Case(d=24, dtype=FP16, causal=True),
        Case(d=32),
        Case(d=40),
        Case(d=56, dtype=FP16),
        Case(d=72),
        Case(d=96, causal=True),
        Case(d=104, dtype=FP16),
        Case(d=136, causal=True),
        Case(d=160, dtype=FP16),
        Case(d=192),
        Case(d=216, dtype=FP16, causal=True),
        Case(d=192, dv=128, causal=True),
        Case(d=64, dv=256, dtype=FP16),
        Case(d=256, dv=8),
        Case(d=40, dv=72),
        Case(d=1),
        Case(d=7, dtype=FP16, causal=True),
        Case(d=36, dv=101),
        Case(d=264),
        Case(d=320, causal=True),
        Case(d=512),
        Case(d=512, dtype=FP16, causal=True),
        Case(d=64, dv=384, dtype=FP16),
        Case(d=445, dv=128),
        Case(d=520, causal=True),
        Case(d=1024, dtype=FP16),
        Case(d=576, dv=512),
        Case(d=40, dv=1001),
        Case(d=7, dtype=FP32),
        Case(d=128, dtype=FP32),
        Case(d=200, dv=40, dtype=FP32, causal=True),
    ],
    [CROWDED],
    stress=lambda case: case.d in (56, 104, 216, 445) or (case.d, case.dtype) == (512, FP16),
)
def test_head_sizes(case, device):
    check_case(case, device)


@over([Case(d=8), Case(d=104, dtype=FP16), Case(d=192, dv=128, causal=True), Case(d=264)], [TILED])
def test_head_sizes_in_a_problem_too_small_to_fill_a_gpu(case, device):
    check_case(case, device)


@over(
    [
        *(Case(d=d, causal=causal) for d in (64, 128) for causal in (False, True)),
        Case(d=256, dtype=FP16, causal=True),
        Case(dtype=FP32, causal=True),
    ],
    [
        dict(h=1, sq=384),
        dict(h=1, sq=1100),
        dict(sq=700, sk=260),
        dict(b=2, h=6, hk=2, sq=200, sk=300),
        dict(h=5, hk=1, sq=257, sk=385, layout="bhsd", dlse=True),
        dict(outer=2, b=3, h=1, sq=193),
        dict(crowded=True, sq=400),
        CROWDED,
    ],
)
def test_lengths_and_heads(case, device):
    check_case(case, device)


@over([Case(d=8), Case(d=40), Case(d=72), Case(d=256), Case(d=40, dv=72)])
@pytest.mark.parametrize("lengths", [(1, 2, 31, 33), (127, 129, 257)], ids=["short", "long"])
def test_tails(case, lengths, device, subtests):
    for sq, sk in {*zip(lengths, lengths, strict=True), *zip(lengths, lengths[::-1], strict=True)}:
        with subtests.test(sq=sq, sk=sk):
            check_case(case.but(b=3, sq=sq, sk=sk), device)


@over(
    [Case(), Case(d=128, causal=True)],
    [
        dict(b=3, h=8, hk=2, sq=1, sk=1500),
        dict(b=2, h=8, hk=1, sq=5, sk=700),
        dict(crowded=True, sq=49),
        dict(crowded=True, sq=128),
        dict(crowded=True, sq=380, sk=77),
    ],
)
def test_short_sides(case, device):
    check_case(case, device)


@over(
    [Case(), Case(d=128, causal=True), Case(d=256), Case(d=512), Case(dtype=FP32)],
    [dict(h=1, sq=4200, sk=77, q_offset=-900), dict(h=12, hk=1, sq=520)],
)
def test_too_few_key_tiles_to_fill_a_gpu(case, device):
    check_case(case, device)


@over([Case(d=1024, dtype=FP32, sq=150, sk=170)])
def test_the_largest_head_in_float32(case, device):
    check_case(case, device)


@over(
    [Case(sq=1700), Case(sq=1700, d=40)],
    [
        dict(sk=300, crowded=True),
        dict(h=1, causal=True),
        dict(sk=500, h=2, hk=1, window=(200, 70), q_offset=-600, dlse=True),
        dict(b=2, h=1, sq=3100, sk=300, q_side="packed", k_side="packed"),
    ],
)
def test_long_queries_which_get_the_tallest_tiles(case, device):
    check_case(case, device)


@over(
    [Case(causal=True, b=3, sq=300, sk=420)],
    [dict(q_offset=offset) for offset in (0, 1, -130, 64, 419, -300, 2**40, -(2**40), "each")],
)
def test_query_offsets(case, device):
    check_case(case, device)


@over(
    [Case(sq=520, sk=610), Case(d=128, sq=610, sk=520)],
    [
        dict(window=(0, 0)),
        dict(window=(127, 0), crowded=True),
        dict(window=(200, 70), h=4, hk=1),
        dict(window=(30, None), q_offset=0),
        dict(window=(None, 150)),
        dict(window=(300, 40), causal=True, b=3, q_offset="each"),
        dict(window=(2**31 - 1, 2**62)),
    ],
)
def test_windows(case, device):
    check_case(case, device)


@over(
    [Case(), Case(causal=True), Case(d=128, causal=True), Case(d=256, window=(150, 20))],
    [
        dict(b=5, sq=400, sk=450, q_side="packed", k_side="packed"),
        dict(b=5, sq=400, sk=300, q_side="used", k_side="used", layout="bhsd", dlse=True),
        dict(b=6, h=4, hk=1, sq=270, q_side="gaps", k_side="gaps", index_dtype=torch.int64),
        dict(b=4, sq=280, sk=390, k_side="used"),
        dict(b=4, sq=390, sk=280, q_side="packed", k_side="used", q_offset="each", dlse=True),
        dict(b=3, sq=300, sk=310, k_side="packed"),
        dict(outer=2, b=2, sq=300, q_side="used", k_side="used"),
        dict(CROWDED, b=3, q_side="packed", k_side="packed"),
        dict(b=32, h=2, hk=1, sq=240, q_side="gaps", k_side="gaps"),
        dict(b=33, h=2, hk=1, sq=240, q_side="gaps", k_side="gaps"),
    ],
)
def test_ragged_batches(case, device):
    check_case(case, device)


@over([Case(b=1100, h=1, sq=20, q_side="packed", k_side="packed")])
def test_many_short_sequences(case, device):
    check_case(case, device)


@over([Case(**TILED), Case(d=128, causal=True, **CROWDED)])
def test_inference(case, device):
    with torch.no_grad():
        results = check(case.arguments(device), dout=None)
        out = rapt.attention(**case.arguments(device))
    require_same(results, {"out": out})


@over(
    [
        Case(),
        Case(d=40, causal=True),
        Case(d=128, causal=True, q_side="packed", k_side="packed"),
        Case(d=256, causal=True),
        Case(d=320, causal=True),
        Case(d=520, causal=True),
        Case(dtype=FP32),
        Case(bias="hqk", bias2="bk", sinks=True),
    ],
    [dict(deterministic=True, b=3, h=4, hk=2, sq=401, sk=531), dict(CROWDED, deterministic=True)],
)
def test_deterministic_mode_is_right_and_repeats(case, device):
    arguments = case.arguments(device)
    require_same(check(arguments), run(arguments, random_dout(arguments)))
