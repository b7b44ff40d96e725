import math

import pytest
import torch
from support import assert_near, integers, normal, widened, with_gradients

from rapt import reference
from rapt.compat import flash_attn as fa2
from rapt.compat import flash_attn_interface as fa3
from rapt.compat.flash_attn import bert_padding
from rapt.compat.flash_attn import cute as fa4


def check(function, tensors, split=lambda *x: x, **meaning):
    """`function` of these tensors means `reference.attention` of `split` of them."""

    def expected(*tensors):
        return reference.attention(*split(*tensors), **meaning)[0]

    assert_near(with_gradients(function, *tensors), with_gradients(expected, *widened(tensors)))


def split_kv(q, kv):
    return q, *kv.unbind(-3)


def split_qkv(qkv):
    return qkv.unbind(-3)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "varlen"])
def test_the_six_functions_of_version_2(packed, device):
    slopes = torch.tensor([0.1, 0.3], device=device)
    tail = (0.0, 0.2, True, (5, -1), 3.0, slopes, False)
    meaning = dict(scale=0.2, causal=True, window=(5, None), softcap=3.0, alibi_slopes=slopes)
    rows, columns = ((30,), (40,)) if packed else ((2, 15), (2, 20))
    q, k, v = normal(device, *rows, 2, 64), *(normal(device, *columns, 1, 64) for _ in "kv")
    kv, qkv = normal(device, *columns, 2, 1, 64), normal(device, *rows, 3, 2, 64)
    if not packed:
        check(lambda *x: fa2.flash_attn_func(*x, *tail), (q, k, v), **meaning)
        check(lambda *x: fa2.flash_attn_kvpacked_func(*x, *tail), (q, kv), split_kv, **meaning)
        check(lambda x: fa2.flash_attn_qkvpacked_func(x, *tail), (qkv,), split_qkv, **meaning)
        return
    cu_q, cu_k = integers(device, 0, 21, 30), integers(device, 0, 12, 40)
    both, same = (cu_q, cu_k, 21, 28, *tail), (cu_q, 21, *tail)
    meaning |= dict(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)
    check(lambda *x: fa2.flash_attn_varlen_func(*x, *both), (q, k, v), **meaning)
    check(lambda *x: fa2.flash_attn_varlen_kvpacked_func(*x, *both), (q, kv), split_kv, **meaning)
    meaning["cu_seqlens_k"] = cu_q
    check(lambda x: fa2.flash_attn_varlen_qkvpacked_func(x, *same), (qkv,), split_qkv, **meaning)


def test_the_functions_of_version_3(device):
    q, k, v = (normal(device, 2, 15, 2, 64) for _ in range(3))
    head = (0.2, False, None, None, None, None, (-1, 2), 0, 3.0)
    meaning = dict(scale=0.2, window=(None, 2), softcap=3.0)
    check(lambda *x: fa3.flash_attn_func(*x, *head), (q, k, v), **meaning)

    used = integers(device, 15, 6)
    lengths = (None, None, None, None, None, used)
    check(
        lambda *x: fa3.flash_attn_varlen_func(*x, *lengths, *head),
        (q, k, v),
        seqlens_k=used,
        **meaning,
    )

    cu = integers(device, 0, 15, 30)
    check(
        lambda *x: fa3.flash_attn_varlen_func(*x, cu, cu, 15, 15, used, used, *head),
        [x.flatten(0, 1) for x in (q, k, v)],
        **meaning | dict(cu_seqlens_q=cu, cu_seqlens_k=cu, seqlens_q=used, seqlens_k=used),
    )
    packed_head = (*head[:2], *head[3:])
    qkv = normal(device, 2, 15, 3, 2, 64)
    check(lambda x: fa3.flash_attn_qkvpacked_func(x, *packed_head), (qkv,), split_qkv, **meaning)
    check(
        lambda x: fa3.flash_attn_qkvpacked_func(x, *packed_head, num_heads_q=4),
        (qkv.flatten(2, 3),),
        lambda x: x.split([4, 1, 1], 2),
        **meaning,
    )


