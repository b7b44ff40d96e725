"""Masks, biases, the other score rules, dropout, and results merged over blocks of keys."""

import torch
from cases import (
    BF16,
    FP16,
    FP32,
    Case,
    attention,
    check,
    check_case,
    for_reference,
    over,
    random_dlse,
    random_dout,
    require,
    require_same,
    run,
)

import rapt
from rapt import accuracy

TILED = dict(b=2, h=2, sq=401, sk=531)
CROWDED = dict(crowded=True, h=4, hk=2, sq=290, sk=392)
PACKED = dict(b=4, h=4, hk=2, sq=290, sk=310, q_side="packed", k_side="packed")
EVERY_OPTION = Case(
    window=(200, 30),
    softcap=5.0,
    mask="bqk",
    bias="hqk",
    bias2="bk",
    alibi="h",
    sinks=True,
    dropout_p=0.2,
    dlse=True,
)
BROADCASTS = ["bhqk", "hqk", "bqk", "qk", "bk", "hk", "bhq", "1"]


@over([Case(b=2, h=4, hk=2, sq=211, sk=300, mask=axes) for axes in BROADCASTS])
def test_mask_broadcasts(case, device):
    check_case(case, device)


@over(
    [Case(), Case(d=128), Case(d=256, dtype=FP16, causal=True), Case(dtype=FP32)],
    [
        dict(b=2, sq=610, sk=770, mask="bqk", pattern="blocks"),
        dict(b=4, sq=200, sk=640, mask="bk", pattern="padding"),
        dict(CROWDED, mask="bhqk", pattern="blocks"),
    ],
)
def test_masks_with_empty_and_full_tiles(case, device):
    check_case(case, device)


@over(
    [Case(), Case(d=512), Case(dtype=FP32)],
    [dict(h=1, sq=210, sk=4500, mask="qk", pattern="blocks")],
)
def test_masks_over_many_keys(case, device):
    check_case(case, device)


@over(
    [Case(**TILED, mask="bhqk"), Case(**TILED, mask="bk"), Case(**PACKED, mask="bqk")],
    [dict(pattern="blocks")],
)
def test_a_packed_mask_acts_as_the_mask(case, device):
    def packed(mask, **arguments):
        return attention(mask=rapt.pack_mask(mask), **arguments)

    arguments = case.arguments(device)
    require_same(check(arguments, function=packed), run(arguments))


@over([Case(b=3, h=2, hk=1, sq=211, sk=304, bias=axes) for axes in BROADCASTS])
def test_bias_broadcasts(case, device):
    check_case(case, device)


@over(
    [
        Case(),
        Case(bias_dtype=FP32),
        Case(d=32, bias_dtype=FP16),
        Case(d=128, causal=True),
        Case(d=256, dtype=FP16),
        Case(dtype=FP32, bias_dtype=BF16),
    ],
    [dict(CROWDED, bias="hqk")],
)
def test_bias_types(case, device):
    check_case(case, device)


@over([Case(**TILED), Case(**PACKED)], [dict(bias="1"), dict(bias="bhq")])
def test_a_bias_that_moves_whole_rows(case, device):
    """Only a sink or a gradient of the LSE can tell that it is there."""
    require_same(check(case.arguments(device)), dict(dbias=0))
    check_case(case.but(dlse=True), device)
    check_case(case.but(sinks=True), device)


@over([Case(**TILED, bias="bhq", bias2="hk")])
def test_such_a_bias_beside_another(case, device):
    require_same(check(case.arguments(device)), dict(dbias=0))


@over([Case(), Case(bias_dtype=FP32)], [dict(TILED, bias="hqk")])
def test_a_bias_whose_rows_are_not_aligned(case, device):
    check_case(case, device)


@over([Case(**TILED, bias="hqk")])
def test_a_fixed_bias(case, device):
    arguments = case.arguments(device)
    arguments["bias"].requires_grad_(False)
    check(arguments)


