"""Block masks: what is built, attention with it, and that no change is missed."""

import copy
import random
import types

import pytest
import torch
from cases import (
    FP8,
    FP32,
    Case,
    check,
    check_case,
    for_reference,
    over,
    require,
    require_same,
    run,
)
from mask_programs import RandomProgram, documents, in_documents, patterns, random_lists
from test_options import EVERY_OPTION
from torch.nn.attention import flex_attention as pytorch

import rapt
from rapt import _block_mask, _composite, _core, _mask_build, _sparse_layout, accuracy, reference

CPU = torch.device("cpu")


def built(mask, device, batch=1, heads=1):
    return _block_mask.packed_for(
        mask, torch.empty(batch, 0, heads, 1, device=device), "bshd", None
    )


def by_entry(seen):
    padded = torch.nn.functional.pad(seen, (0, -seen.shape[-1] % 64, 0, -seen.shape[-2] % 64))
    return padded.unflatten(-2, (-1, 64)).any(-2).unflatten(-1, (-1, 64)).any(-1)


def require_spans(spans, visible):
    """Of the last axis of `visible`, from its first True to its last."""
    spans, visible = spans.long(), visible.flatten(0, -2)
    any_visible, size = visible.any(-1), visible.shape[-1]
    exact = torch.stack([visible.byte().argmax(-1), size - visible.flip(-1).byte().argmax(-1)], -1)
    assert torch.equal(spans[any_visible], exact[any_visible])
    assert (spans[~any_visible].diff() <= 0).all()


