"""`flash_attn_with_kvcache` in both versions, and the cache arguments of the other functions."""

import math

import pytest
import torch
from support import assert_near, dtype_for, integers, widened

import rapt
from rapt import reference
from rapt.compat import flash_attn as fa2
from rapt.compat import flash_attn_interface as fa3

FP8 = torch.float8_e4m3fn
CAPACITY = 24

both_versions = pytest.mark.parametrize("module", [fa2, fa3], ids=["2", "3"])


def normal(device, *shape):
    return torch.randn(shape, device=device, dtype=dtype_for(device))


def problem(device, rows=3, new=3, sequences=2):
    """Two requests, and caches with room for `sequences`."""
    shapes = dict(q=(2, rows, 4), k=(2, new, 2), v=(2, new, 2))
    shapes |= dict.fromkeys(("k_cache", "v_cache"), (sequences, CAPACITY, 2))
    made = {name: normal(device, *shape, 64) for name, shape in shapes.items() if shape[1]}
    return made | dict(cache_seqlens=integers(device, 17, 6))


def rotary(device, pairs):
    angles = normal(device, 40, pairs) * 3
    return dict(rotary_cos=angles.cos(), rotary_sin=angles.sin())


def in_pages(arguments, module):
    """The same call with its caches in pages of 4, in reverse order."""
    caches = {x: arguments[x].view(-1, 4, 2, 64).flip(0) for x in ("k_cache", "v_cache")}
    table = torch.arange(len(caches["k_cache"]), device=arguments["q"].device).flip(0)
    name = "block_table" if module is fa2 else "page_table"
    return arguments | caches | {name: table.view(-1, CAPACITY // 4).int()}


def one_by_one(q, k_cache, v_cache, k=None, v=None, **options):
    """The output and the caches after a call, from a loop over its requests."""
    q, k_cache, v_cache, k, v = widened((q, k_cache.clone(), v_cache.clone(), k, v))
    causal, window = options.get("causal", False), options.get("window_size", (-1, -1))

    def of(name, b, default):
        value = options.get(name, default)
        return value if isinstance(value, int) else int(value[b])

    def turned(x, b, step):
        if "rotary_cos" not in options:
            return x
        first = of("rotary_seqlens", b, of("cache_seqlens", b, 0))
        rows = first + torch.arange(len(x), device=x.device) * step
        tables = (options[name][rows, None].double() for name in ("rotary_cos", "rotary_sin"))
        return reference.rotate(x, *tables, options.get("rotary_interleaved", True))

    outs = []
    for b in range(len(q)):
        row, end = of("cache_batch_idx", b, b), of("cache_seqlens", b, CAPACITY)
        if k is not None:
            start, end = end, end + len(k[b])
            k_cache[row, start:end], v_cache[row, start:end] = turned(k[b], b, 1), v[b]
        used = slice(of("cache_leftpad", b, 0), end)
        out, _ = reference.attention(
            turned(q[b], b, causal or window != (-1, -1))[None],
            *(x[None, row, used] for x in (k_cache, v_cache)),
            causal=causal,
            window=tuple(None if side < 0 else side for side in window),
            scale=options.get("softmax_scale"),
            softcap=options.get("softcap"),
            alibi_slopes=options.get("alibi_slopes"),
        )
        outs.append(out[0])
    return outs, k_cache, v_cache


def check(module, arguments, paged=False):
    outs, *caches = one_by_one(**arguments)
    arguments = in_pages(arguments, module) if paged else arguments
    out = module.flash_attn_with_kvcache(**arguments)
    assert_near(out, torch.stack(outs))
    for name, expected in zip(("k_cache", "v_cache"), caches, strict=True):
        cache = arguments[name].flip(0).view(expected.shape) if paged else arguments[name]
        assert_near(cache.nan_to_num(), expected.nan_to_num())
    rapt.check_errors()


@both_versions
@pytest.mark.parametrize("paged", [False, True])
def test_appending_and_attending(module, paged, device):
    scores = dict(softmax_scale=0.2, window_size=(5, 1), softcap=3.0)
    if module is fa2:
        scores["alibi_slopes"] = torch.tensor([0.1, 0.2, 0.3, 0.4], device=device)
    check(module, problem(device, 1, 1), paged)
    check(module, problem(device, 3, 5) | scores, paged)
    check(module, problem(device) | dict(cache_seqlens=21, causal=True), paged)
    check(module, problem(device, CAPACITY, 0) | dict(causal=True), paged)
    check(module, {x: y for x, y in problem(device, 3, 0).items() if x != "cache_seqlens"}, paged)


@both_versions
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("local", [{}, dict(causal=True), dict(window_size=(5, 1))], ids=str)
def test_rotary(module, interleaved, local, device):
    options = local | dict(rotary_interleaved=interleaved)
    check(module, problem(device) | rotary(device, 32) | options)
    check(module, problem(device, 3, 2) | rotary(device, 8) | options, paged=True)


@both_versions
@pytest.mark.parametrize("paged", [False, True])
def test_batch_index_and_left_padding(module, paged, device):
    index = dict(cache_batch_idx=integers(device, 4, 1))
    check(module, problem(device, sequences=5) | index | dict(causal=True), paged)
    for more in ({}, index):
        arguments = problem(device, sequences=5 if more or not paged else 2) | rotary(device, 16)
        for name in ("k_cache", "v_cache"):
            arguments[name][:, :2] = math.nan
        padding = dict(cache_leftpad=integers(device, 9, 2), causal=True)
        check(module, arguments | padding | more, paged)


@both_versions
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    ("name", "values"),
    [("cache_batch_idx", (0, 2)), ("cache_seqlens", (17, 22)), ("cache_leftpad", (0, -1))],
)
def test_a_bad_request_is_reported(module, paged, name, values, device):
    arguments = problem(device)
    expected = one_by_one(**arguments)[0][0]
    arguments = in_pages(arguments, module) if paged else arguments
    arguments |= {name: integers(device, *values)}
    outs = []
    # A GPU raises in the attention call if the append has already run, and otherwise later.
    with pytest.raises(rapt.BadLengthsError):  # noqa: PT012
        outs.append(module.flash_attn_with_kvcache(**arguments))
        rapt.check_errors()
    assert device.type == "cuda" or not outs
    for out in outs:
        assert_near(out[0], expected)
        assert out[1].isnan().all()


def test_packed_queries_and_new_keys_with_their_own_positions(device):
    arguments = problem(device) | rotary(device, 16)
    arguments |= dict(rotary_seqlens=integers(device, 0, 30), causal=True)
    lists = dict(q=[arguments["q"][0, :1], arguments["q"][1]])
    lists |= {name: [arguments[name][0, :2], arguments[name][1]] for name in "kv"}
    outs, *caches = one_by_one(**arguments | lists)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        **arguments | {name: torch.cat(x) for name, x in lists.items()},
        cu_seqlens_q=integers(device, 0, 1, 4),
        cu_seqlens_k_new=integers(device, 0, 2, 5),
        return_softmax_lse=True,
    )
    assert_near((out, arguments["k_cache"], arguments["v_cache"]), (torch.cat(outs), *caches))
    assert lse.shape == (4, 4)