@over(
    [
        Case(**TILED, bias="hqk", bias2="bqk"),
        Case(**PACKED, bias="hqk"),
        Case(d=32, crowded=True, b=9, h=4, sq=49, bias="hqk"),
    ]
)
def test_bias_pairs_packed_batches_and_small_windows(case, device):
    check_case(case, device)


@over(
    [Case(d=32, bias="ohqk", mask="obk"), Case(d=32, bias="ohqk", bias2="obk")],
    [dict(outer=2, b=37, h=2, sq=37), dict(outer=2, b=3, h=4, sq=200, layout="bhsd")],
)
def test_triangle_attention(case, device):
    check_case(case, device)


@over(
    [
        Case(softcap=2.0),
        Case(d=256, softcap=50.0, scale=0.5, causal=True),
        Case(alibi="h", causal=True),
        Case(d=128, dtype=FP16, alibi="bh", q_offset="each"),
        Case(sinks=True, window=(100, 0), q_offset=-40),
        Case(dtype=FP32, softcap=3.0, alibi="bh", sinks=True),
    ],
    [dict(CROWDED, dlse=True)],
)
def test_softcap_alibi_and_sinks(case, device):
    check_case(case, device)


@over(
    [
        Case(dropout_p=0.1),
        Case(dropout_p=0.3, causal=True),
        Case(dropout_p=0.5, d=128, dtype=FP16, causal=True),
        Case(dropout_p=0.9, d=256),
        Case(dropout_p=0.2, dtype=FP32),
        Case(dropout_p=0.2, dtype=FP32, d=128),
    ],
    [dict(outer=2, b=2, sq=401, sk=531, dlse=True), CROWDED],
)
def test_dropout(case, device):
    check_case(case, device)


@over(
    [Case(dropout_p=0.1), Case(mask="bqk", causal=True)],
    [dict(crowded=True, b=9, sq=49), dict(b=9, sq=100, q_side="packed", k_side="packed")],
)
def test_options_on_short_sequences(case, device):
    check_case(case, device)


@over([Case(dropout_p=0.1, **PACKED)], [{}, dict(crowded=True), dict(b=1, h=1, hk=1, sq=2100)])
def test_dropout_in_packed_batches(case, device):
    check_case(case, device)


@over(
    [EVERY_OPTION.but(d=d, dtype=dtype) for d, dtype in ((320, BF16), (520, FP16), (64, FP32))],
    [TILED, PACKED],
)
def test_every_option_at_once(case, device):
    check_case(case, device)


def key_blocks(arguments, edges):
    """The arguments of causal attention over each block of keys."""
    q, k, v = (arguments[name] for name in "qkv")
    for begin, end in zip((0, *edges), (*edges, None), strict=True):
        offset = k.shape[1] - q.shape[1] - begin
        yield dict(arguments, k=k[:, begin:end], v=v[:, begin:end], q_offset=offset)


@over([Case(causal=True, **TILED), Case(causal=True, dtype=FP32, **TILED)])
def test_merged_blocks_equal_the_whole(case, device):
    def merged(**arguments):
        parts = [attention(**block) for block in key_blocks(arguments, (130, 390))]
        return rapt.merge(*zip(*parts, strict=True))

    arguments = case.arguments(device)
    check(arguments, dlse=random_dlse(arguments), function=merged)


@over([Case(causal=True, **TILED), Case(causal=True, d=128, **CROWDED)])
def test_backward_by_blocks_from_the_merged_result(case, device):
    arguments = case.arguments(device)
    dout = random_dout(arguments)
    with torch.no_grad():
        blocks = list(key_blocks(arguments, (200,)))
        out, lse = rapt.merge(*zip(*(attention(**block) for block in blocks), strict=True))
        parts = [rapt.attention_backward(dout, out=out, lse=lse, **block)[:3] for block in blocks]
    dq, dk, dv = zip(*parts, strict=True)
    results = dict(dq=sum(x.float() for x in dq), dk=torch.cat(dk, 1), dv=torch.cat(dv, 1))
    require(results, accuracy.expect(for_reference(arguments), dout))
