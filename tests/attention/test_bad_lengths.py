"""Bad lengths, offsets and pages: the CPU raises at once, and a GPU gives NaN and raises later."""

import itertools
import math

import pytest
import torch
from cases import (
    FP8,
    FP32,
    Case,
    for_reference,
    integers,
    over,
    packed,
    random_dout,
    require,
    with_lengths,
)

import rapt
from rapt import _core, accuracy

DECODE = Case(b=3, h=8, hk=2, sq=1, sk=700, d=128, k_side="used", inference=True)
CHUNK = DECODE.but(h=4, sq=150, causal=True)
LISTS = Case(b=2, h=8, hk=1, sq=9, sk=150, chosen=50)
LATENT = LISTS.but(h=16, sq=4, sk=10, d=576, dv=512, latent="value_dim")


@pytest.fixture(autouse=True)
def _finite_memory(_poisoned, monkeypatch):
    """The usual allocator of the tests would supply the NaN that these expect of the kernels."""

    def new_finite(like, *arguments, **options):
        return like.new_empty_strided(*arguments, **options).fill_(7)

    monkeypatch.setattr(_core, "new_empty_strided", new_finite)


def require_report(device):
    """The next call on the GPU raises, and only that one."""
    x = torch.zeros(1, 8, device=device)
    torch.cuda.synchronize()
    with pytest.raises(rapt.BadLengthsError, match="earlier call"):
        rapt.softmax(x)
    rapt.softmax(x)
    rapt.check_errors()


def check_bad(arguments, message, bad_rows, **equivalent):
    """`bad_rows` indexes the first axis of q, k and v. It is NaN in all results, and the rest is
    as with the `equivalent` lengths. On the CPU the error says `message`."""
    device = arguments["q"].device
    if device.type == "cpu":
        with pytest.raises(rapt.BadLengthsError, match=message):
            rapt.attention(**arguments)
        return
    fp8 = arguments["q"].dtype == FP8
    results = dict(out=rapt.attention(**arguments))
    require_report(device)
    if not fp8:
        results["out"], results["lse"] = rapt.attention(**arguments, return_lse=True)
        require_report(device)
    dout = None
    if accuracy.learned(arguments):
        dout = random_dout(arguments)
        gradients = torch.autograd.grad(results["out"], [arguments[x] for x in "qkv"], dout)
        results |= zip(("dq", "dk", "dv"), gradients, strict=True)
        require_report(device)

    good = for_reference(arguments) | {name: integers(x, device) for name, x in equivalent.items()}
    expected = accuracy.expect(good, dout)
    for name, result in results.items():
        results[name] = result = result.detach().clone()
        rows = result.T if name == "lse" and result.dim() == 2 else result
        assert rows[bad_rows].isnan().all(), f"{name} is not NaN in the bad rows"
        rows[bad_rows] = -math.inf if name == "lse" else 0
    require(results, {name: expected[name] for name in results})


@pytest.mark.sanitize
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("offsets", "bad_rows", "good"),
    [
        ([0, 9, 4], slice(9, 300), [0, 9, 9]),
        ([0, 100, 301], slice(100, 300), [0, 100, 100]),
        ([0, 9, 2**31 - 1], slice(9, 300), [0, 9, 9]),
        ([-5, 9, 300], slice(0, 9), [9, 9, 300]),
        ([4, 100, 300], slice(0, 100), [100, 100, 300]),
        ([0, 200, 100, 300], slice(200, 300), [0, 200, 200, 200]),
        ([0, 500, 9, 290], slice(0, 9), [9, 9, 9, 290]),
    ],
    ids=str,
)
def test_bad_offsets(offsets, bad_rows, good, inference, device):
    arguments = packed(Case(sq=300, causal=True), device, offsets)
    arguments |= {name: arguments[name].requires_grad_(not inference) for name in "qkv"}
    message = "cu_seqlens_q gives sequence . the rows from"
    check_bad(arguments, message, bad_rows, cu_seqlens_q=good, cu_seqlens_k=good)


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("fault", ["offset", "start"])
def test_one_bad_sequence_among_many_short_ones(length, fault, device):
    offsets = list(range(0, 300 * length + 1, length))
    arguments = packed(Case(sq=300 * length, h=4), device, offsets)
    arguments |= {name: arguments[name].requires_grad_(length > 1) for name in "qkv"}
    if fault == "offset":
        arguments["cu_seqlens_q"][-1] += 1
        bad_rows, good = slice(offsets[-2], None), [*offsets[:-1], offsets[-2]]
    else:
        arguments["cu_seqlens_q"][0] = 1
        bad_rows, good = slice(0, length), [length, *offsets[1:]]
    check_bad(arguments, "cu_seqlens_q", bad_rows, cu_seqlens_q=good, cu_seqlens_k=good)