def require_exact(mask, device, batch=1, heads=1):
    """Every part of what is built is what the dense mask gives."""
    packed = built(mask, device, batch, heads)
    rapt.check_errors()
    bits, shape = packed.bits.cpu(), packed.shape
    dense = reference.expand_block_mask(mask, shape[:2], device).cpu()
    tiles = _sparse_layout.tiles(bits, shape)
    visible, masked = by_entry(dense), by_entry(~dense)
    assert torch.equal(tiles != _sparse_layout.MASKED_TILE, visible)
    assert torch.equal(tiles > _sparse_layout.VISIBLE_TILE, visible & masked)

    # A partial tile has zeros outside the mask.
    dense = torch.nn.functional.pad(dense, (0, -shape[3] % 64, 0, -shape[2] % 64))
    partial = dense.unflatten(3, (-1, 64)).unflatten(2, (-1, 64)).transpose(3, 4)[visible & masked]
    stored = bits[tiles[visible & masked][:, None] * 16 + torch.arange(512)]
    assert torch.equal(_composite.unpacked(stored.flatten(), partial.shape), partial)

    words, matrices = bits.view(torch.int32), shape[0] * shape[1]
    assert not words[516 : 516 + matrices].any()
    rows = words[516 + (matrices + 3) // 4 * 4 :]
    count = matrices * visible.shape[-2]
    require_spans(rows[: 4 * count].view(-1, 4)[:, 2:], visible)
    require_spans(rows[4 * count :][: 2 * matrices * visible.shape[-1]].view(-1, 2), visible.mT)
    return packed


@pytest.mark.parametrize("name", patterns(1, CPU))
def test_the_common_patterns(name, device):
    function = patterns(2200, device)[name]
    for lengths in ((700, 700), (65, 2200), (1, 63), (2113, 1)):
        require_exact(rapt.create_block_mask(function, 2, 3, *lengths, device), device, 2, 3)


def test_random_functions(device):
    structures, numbers = (60, 1) if device == CPU else (2, 20)
    for seed in range(structures * numbers):
        values = random.Random(-seed)
        lengths = values.choice([(190, 257), (321, 130), (70, 2120)])
        program = RandomProgram(random.Random(seed // numbers), values, max(lengths), device)
        mask = rapt.create_block_mask(program.mask_mod(3), 2, 2, *lengths, device)
        require_exact(mask, device, 2, 2)


@pytest.mark.parametrize(
    "size", [(64, 64), (128, 192), (2**30, 2**30), (32, 32), (100, 7), (1, 700)]
)
@pytest.mark.parametrize("with_function", [False, True])
def test_lists_of_any_size(size, with_function, device):
    lengths = (150, 2300)
    function = in_documents(documents(2300, 200, device)) if with_function else None
    for matrices, density in (((2, 1), 0.6), ((1, 3), 0.1)):
        lists = [random_lists(matrices, lengths, size, density) for _ in range(2)]
        partial, full = ([x.to(device) for x in pair] for pair in lists)
        for given in ((*partial, None, None), (*partial, full[0].long(), full[1].long())):
            mask = rapt.BlockMask.from_kv_blocks(*given, size, function, lengths)
            packed = require_exact(mask, device, 2, 3)
            assert packed.sparse == ((0, 0) if with_function else size)


def test_a_row_of_many_groups(device):
    """A GPU takes 32 or 256 groups of 2048 keys at a time."""
    keys = 2048 * 260 + 5
    counts, indices = random_lists((1, 1), (2, keys), (64, 2**14), 0.5)
    lists = (counts.to(device), indices.to(device), None, None, (64, 2**14))
    require_exact(rapt.BlockMask.from_kv_blocks(*lists, seq_lengths=(2, keys)), device)
    doc = (torch.arange(keys, device=device) // 1000 % 90).int()
    function = patterns(keys, device)["global_local"]
    require_exact(rapt.create_block_mask(function, 1, 1, 2, keys, device), device)
    require_exact(rapt.BlockMask.from_kv_blocks(*lists, in_documents(doc), (2, keys)), device)


@pytest.mark.parametrize("lengths", [(0, 70), (70, 0)])
def test_an_empty_mask(lengths, device):
    mask = rapt.create_block_mask(patterns(70, device)["global_local"], 1, 1, *lengths, device)
    arguments = Case(sq=lengths[0], sk=lengths[1]).arguments(device)
    assert not rapt.attention(**arguments, mask=mask).any()


FUNCTION = Case(block_mask="function", mask="b", d=128, h=4, hk=2)
LISTS = Case(block_mask="lists", mask="bh", d=128, h=4, hk=2)
BOTH = Case(block_mask="both", mask="h", block_size=(48, 100), h=4, hk=2)
HOPPER = [FUNCTION.but(causal=True), LISTS, LISTS.but(block_size=(64, 64)), BOTH]


@over(HOPPER, [dict(b=2, sq=200, sk=420), dict(b=3, sq=70, sk=50)])
def test_attention(case, device):
    check_case(case, device)


@over(HOPPER, [dict(b=1, sq=2500, sk=4300), dict(crowded=True, sq=700, sk=900)])
def test_long_rows_and_many_work_tiles(case, gpu):
    check_case(case, gpu)


@over(
    [
        FUNCTION.but(b=3, q_side="packed", k_side="packed"),
        EVERY_OPTION.but(block_mask="function", deterministic=True),
        LISTS.but(d=320),
        FUNCTION.but(dtype=FP32, d=64),
        FUNCTION.but(dtype=FP8, descale="h"),
        BOTH.but(outer=2, b=2, hk=1, sq=3, sk=2300, layout="bhsd", inference=True),
        FUNCTION.but(b=3, sq=1, sk=700, k_side="used", page=16),
    ]
)
def test_other_options_and_kernel_families(case, device):
    check_case(case, device)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_cpu_gives_the_bits_of_a_dense_mask(threads):
    """Long enough for blocks of queries to skip whole groups of keys, forward and backward."""
    arguments = Case(dtype=FP32, d=8, h=1, sq=4500).arguments(CPU)
    doc = documents(4500, 200, CPU)
    mask = rapt.create_block_mask(
        lambda b, h, i, j: (doc[i] == doc[j]) | ((j < 9) & (i % 2000 < 99)), 1, 1, 4500, 4500, CPU
    )
    dense = reference.expand_block_mask(mask, (1, 1), CPU)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        results = [run(arguments | dict(mask=x), arguments["q"].detach()) for x in (mask, dense)]
    finally:
        torch.set_num_threads(before)
    require_same(*results)


def test_a_function_gets_the_calls_batch_and_head(device):
    """Even if the mask is declared shared. One that reads neither is built only once."""
    functions = patterns(200, device)
    for name, shape in (("prefix_lm", (2, 1)), ("documents", (1, 1))):
        for declared in ((None, None), (2, 3)):
            mask = rapt.create_block_mask(functions[name], *declared, 200, 200, device)
            assert require_exact(mask, device, 2, 3).shape[:2] == shape


def test_pytorchs_mask_needs_both_its_lists_and_its_function(device):
    arguments = Case(b=2, sq=256).arguments(device)
    diagonal = torch.tensor([[0, 1], [1, 0]], device=device).int()[None, None]
    counts = torch.ones(1, 1, 2, device=device).int()
    block = torch.arange(256, device=device) // 128
    function = in_documents(documents(256, 100, device))
    dense = pytorch.create_mask(function, 1, 1, 256, 256, device)
    for mask, expected in (
        (pytorch.create_block_mask(function, 2, None, 256, 256, device), dense),
        (pytorch.BlockMask.from_kv_blocks(counts, diagonal), block[:, None] == block),
        (
            pytorch.BlockMask.from_kv_blocks(counts, diagonal, mask_mod=function),
            dense & (block[:, None] == block),
        ),
    ):
        assert (reference.expand_block_mask(mask, (2, 1), device) == expected).all()
        check(arguments | dict(mask=mask))


@pytest.mark.parametrize("size", [128, (64, 192), (48, 20)])
def test_the_attributes_are_pytorchs(size):
    arguments = (patterns(500, CPU)["prefix_lm"], 2, 3, 384, 500, CPU, size)
    ours, theirs = rapt.create_block_mask(*arguments), pytorch.create_block_mask(*arguments)
    assert (ours.shape, ours.numel()) == (theirs.shape, theirs.numel())
    assert (ours.sparsity(), ours.to_string()) == (theirs.sparsity(), theirs.to_string())
    for name in ("kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"):
        for full in ("", "full_"):
            torch.testing.assert_close(getattr(ours, full + name), getattr(theirs, full + name))
    for index in (slice(None), -1, (0, slice(1, 3), 2), (slice(None), 0, torch.tensor([1]))):
        torch.testing.assert_close(ours[index].to_dense(), theirs[index].to_dense())
    torch.testing.assert_close(ours.to("cpu").to_dense(), theirs.to_dense())
    expected = reference.expand_block_mask(theirs, (2, 3), CPU)[..., :130, :300]
    for mask in (ours, copy.deepcopy(ours), ours.to("cpu")):
        assert torch.equal(
            reference.expand_block_mask(mask._adjust(130, 300), (2, 3), CPU), expected
        )


def test_a_slice_needs_a_new_function():
    mask = rapt.create_block_mask(lambda b, h, i, j: j <= i, 1, 1, 384, 384, CPU)[:, :, 2]
    with pytest.raises(RuntimeError, match="set its mask_mod"):
        built(mask, CPU)
    mask.mask_mod, mask.seq_lengths = (lambda b, h, i, j: j <= i + 300), (1, 384)
    packed = require_exact(mask, CPU)
    assert _composite.unpacked(packed.bits, packed.shape, packed.sparse).sum() == 301


def is_reused(packed, last):
    return packed.bits is last.bits or _sparse_layout.header(packed.bits)[1]


REACH = 50


def test_no_change_is_missed(device, monkeypatch):
    doc, extra = documents(300, 100, device), 0
    settings = types.SimpleNamespace(reach=40)

    def inner(b, h, i, j):
        return in_documents(doc, REACH + extra)(b, h, i, j)

    def by_object(b, h, i, j):
        return in_documents(doc[:], settings.reach)(b, h, i, j)

    functions = (lambda *x: inner(*x), by_object)
    masks = [rapt.create_block_mask(x, 1, 1, 300, 300, device) for x in functions]
    masks.append(pytorch.create_block_mask(inner, 1, 1, 300, 300, device))

    def require_rebuilt(*expected):
        nonlocal last
        now = [require_exact(mask, device) for mask in masks]
        assert tuple(not is_reused(x, y) for x, y in zip(now, last, strict=True)) == expected
        last = now

    last = [built(mask, device) for mask in masks]
    require_rebuilt(False, False, False)
    doc[100:] = 77
    require_rebuilt(True, True, True)
    doc = doc.flip(0)
    require_rebuilt(True, True, True)
    doc.data = documents(300, 30, device)
    require_rebuilt(True, True, True)
    extra = 9
    require_rebuilt(True, False, True)
    monkeypatch.setitem(globals(), "REACH", 5)
    require_rebuilt(True, False, True)
    settings.reach = 7
    require_rebuilt(False, True, False)
    for mask in (masks[0], masks[2]):
        mask.kv_num_blocks[..., 1] = 0
    require_rebuilt(True, False, True)
    assert not reference.expand_block_mask(masks[0], (1, 1), device)[..., 128:256, :].any()
    for token in (0, 150, 299):
        doc.data[token] += 1
        require_rebuilt(True, True, True)
    for mask in (masks[0], masks[2]):
        mask.kv_num_blocks.data[..., 2] = 0
    require_rebuilt(True, False, True)
    with torch.inference_mode():
        doc = doc.clone()
        require_rebuilt(False, False, False)
        doc[50:] = 1
        require_rebuilt(True, True, True)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: lambda b, h, i, j: x[i] == x[j],
        lambda x: lambda b, h, i, j: (x + 1)[i] == (x + 1)[j],
        lambda x: lambda b, h, i, j: j < 30 * int(x[-1]),
        lambda x: lambda b, h, i, j: j < 30 * x.max(),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_a_write_that_pytorch_does_not_count(read, dtype, device):
    """Also if the trace has a number or a tensor that was made from the one that is captured."""
    doc = torch.ones(403, dtype=dtype, device=device)[1::2]
    mask = rapt.create_block_mask(read(doc), 1, 1, 201, 201, device)
    for value in (1, 2, 3):
        doc.data[-1] = value
        require_exact(mask, device)


def test_a_write_to_the_lists_of_a_functions_mask(device):
    doc = documents(256, 100, device)
    mask = rapt.create_block_mask(lambda b, h, i, j: doc[i] >= doc[j], 1, 1, 256, 256, device)
    counts = mask.kv_num_blocks
    doc.data.copy_(doc.flip(0))
    assert _block_mask.deciding_lists(mask) is _mask_build.NO_LISTS
    del counts
    built(mask, device)
    assert mask._loan is None
    counts, full_counts = mask.kv_num_blocks, mask.full_kv_num_blocks
    q = torch.ones(1, 256, 1, 8, device=device)
    calls = [lambda: rapt.attention(q, q, q, mask=mask)]
    calls.insert(0, torch.compile(calls[0], backend="eager", fullgraph=True))
    assert all(call().all() for call in calls)
    counts.data[..., 1] = full_counts.data[..., 1] = 0
    for call in calls:
        assert call()[0, :, 0, 0].bool().tolist() == [True] * 128 + [False] * 128


def test_an_unchanged_function_is_not_traced_again(monkeypatch):
    function = pytorch.and_masks(*patterns(100, CPU).values())
    mask = rapt.create_block_mask(function, 2, 1, 100, 100, CPU)
    monkeypatch.setattr(_mask_build, "trace", None)
    assert built(mask, CPU, 2).bits is built(mask, CPU, 2).bits


def test_a_packed_mask_keeps_what_it_was_given(device):
    arguments = Case(b=2, inference=True).arguments(device)
    doc = documents(334, 100, device)
    for create in (rapt.create_block_mask, pytorch.create_block_mask):
        mask = create(lambda b, h, i, j: doc[i + b] == doc[j + b], 2, None, 333, 333, device)
        expected, packed = rapt.attention(**arguments, mask=mask), rapt.pack_mask(mask)
        doc.copy_(documents(334, 100, device))
        assert not torch.equal(rapt.attention(**arguments, mask=mask), expected)
        assert torch.equal(rapt.attention(**arguments, mask=packed), expected)


def test_backward_uses_the_mask_of_its_forward(device):
    arguments, doc = Case().arguments(device), documents(333, 100, device)
    mask = rapt.create_block_mask(in_documents(doc), 1, 1, 333, 333, device)
    outs = [rapt.attention(**arguments, mask=mask) for _ in range(2)]
    before = torch.autograd.grad(outs[0].sum(), arguments["v"])
    doc.data.zero_()
    rapt.attention(**arguments, mask=mask)
    torch.testing.assert_close(torch.autograd.grad(outs[1].sum(), arguments["v"]), before)


def test_a_graph_follows_new_values(gpu):
    arguments, doc = Case(inference=True).arguments(gpu), documents(333, 100, gpu)
    mask = rapt.create_block_mask(in_documents(doc), 1, 1, 333, 333, gpu)
    rapt.attention(**arguments, mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = rapt.attention(**arguments, mask=mask)
    doc.copy_(documents(333, 50, gpu))
    graph.replay()
    assert torch.equal(out, rapt.attention(**arguments, mask=mask))


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_guess_that_is_too_small_is_built_again(is_changed, device, monkeypatch):
    """`create_block_mask` leaves it to the first use to find that out."""
    build, sizes, doc = _core.build_block_mask, [], documents(700, 100, device)

    def with_a_tiny_guess(tensors, options, limit, guess, will_check, *reuse):
        guess = guess if sizes else 0
        bits, is_a_guess = build(tensors, options, 0, guess, will_check, *reuse)
        sizes.append(len(bits))
        return bits, is_a_guess

    def create():
        return rapt.create_block_mask(in_documents(doc), 1, 1, 700, 700, device)

    mask = create()
    monkeypatch.setattr(_core, "build_block_mask", with_a_tiny_guess)
    if is_changed:
        doc[9] += 1
    else:
        with monkeypatch.context() as patch:
            patch.setattr(_sparse_layout, "header", None)
            mask = create()
    require_exact(mask, device)
    first, second = sizes
    assert first < second


def require_fault(mask, device, message):
    arguments = Case(b=2, sq=mask.shape[-2], sk=mask.shape[-1], inference=True).arguments(device)

    def attend():
        rapt.attention(**arguments, mask=mask)
        rapt.check_errors()

    for _ in range(3):
        with pytest.raises(rapt.BadLengthsError, match=message if device == CPU else "block mask"):
            attend()


@pytest.mark.parametrize(("count", "index"), [(3, 0), (-1, 0), (2, 2), (2, -1), (2, 2**31 - 1)])
def test_a_list_out_of_range_is_reported(count, index, device):
    counts = torch.tensor([[[1, count]]], device=device).int()
    indices = torch.tensor([[[[0, 99], [1, index]]]], device=device).int()
    require_fault(rapt.BlockMask.from_kv_blocks(counts, indices), device, "block list")


@over([LISTS.but(sq=256), LISTS.but(sq=1)], [dict(b=2, sk=256, inference=True)])
def test_only_the_head_of_a_bad_list_is_nan(case, gpu):
    arguments = case.arguments(gpu)
    mask = arguments["mask"]
    good, expected = rapt.attention(**arguments), accuracy.expect(for_reference(arguments), None)
    mask.kv_num_blocks[1, 2, 0] = 3
    packed = rapt.pack_mask(mask)
    with pytest.raises(rapt.BadLengthsError, match="block mask"):
        rapt.check_errors()
    for _ in range(2):
        out = rapt.attention(**arguments | dict(mask=packed))
        with pytest.raises(rapt.BadLengthsError, match="block mask"):
            rapt.check_errors()
        assert out[1, :, 2].isnan().all()
        out[1, :, 2] = good[1, :, 2]
        require(dict(out=out), expected)


def test_a_bad_index_counts_only_where_the_function_decides(device):
    function = in_documents(documents(128, 50, device))
    counts = torch.tensor([[[1, 0]]], device=device).int()
    indices = torch.tensor([[[[0, 0], [1, 0]]]], device=device).int()
    good = rapt.BlockMask.from_kv_blocks(counts, indices, 1 - counts, indices, 128, function)
    packed = built(good, device)
    assert _composite.unpacked(packed.bits, packed.shape, packed.sparse)[..., 128:, 128:].all()
    rapt.check_errors()
    bad = rapt.BlockMask.from_kv_blocks(1 - counts, indices, mask_mod=function)
    require_fault(bad, device, "mask_mod indexes a tensor out of range")


def test_a_division_by_zero_is_reported_in_every_call(device):
    counts = torch.ones(1, 1, 1, device=device).int()
    mask = rapt.BlockMask.from_kv_blocks(counts, counts[None] - 1, mask_mod=divides_by_key)
    require_fault(mask, device, "divides an integer by 0")
    mask._rapt_configure(True, (1, 1, counts.device, True))  # Now it has no tensor at all.
    require_fault(mask, device, "divides an integer by 0")


def divides_by_key(b, h, i, j):
    return i // j > 1


def test_a_mask_that_outgrows_its_buffer_unseen_fails_once(gpu):
    doc = torch.zeros(2**15, dtype=torch.int32, device=gpu)
    mask = rapt.create_block_mask(lambda b, h, i, j: doc[i] == doc[j], 1, 1, 2**15, 2**15, gpu)
    size = len(built(mask, gpu).bits)
    doc.data[::2] = 1
    built(mask, gpu)
    with pytest.raises(rapt.BadLengthsError, match="block mask"):
        rapt.check_errors()
    packed = built(mask, gpu)
    rapt.check_errors()
    assert len(packed.bits) > size
    assert (_sparse_layout.tiles(packed.bits, packed.shape) > _sparse_layout.VISIBLE_TILE).all()


def test_likely_slips_are_refused():
    def create(function=lambda b, h, i, j: j <= i, sizes=(1, 1, 333, 333), **options):
        return rapt.create_block_mask(function, *sizes, CPU, **options)

    def attend(mask):
        return rapt.attention(**Case().arguments(CPU), mask=mask)

    counts, indices = random_lists((1, 1), (333, 333), (128, 128), 0.5)
    of_lists = rapt.BlockMask.from_kv_blocks
    for error, message, call in (
        (TypeError, "mask_mod must return a bool", lambda: create(lambda b, h, i, j: i - j)),
        (TypeError, "mask_mod must be a function", lambda: create(counts)),
        (
            NotImplementedError,
            "mask_mod uses Python's if",
            lambda: create(lambda b, h, i, j: i or j),
        ),
        (ValueError, "KV_LEN is -1", lambda: create(sizes=(1, 1, 5, -1))),
        (ValueError, "BLOCK_SIZE must be", lambda: create(BLOCK_SIZE=0)),
        (ValueError, "for 1 queries", lambda: attend(create(sizes=(1, 1, 1, 333)))),
        (ValueError, "its B and H must", lambda: attend(create(sizes=(1, 5, 333, 333)))),
        (ValueError, "given together", lambda: of_lists(counts, indices, counts)),
        (TypeError, "kv_indices has dtype", lambda: attend(of_lists(counts, indices.float()))),
        (ValueError, "kv_num_blocks has shape", lambda: attend(of_lists(counts[..., 1:], indices))),
    ):
        with pytest.raises(error, match=message):
            call()


def test_second_derivatives():
    arguments = Case(dtype=FP32, d=8, sq=150, block_mask="both", mask="h").arguments(CPU)
    dense = reference.expand_block_mask(arguments["mask"], (1, 2), CPU)

    def second(mask):
        out = rapt.attention(**arguments | dict(mask=mask))
        (dq,) = torch.autograd.grad(out.square().sum(), arguments["q"], create_graph=True)
        return torch.autograd.grad(dq.square().sum(), arguments["k"])

    torch.testing.assert_close(second(arguments["mask"]), second(dense))


class Attend(torch.nn.Module):
    def __init__(self, with_function):
        super().__init__()
        self.with_function = with_function

    def forward(self, x, counts, indices, doc):
        function = in_documents(doc) if self.with_function else None
        lengths = (x.shape[1],) * 2
        mask = rapt.BlockMask.from_kv_blocks(counts, indices, None, None, 64, function, lengths)
        packed = rapt.pack_mask(mask)
        return rapt.attention(x, x, x, mask=mask) + rapt.attention(x, x, x, mask=packed)


@pytest.mark.parametrize("with_function", [False, True])
@pytest.mark.parametrize("compiler", ["compile", "export"])
def test_compilers_follow_new_values(compiler, with_function):
    def inputs():
        lists = random_lists((1, 2), (200, 200), (64, 64), 0.6)
        return torch.randn(1, 200, 2, 8), *lists, documents(200, 80, CPU)

    module = Attend(with_function)
    if compiler == "export":
        traced = torch.export.export(module, inputs()).module()
    else:
        torch.compiler.reset()
        traced = torch.compile(module, backend="aot_eager", fullgraph=True)
    for arguments in (inputs(), inputs()):
        assert torch.equal(traced(*arguments), module(*arguments))