def test_the_lse_of_an_empty_cache_and_no_gradient(device):
    arguments = problem(device, 1, 0) | dict(cache_seqlens=0, return_softmax_lse=True)
    arguments["q"].requires_grad_()
    out, lse = fa2.flash_attn_with_kvcache(**arguments)
    assert (out.requires_grad, lse.unique().tolist()) == (False, [math.inf])
    out, lse, *_ = fa3.flash_attn_with_kvcache(**arguments)
    assert (out.requires_grad, lse.unique().tolist()) == (False, [-math.inf])


def test_fp8_scales(device):
    arguments = problem(device)
    scales = torch.rand(3, 2, 2, device=device) + 0.5
    descale = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    q, k, v = (arguments[name].to(FP8) for name in ("q", "k_cache", "v_cache"))
    expected = rapt.attention(q, k, v, descale=tuple(scales))
    assert torch.equal(fa3.flash_attn_func(q, k, v, **descale), expected)
    assert torch.equal(fa3.flash_attn_varlen_func(q, k, v, *[None] * 4, **descale), expected)
    assert torch.equal(fa3.flash_attn_with_kvcache(q, k, v, **descale), expected)

    q, new = arguments["q"].half(), [arguments[name].half() for name in "kv"]
    out = fa3.flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=21, **descale)
    assert torch.equal(out, rapt.attention(q, k, v, descale=tuple(scales)))
    assert_near(v[:, 21:], new[1] / scales[2, :, None, :, None], roundings=0.5)
    assert torch.equal(fa3.flash_attn_func(q, *new, **descale), fa3.flash_attn_func(q, *new))


def test_fp8_rotary_tables(device):
    arguments = {
        name: x.to(FP8) if x.is_floating_point() else x for name, x in problem(device).items()
    }
    tables = {name: x.to(FP8) for name, x in rotary(device, 16).items()}
    expected = fa3.flash_attn_with_kvcache(
        **arguments, **{name: x.float() for name, x in tables.items()}
    )
    assert torch.equal(fa3.flash_attn_with_kvcache(**arguments, **tables), expected)