def test_the_functions_of_version_4(device):
    q, k, v = (normal(device, 2, 15, 2, 64) for _ in range(3))
    sinks = torch.tensor([0.5, -1.0], device=device)
    middle = (0.2, True, (5, None), sinks, 3.0)
    meaning = dict(scale=0.2, causal=True, window=(5, None), sinks=sinks, softcap=3.0)
    check(lambda *x: fa4.flash_attn_func(*x, None, None, *middle)[0], (q, k, v), **meaning)

    cu, used = integers(device, 0, 15, 30), integers(device, 15, 6)
    lengths = (None, cu, cu, 15, 15, None, used, used, None, None)
    check(
        lambda *x: fa4.flash_attn_varlen_func(*x, *lengths, *middle, config=None)[0],
        [x.flatten(0, 1) for x in (q, k, v)],
        **meaning | dict(cu_seqlens_q=cu, cu_seqlens_k=cu, seqlens_q=used, seqlens_k=used),
    )


def test_version_4_gives_the_lse_if_asked_or_training():
    q = torch.randn(2, 7, 3, 16)
    expected = reference.attention(*widened((q, q, q)))[1]
    assert fa4.flash_attn_func(q, q, q)[1] is None
    assert_near(fa4.flash_attn_func(q, q, q, return_lse=True)[1], expected)
    assert_near(fa4.flash_attn_func(q, q, q.clone().requires_grad_())[1], expected)


def test_latent_attention_in_version_4_has_its_lse_by_rows():
    q, qv, k, v = (torch.randn(2, 7, 3, size) for size in (16, 512, 16, 512))
    for given, factors in [
        ((q, k, v, qv), (torch.cat([q, qv], -1), torch.cat([k, v], -1))),
        ((None, None, v, qv), (qv, v)),
        ((qv, v, v), (qv, v)),
    ]:
        out, lse = reference.attention(*widened((*factors, v)))
        assert_near(fa4.flash_attn_func(*given, return_lse=True), (out, lse.mT))


def test_version_4_takes_pages_and_fp8_scales():
    q, k, v = (torch.randn(2, 4, 2, 64).to(torch.float8_e4m3fn) for _ in range(3))
    scales = fa4.TensorwiseScales(k=torch.full((2, 2), 0.5), v=torch.full((2, 2), 2.0))
    table = integers("cpu", 1, 0)[:, None]
    used = integers("cpu", 4, 4)
    out, _ = fa4.flash_attn_varlen_func(q, k, v, seqused_k=used, page_table=table, scales=scales)
    assert_near(
        out, reference.attention(q.double(), k.double().flip(0) / 2, v.double().flip(0) * 2)[0]
    )


@pytest.mark.parametrize(
    "name",
    ["score_mod", "mask_mod", "block_sparse_tensors", "gather_kv_indices", "scales", "dropout_p"],
)
def test_version_4_refuses_what_it_cannot_apply(name):
    q = torch.ones(1, 4, 2, 8)
    for function in (fa4.flash_attn_func, fa4.flash_attn_varlen_func):
        with pytest.raises((NotImplementedError, TypeError), match=name):
            function(q, q, q, **{name: object()})


def test_the_bare_forward_pass_and_the_merge_of_version_4():
    q, k, v = torch.randn(3, 6, 2, 8, requires_grad=True)
    rows, half = integers("cpu", 0, 6), integers("cpu", 0, 3)
    outs, lses = torch.empty(2, 6, 2, 8), torch.empty(2, 2, 6)
    for out, lse, keys, values in zip(outs, lses, k.chunk(2), v.chunk(2), strict=True):
        options = dict(softmax_scale=0.5, tile_mn=(128, 128), out=out, lse=lse)
        results = fa4.interface._flash_attn_fwd(q, keys, values, None, rows, half, **options)
        assert [*map(id, results)] == [*map(id, (out, lse, None, None, None))]
    out, lse = fa4.interface.flash_attn_combine(outs, lses.mT, cu_seqlens=rows)
    batched = [x.detach()[None] for x in (q, k, v)]
    assert_near((out[None], lse.T[None]), reference.attention(*widened(batched), scale=0.5)[:2])
    with pytest.raises(NotImplementedError, match="seqused"):
        fa4.interface.flash_attn_combine(outs, lses.mT, seqused=half)

    out, lse, *_ = fa4.interface._flash_attn_fwd(*batched, window_size_left=1, window_size_right=0)
    assert lse is None
    assert_near(out, reference.attention(*widened(batched), window=(1, 0))[0])