@pytest.mark.sanitize
@pytest.mark.parametrize("side", ["seqlens_q", "seqlens_k"])
@over([Case(b=3, sq=200, sk=210, causal=True)], [{}, dict(d=512), dict(dtype=FP32), dict(d=20)])
def test_bad_used_lengths(case, side, device):
    arguments = case.arguments(device) | {side: integers([211, 200, -1], device)}
    good = dict(seqlens_q=[0, 200, 0], seqlens_k=[0, 210, 0]) | {side: [0, 200, 0]}
    check_bad(arguments, f"{side} gives sequence 0 a length of 211", [0, 2], **good)


LEARNED = Case(
    b=3, sq=130, sk=140, k_side="used", bias="hqk", alibi="h", learned_alibi=True, sinks=True
)


@over(
    [LEARNED, LEARNED.but(bias="bhqk", bias2="bk", alibi="bh")],
    [
        {},
        dict(b=300, sq=20, sk=24),
        dict(d=512),
        dict(dtype=FP32),
        dict(outer=2, deterministic=True),
    ],
    stress=lambda case: case.dtype == FP32 and case.alibi == "bh",
)
def test_a_bad_sequence_shows_in_every_gradient_that_it_adds_to(case, gpu):
    """A tensor with a batch axis keeps the other sequences' slices."""
    arguments = case.arguments(gpu)
    dout = random_dout(arguments)
    arguments["seqlens_k"].fill_(case.sk)[..., -2] = 0
    expected = accuracy.expect(for_reference(arguments), dout)
    arguments["seqlens_k"][..., -2] = -1
    learned = {n: x for n, x in accuracy.learned(arguments).items() if n not in ("dq", "dk", "dv")}
    out = rapt.attention(**arguments)
    require_report(gpu)
    gradients = torch.autograd.grad(out, [*learned.values()], dout)
    require_report(gpu)
    for name, gradient in zip(learned, gradients, strict=True):
        if name == "dsinks" or "b" not in case.bias:
            assert gradient.isnan().all(), name
            continue
        bad = gradient.select(-2 if name == "dalibi_slopes" else -4, -2)
        assert bad.isnan().all(), name
        bad.zero_()
        require({name: gradient}, {name: expected[name]})


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_bad_sequence_shows_in_the_gradients_of_a_score_function(deterministic, gpu):
    """The last sequence's own offsets are in order, but it overlaps the first."""
    arguments = packed(Case(sq=300, deterministic=deterministic), gpu, [0, 200, 100, 300])
    arguments["bias"] = torch.zeros(3, 1, 1, 200, device=gpu, requires_grad=True)
    table, gain = (torch.ones(n, device=gpu, requires_grad=True) for n in (16, 2))
    out = rapt.attention(**arguments, score_mod=lambda s, b, h, i, j: s * gain[h] + table[j % 16])
    require_report(gpu)
    dbias, *captured = torch.autograd.grad(
        out, [arguments["bias"], table, gain], random_dout(arguments)
    )
    require_report(gpu)
    assert dbias[0].isfinite().all()
    assert all(gradient.isnan().all() for gradient in (dbias[1:], *captured))


def test_a_sequence_that_outgrows_its_mask(device):
    arguments = packed(Case(sq=400), device, [0, 100, 400])
    arguments["mask"] = Case(sq=128, mask="qk").arguments(device)["mask"]
    good = [0, 100, 100]
    message = "a length of 300, but the mask or bias covers only 128"
    check_bad(arguments, message, slice(100, 400), cu_seqlens_q=good, cu_seqlens_k=good)