@pytest.mark.parametrize("kind", ["paged", "fp8"])
def test_a_call_without_a_backward_pass_raises_only_there(kind, device):
    def attend(q):
        if kind == "fp8":
            return fa3.flash_attn_func(*[q.to(FP8)] * 3)
        offsets, table = integers(device, 0, 8), integers(device, 1, 0)[None]
        return fa2.flash_attn_varlen_func(
            q.flatten(0, 1), q, q, offsets, offsets, 8, 8, block_table=table
        )

    q = normal(device, 2, 4, 2, 64)
    expected = attend(q)
    out = attend(q.requires_grad_())
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_latent_attention_and_chunks_over_a_cache(device):
    q, qv, cache = (
        normal(device, 2, 1, 4, 16),
        normal(device, 2, 1, 4, 48),
        normal(device, 2, 24, 1, 64),
    )
    v, k = cache.split([48, 16], -1)
    out = fa3.flash_attn_with_kvcache(
        q, k, v, qv=qv, cache_seqlens=integers(device, 17, 6), attention_chunk=7
    )
    queries, cache = widened((torch.cat([qv, q], -1), cache))
    for b, used in enumerate([slice(14, 17), slice(0, 6)]):
        keys = cache[None, b, used]
        assert_near(out[b], reference.attention(queries[None, b], keys, keys[..., :48])[0][0])


def test_pages_and_left_padding_in_the_varlen_functions(device):
    arguments = problem(device, 3, 0) | dict(causal=True)
    q, cu_q = arguments["q"].flatten(0, 1), integers(device, 0, 3, 6)
    paged = in_pages(arguments, fa2)
    out = fa2.flash_attn_varlen_func(
        *(q, paged["k_cache"], paged["v_cache"], cu_q, integers(device, 0, 17, 23), 3, 17),
        causal=True,
        block_table=paged["block_table"],
    )
    assert_near(out, torch.cat(one_by_one(**arguments)[0]))

    padding = integers(device, 9, 2)
    k, v = (arguments[name].flatten(0, 1) for name in ("k_cache", "v_cache"))
    out, *_ = fa2._flash_attn_varlen_forward(
        *(q, k, v, cu_q, integers(device, 0, 24, 48), 3, 24, 0.0, None, True),
        leftpad_k=padding,
        seqused_k=arguments["cache_seqlens"],
    )
    assert_near(out, torch.cat(one_by_one(**arguments, cache_leftpad=padding)[0]))


@both_versions
def test_slips(module, device):
    arguments = problem(device)
    for changes, message in [
        (dict(v=None), "v is None"),
        (dict(k=None, v=None) | rotary(device, 8), "k is None.*rotary"),
        (dict(cache_seqlens=None), "cache_seqlens is None"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.flash_attn_with_kvcache(**arguments | changes)


@both_versions
def test_a_whole_step_compiles(module, device):
    arguments = problem(device, sequences=5) | rotary(device, 16) | dict(causal=True)
    arguments |= dict(cache_batch_idx=integers(device, 4, 1), cache_leftpad=integers(device, 9, 2))
    outs, *caches = one_by_one(**arguments)
    compiled = torch.compile(module.flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)
    out = compiled(**arguments)
    assert_near((out, arguments["k_cache"], arguments["v_cache"]), (torch.stack(outs), *caches))


@both_versions
def test_a_graph_generates_token_after_token(module, gpu):
    arguments = problem(gpu, 1, 1, sequences=5) | rotary(gpu, 16)
    arguments |= dict(cache_batch_idx=integers(gpu, 4, 1), cache_leftpad=integers(gpu, 9, 2))
    module.flash_attn_with_kvcache(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = module.flash_attn_with_kvcache(**arguments)
        arguments["cache_seqlens"] += 1
    for _ in range(3):
        for name in "qkv":
            arguments[name].normal_()
        expected = torch.stack(one_by_one(**arguments)[0])
        graph.replay()
        assert_near(out, expected)
    assert arguments["cache_seqlens"].tolist() == [20, 9]


@both_versions
def test_a_filler_in_a_paged_batch_is_left_out(module, device):
    """transformers pads a batch for a CUDA graph with requests that have no pages and no keys."""
    q, k, v = (normal(device, 2, 1, 2, 64) for _ in "qkv")
    caches = [normal(device, 2, 16, 2, 64) for _ in "kv"]
    alone = [x.clone() for x in caches]
    name = "block_table" if module is fa2 else "page_table"

    def decode(count, caches, lengths, pages):
        table = {name: integers(device, *pages)[:, None]}
        tensors = (q[:count], *caches, k[:count], v[:count])
        lengths = integers(device, *lengths)
        return module.flash_attn_with_kvcache(*tensors, cache_seqlens=lengths, **table)

    out = decode(2, caches, (5, -1), (1, -1))
    rapt.check_errors()
    assert_near(out[:1], decode(1, alone, (5,), (1,)))
    assert not out[1].any()
    assert all(map(torch.equal, caches, alone))
    if device.type == "cpu":
        for lengths, pages in [((5, -1), (1, 0)), ((5, -2), (1, -1)), ((5, 0), (1, -1))]:
            with pytest.raises(rapt.BadLengthsError):
                decode(2, caches, lengths, pages)