def test_scheduler_metadata_changes_nothing():
    q, lengths = torch.randn(2, 4, 2, 16), integers("cpu", 4, 2)
    metadata = fa3.get_scheduler_metadata(2, 4, 4, 2, 2, 16, lengths, q.dtype, causal=True)
    outs = [
        fa3.flash_attn_with_kvcache(q, q, q, cache_seqlens=lengths, scheduler_metadata=x)
        for x in (metadata, None)
    ]
    assert torch.equal(*outs)


def test_the_wrapped_passes_compile_without_a_break():
    def both(q, k, v, dout):
        scores = (0.0, 0.3, True, -1, -1, 0.0, None)
        passes = fa2.flash_attn_interface
        out, lse, _, state = passes._wrapped_flash_attn_forward(q, k, v, *scores, False)
        gradients = [torch.empty_like(x) for x in (q, k, v)]
        passes._wrapped_flash_attn_backward(
            dout, q, k, v, out, lse, *gradients, *scores, False, state
        )
        return out, gradients

    tensors = [torch.randn(2, 9, 2, 16) for _ in range(4)]
    assert_near(torch.compile(both, fullgraph=True, backend="aot_eager")(*tensors), both(*tensors))


def test_qv_adds_a_product_with_the_values(device):
    q, qv, k, v = (normal(device, 2, 15, 2, size) for size in (16, 48, 16, 48))

    def joined(q, qv, k, v):
        return torch.cat([q, qv], -1), torch.cat([k, v], -1), v

    check(lambda q, qv, k, v: fa3.flash_attn_func(q, k, v, qv=qv), (q, qv, k, v), joined)


def test_attention_chunk(device):
    q, k, v = (normal(device, 2, rows, 2, 64) for rows in (6, 11, 11))
    chunks = torch.tensor([0] * 4 + [1] * 4 + [2] * 3, device=device)
    meaning = dict(mask=(chunks[5:, None] == chunks)[None, None], causal=True)
    options = dict(causal=True, attention_chunk=4)
    check(lambda *x: fa3.flash_attn_func(*x, **options), (q, k, v), **meaning)

    cu_q, cu_k = integers(device, 0, 6, 12), integers(device, 0, 11, 22)
    check(
        lambda *x: fa3.flash_attn_varlen_func(*x, cu_q, cu_k, 6, 11, **options),
        [x.flatten(0, 1) for x in (q, k, v)],
        **meaning | dict(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k),
    )


def test_each_version_has_its_own_lse_for_an_empty_row(device):
    q, k = normal(device, 1, 7, 2, 64), normal(device, 1, 3, 2, 64)
    expected = reference.attention(*widened((q, k, k)), causal=True)[1]
    assert_near(fa3.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)[1], expected, 100)
    _, lse, _ = fa2.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    expected[..., :4] = math.inf
    assert_near(lse, expected, 100)