@over([DECODE, CHUNK, CHUNK.but(dtype=FP8)], [{}, dict(page=100)])
def test_a_request_that_outgrows_its_cache(case, device):
    arguments = with_lengths(case, [700, 700, 700], device)
    arguments["seqlens_k"] = integers([701, 700, -1], device)
    check_bad(arguments, "between 0 and 700", [0, 2], seqlens_k=[0, 700, 0])


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [[1] * 3, [150] * 3, [1, 199, 250], [199, 1, 250]], ids=str)
@pytest.mark.parametrize(("page_size", "index_dtype"), [(1, torch.int32), (64, torch.int64)])
def test_a_bad_page(queries, page_size, index_dtype, device, subtests):
    case = CHUNK.but(sq=sum(queries) // 3, page=page_size)
    arguments = with_lengths(case, [700, 333, 700], device)
    bad_rows = [1]
    if len(set(queries)) > 1:
        offsets = list(itertools.accumulate(queries, initial=0))
        arguments["q"] = arguments["q"].flatten(0, 1)
        arguments["cu_seqlens_q"] = integers(offsets, device)
        bad_rows = slice(*offsets[1:3])
    wild = 2**32 if index_dtype == torch.int64 else -(2**31)
    for key, page in [(0, len(arguments["k"])), (170, -1), (332, wild)]:
        table = arguments["page_table"].to(index_dtype, copy=True)
        table[1, key // page_size] = page
        message = f"page_table has {page} in entry {key // page_size} of sequence 1"
        with subtests.test(key=key, page=page):
            check_bad(
                arguments | dict(page_table=table), message, bad_rows, seqlens_k=[700, 0, 700]
            )


@pytest.mark.parametrize("operation", ["attention", "pack_mask", "append_kv", "layer_norm"])
def test_any_next_call_on_the_gpu_raises(operation, gpu):
    x = torch.zeros(1, 4, 2, 64, dtype=torch.bfloat16, device=gpu)
    caches = torch.zeros(2, 1, 8, 2, 64, dtype=torch.bfloat16, device=gpu)
    call = dict(
        attention=lambda: rapt.attention(x, x, x),
        pack_mask=lambda: rapt.pack_mask(x > 0),
        append_kv=lambda: rapt.append_kv(*caches, x + 1, x + 1, seqlens_k=integers([0], gpu)),
        layer_norm=lambda: rapt.layer_norm(x, (64,)),
    )[operation]
    rapt.attention(x, x, x, seqlens_k=integers([5], gpu))
    torch.cuda.synchronize()
    rapt.softmax(torch.zeros(1, 8))  # The CPU knows nothing of it.
    with pytest.raises(ValueError, match="earlier call"):
        call()
    assert not caches.any()
    call()


@pytest.mark.parametrize("entry", ["first", "greatest"])
@over(
    [
        LISTS.but(causal=True),
        LISTS.but(chosen=5, index_block=64, index_dtype=torch.int64),
        LISTS.but(sq=70, chosen=2, index_block=64),
        LATENT,
        LATENT.but(chosen=2048, inference=True),
    ]
)
def test_an_entry_of_a_list_past_the_end(case, entry, device):
    arguments = case.arguments(device)
    expected = accuracy.expect(for_reference(arguments), None)
    lists = arguments["key_indices"]
    bad = {"first": math.ceil(case.sk / case.index_block), "greatest": torch.iinfo(lists.dtype).max}
    lists[1, 3, 0, -1] = bad[entry]
    if device.type == "cpu":
        words = f"key_indices has {bad[entry]} in entry {case.chosen - 1} of query 3 of sequence 1"
        out = torch.zeros_like(random_dout(arguments))
        with torch.no_grad(), pytest.raises(rapt.BadLengthsError, match=words):
            rapt.attention(**arguments, out=out)
        assert not out.any()
        return
    out, lse = rapt.attention(**arguments, return_lse=True)
    require_report(device)
    results = dict(out=out.detach().clone(), lse=lse.detach().clone())
    for name, rows in (("out", (1, 3)), ("lse", (1, slice(None), 3))):
        assert results[name][rows].isnan().all()
        results[name][rows] = expected[name].value[rows].to(results[name].dtype)
    require(results, expected)
    if not case.inference:
        (dq,) = torch.autograd.grad(out, arguments["q"], random_dout(arguments))
        require_report(device)
        assert dq[1, 3].isnan().all()
        assert dq[0].isfinite().all()