@pytest.mark.parametrize("version", [2, 3])
def test_a_ring_over_two_blocks_of_keys(version, device):
    q, k, v = (normal(device, 2, rows, 2, 64) for rows in (9, 20, 20))
    blocks = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    scores = (0.0, None, False, -1, -1, 0.0, None, False)
    if version == 2:
        outs, lses, *_ = zip(
            *(fa2._flash_attn_forward(q, *kv, *scores) for kv in blocks), strict=True
        )
    else:
        outs, lses, *_ = zip(*(fa3._flash_attn_forward(q, *kv) for kv in blocks), strict=True)
    out, lse = fa3.flash_attn_combine(
        torch.stack(outs).float(), torch.stack(lses).mT, None, q.dtype
    )

    dout = torch.randn_like(out)
    dq, dk, dv = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for kv, *gradients in zip(blocks, dq, dk.chunk(2, 1), dv.chunk(2, 1), strict=True):
        if version == 2:
            fa2._flash_attn_backward(dout, q, *kv, out, lse.mT, *gradients, *scores)
        else:
            fa3._flash_attn_backward(dout, q, *kv, out, lse.mT, *[None] * 6, *gradients)
    wide = widened((q, k, v))
    whole = reference.attention(*wide)[0]
    assert_near((out, dq.sum(0), dk, dv), (whole, torch.autograd.grad(whole, wide, dout.double())))


def test_rng_state_carries_dropout_to_the_backward_pass(device):
    q, k, v = (normal(device, rows, 2, 64) for rows in (30, 20, 20))
    lengths = (integers(device, 0, 21, 30), integers(device, 0, 5, 20), 21, 15, 0.3, None, True)
    torch.manual_seed(1)
    out, lse, _, rng_state = fa2._flash_attn_varlen_forward(q, k, v, *lengths)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    rest = (*gradients, *lengths, -1, -1, 0.0, None, False)
    fa2._flash_attn_varlen_backward(q, q, k, v, out, lse, *rest, rng_state)
    torch.manual_seed(1)
    expected = fa2.flash_attn_varlen_func(q, k, v, *lengths)
    assert_near((out, gradients), (expected, torch.autograd.grad(expected, (q, k, v), q)))
    with pytest.raises(ValueError, match="rng_state is None"):
        fa2._flash_attn_varlen_backward(q, q, k, v, out, lse, *rest)


def test_unsupported_arguments_raise(subtests):
    q = torch.ones(1, 4, 2, 8)
    calls = {
        "qv": lambda: fa3.flash_attn_func(q, *[q.to(torch.float8_e4m3fn)] * 2, qv=q),
    }
    for name, call in calls.items():
        with subtests.test(name), pytest.raises(NotImplementedError, match=name):
            call()
    with pytest.raises(ValueError, match="qkv has shape"):
        fa2.flash_attn_qkvpacked_func(q)


def test_padding_round_trip():
    x = torch.arange(1.0, 9).view(2, 4, 1).requires_grad_()
    mask = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (tokens.tolist(), indices.tolist()) == ([[2], [3], [5]], [1, 2, 4])
    assert (offsets.tolist(), offsets.dtype, longest, used.tolist()) == (
        [0, 2, 3],
        torch.int32,
        2,
        [2, 1],
    )
    padded = bert_padding.pad_input(tokens, indices.int(), 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.float())

    *_, offsets, longest, used = bert_padding.unpad_input(x, mask, 1 - mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 8], 4, [2, 1])


def test_unpadding_concatenated_samples():
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    x = torch.arange(8).view(2, 4)
    tokens, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (tokens.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("module", [fa2, fa3], ids=["2", "3"])
def test_numbers_may_come_in_tensors(module, device):
    q = normal(device, 2, 15, 2, 64)
    numbers = dict(window_size=(5, -1), softmax_scale=0.25, softcap=3.0)
    tensors = {name: torch.tensor(value) for name, value in numbers.items()}
    expected = module.flash_attn_func(q, q, q, **numbers)
    assert torch.equal(module.flash_attn_func(q, q, q, **tensors), expected)
    with pytest.raises(TypeError, match="softmax_scale requires a gradient"):
        module.flash_attn_func(q, q, q, softmax_scale=tensors["softmax_scale"].requires_grad_())


def test_the_rate_of_dropout_may_come_in_a_tensor():
    q, outs = torch.randn(2, 15, 2, 16), []
    for rate in (0.25, torch.tensor(0.25)):
        torch.manual_seed(0)
        outs.append(fa2.flash_attn_func(q, q, q, rate))
    assert torch.equal(*outs)
