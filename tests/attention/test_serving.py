"""What a serving loop needs: `out=`, appends by slot numbers, trees, and warming."""

import pytest
import torch
from cases import BF16, FP8, FP32, integers, require_values

import rapt
from rapt import reference, system


def normal(device, *shape, dtype=BF16):
    return torch.randn(shape).to(device, dtype)


def qkv(device):
    return [normal(device, 2, 20, 4, 64) for _ in "qkv"]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (3, 0, 1, 2)], ids=str)
def test_out_is_written_and_returned(order, device):
    inputs = qkv(device)
    out = torch.empty_permuted((2, 20, 4, 64), order, dtype=BF16, device=device)
    expected, expected_lse = rapt.attention(*inputs, causal=True, return_lse=True)
    result, lse = rapt.attention(*inputs, causal=True, return_lse=True, out=out)
    assert result is out
    assert torch.equal(out, expected)
    assert torch.equal(lse, expected_lse)
    assert torch.equal(rapt.unrounded(out), rapt.unrounded(expected))


@torch.inference_mode()
def test_a_reused_out_forgets_its_old_digits(device):
    inputs = qkv(device)
    out, _ = rapt.attention(*inputs, return_lse=True)
    rapt.attention(*inputs[::-1], out=out)
    with pytest.raises(ValueError, match="out must be the tensor"):
        rapt.unrounded(out)


def test_a_backward_pass_notices_that_out_was_overwritten(device):
    inputs = qkv(device)
    out, weight = torch.zeros_like(inputs[0]), torch.ones(64, device=device, requires_grad=True)
    loss = (out * weight).sum()
    rapt.attention(*inputs, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_out_is_refused(device, subtests):
    q, k, v = qkv(device)
    out = torch.zeros_like(q)
    bias = out.view(-1)[-20:].view(1, 1, 1, 20)
    slips = [
        (ValueError, dict(out=out[:1]), r"out has shape \(1, 20, 4, 64\)"),
        (TypeError, dict(out=out.float()), "out has dtype float32"),
        (TypeError, dict(out=3), "out must be a tensor"),
        (ValueError, dict(out=out.to("meta" if q.is_cpu else "cpu")), "out (is on|has device)"),
        (ValueError, dict(out=q), "out overlaps q"),
        (ValueError, dict(out=v), "out overlaps v"),
        (ValueError, dict(bias=bias), "out overlaps bias"),
        (ValueError, dict(out=out[:1].expand_as(out)), "out has .* memory of its own"),
        (ValueError, dict(out=out.as_strided(out.shape, (9, 3, 2, 1))), "memory of its own"),
        (ValueError, dict(k=k.clone().requires_grad_()), "k requires a gradient"),
        (ValueError, dict(out=out.clone().requires_grad_()), "out requires a gradient"),
    ]
    for error, changes, message in slips:
        with subtests.test(message), pytest.raises(error, match=message):
            rapt.attention(**dict(q=q, k=k, v=v, out=out) | changes)
    assert not out.any()


def slot_call(device, slots, cache=BF16, d=64):
    """A pool of 5 pages of 7 rows, and rotary tables of 30 positions."""
    angles, count = torch.rand(30, 16, device=device) * 6, len(slots)
    made = {f"{x}_cache": normal(device, 5, 7, 3, d, dtype=cache) for x in "kv"}
    made |= {x: normal(device, count, 6 if x == "q" else 3, d) for x in "qkv"}
    made |= dict(slots=integers(slots, device), rotary_cos=angles.cos(), rotary_sin=angles.sin())
    return made | dict(token_positions=torch.randint(30, (count,), device=device))


def rotated(call, name):
    cos, sin = (
        call[x][call["token_positions"]].unsqueeze(-2) for x in ("rotary_cos", "rotary_sin")
    )
    return reference.rotate(call[name].double(), cos.double(), sin.double(), False)


def by_lengths(call, tokens):
    """The caches after these tokens have been appended one by one, by lengths."""
    caches = [x if x is None else x.clone() for x in (call["k_cache"], call["v_cache"])]
    for t in tokens:
        page, row = divmod(int(call["slots"][t]), 7)
        k, v = (x if x is None else x[None, t : t + 1] for x in (call["k"], call["v"]))
        rapt.append_kv(
            *(x if x is None else x[page : page + 1] for x in caches),
            k,
            v,
            seqlens_k=integers([row], k.device),
            rotary_positions=call["token_positions"][t : t + 1],
            **{name: call[name] for name in ("rotary_cos", "rotary_sin")},
        )
    return caches


def require_caches(call, expected):
    for name, cache in zip(("k_cache", "v_cache"), expected, strict=True):
        assert cache is None or torch.equal(call[name].float(), cache.float())


@pytest.mark.sanitize
@pytest.mark.parametrize(("cache", "d"), [(BF16, 64), (FP8, 37)], ids=str)
@pytest.mark.parametrize("has_values", [True, False])
def test_slot_numbers(cache, d, has_values, device):
    call = slot_call(device, [34, -1, 0, 7, -(2**31), 13], cache, d)
    call |= {} if has_values else dict(v=None, v_cache=None)
    expected = by_lengths(call, (0, 2, 3, 5))
    q = rapt.append_kv(**call)
    require_caches(call, expected)
    require_values(dict(q=q), roundings=2, q=rotated(call, "q"))
    assert rapt.append_kv(**call | dict(q=None)) is None


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "value"),
    [("slots", 35), ("slots", 2**32), ("token_positions", 30), ("token_positions", -1)],
)
def test_a_token_out_of_range_overwrites_nothing(name, value, device):
    call = slot_call(device, [3, 4, 5])
    expected = by_lengths(call, () if device.type == "cpu" else (0, 2))
    call[name] = call[name].long()
    call[name][1] = value
    if device.type == "cpu":
        with pytest.raises(rapt.BadLengthsError, match=f"{name} has {value} for .* 1,"):
            rapt.append_kv(**call)
    else:
        assert rapt.append_kv(**call).isnan().flatten(1).all(1).tolist() == [False, True, False]
        with pytest.raises(rapt.BadLengthsError, match=name):
            rapt.check_errors()
    require_caches(call, expected)


@pytest.mark.parametrize("packed", [False, True])
def test_token_positions_behind_lengths(packed, device):
    call = slot_call(device, [2, 3, 4, 7, 8, 9])
    expected, expected_q = by_lengths(call, range(6)), rotated(call, "q")
    call |= dict(slots=None, seqlens_k=integers([2, 0], device))
    call["page_table"] = integers([[0], [1]], device)
    if packed:
        call["cu_seqlens"] = call["cu_seqlens_q"] = integers([0, 3, 6], device)
    else:
        call |= {x: call[x].unflatten(0, (2, 3)) for x in ("q", "k", "v", "token_positions")}
    lengths, q = rapt.append_kv(**call)
    assert lengths.tolist() == [5, 3]
    require_caches(call, expected)
    require_values(dict(q=q.view(6, 6, 64)), roundings=2, q=expected_q)


def test_slips_with_slots(device, subtests):
    call = slot_call(device, [3, 4])
    two = call["slots"]
    slips = [
        (ValueError, dict(seqlens_k=two), "seqlens_k is given, but does not go with slots"),
        (ValueError, dict(page_table=two[None]), "page_table is given"),
        (ValueError, dict(slots=two[None]), r"slots has shape \(1, 2\)"),
        (ValueError, dict(slots=two[:1]), r"k has shape \(2, 3, 64\), but with 1 slots"),
        (ValueError, dict(token_positions=None), "token_positions is missing"),
        (ValueError, dict(token_positions=two[:1]), r"token_positions has shape \(1,\)"),
        (ValueError, dict(queries_advance=False), "queries_advance is false"),
        (ValueError, dict(v=None), "v is missing"),
        (ValueError, dict(v_cache=None), "v_cache is missing"),
        (TypeError, dict(slots=two.float()), "slots has dtype float32"),
    ]
    for error, changes, message in slips:
        with subtests.test(message), pytest.raises(error, match=message):
            rapt.append_kv(**call | changes)
    with pytest.raises(ValueError, match="seqlens_k is missing"):
        rapt.append_kv(call["k_cache"], None, call["k"].new_zeros(5, 1, 3, 64), None)


@pytest.mark.parametrize("has_values", [True, False])
def test_a_step_compiles(has_values, device):
    def step(call, out):
        q = rapt.append_kv(**call)
        rapt.attention(q[:, None], call["k_cache"], call["k_cache"], out=out)

    call = slot_call(device, [34, -1, 0, 7, 9])
    call |= {} if has_values else dict(v=None, v_cache=None)
    copy = {name: x if x is None else x.clone() for name, x in call.items()}
    out, expected = (normal(device, 5, 1, 6, 64) for _ in range(2))
    step(copy, expected)
    torch.compile(step, backend="aot_eager", fullgraph=True)(call, out)
    require_caches(call, (copy["k_cache"], copy["v_cache"]))
    require_values(dict(out=out), roundings=2, out=expected.double())


@pytest.mark.parametrize("counts", [[5, 5, 5], [5, 2, 40]], ids=str)
def test_a_tree_masks_only_the_new_tokens(counts, device):
    cached, tree = [0, 70, 17], (torch.rand(3, 5, 5) < 0.5).tril() | torch.eye(5, dtype=torch.bool)
    k, v = (normal(device, 3, 80, 2, 64) for _ in "kv")
    queries = [normal(device, count, 8, 64) for count in counts]
    before, counts = integers(cached, device), integers(counts, device)
    out = rapt.attention(
        torch.cat(queries),
        *(x.view(15, 16, 2, 64) for x in (k, v)),
        causal=True,
        cu_seqlens_q=torch.cat([counts[:1] * 0, counts.cumsum(0)]),
        seqlens_k=before + counts,
        page_table=torch.arange(15, device=device).view(3, 5),
        score_mod=rapt.tree_mask(tree.to(device), before),
    )
    rapt.check_errors()
    for b, (q, part) in enumerate(zip(queries, out.split(counts.tolist()), strict=True)):
        old, size, keys = cached[b], min(len(q), 5), cached[b] + len(q)
        mask = torch.ones(len(q), keys, dtype=torch.bool).tril(old)
        mask[:size, old : old + size] = tree[b, :size, :size]
        inputs = (x[None].cpu().to(FP32) for x in (q, k[b, :keys], v[b, :keys]))
        expected = rapt.attention(*inputs, mask=mask[None, None])[0]
        torch.testing.assert_close(part.cpu().float(), expected, rtol=2**-7, atol=2**-6)


def test_a_bad_tree_is_refused():
    tree, cached = torch.ones(2, 3, 3, dtype=torch.bool), torch.zeros(2, dtype=torch.int32)
    with pytest.raises(TypeError, match="tree has dtype"):
        rapt.tree_mask(tree.float(), cached)
    with pytest.raises(ValueError, match=r"tree has shape \(2, 3, 3\).*\(1, n, n\)"):
        rapt.tree_mask(tree, cached[:1])


def test_warming_refuses_a_mask(device):
    mask = torch.ones(1, 1, 20, 20, dtype=torch.bool, device=device)
    with pytest.raises(ValueError, match="mask is given, but warm_serving takes none"):
        system.warm_serving(*qkv(device), mask=mask)


@pytest.mark.stress
@pytest.mark.parametrize("latent", [False, True])
def test_a_warmed_server_loads_no_kernel(latent, gpu):
    heads, key_heads, size = (16, 1, 576) if latent else (8, 2, 128)
    keys = normal(gpu, 512, 16, key_heads, size)
    pool = [keys, keys[..., :512] if latent else torch.randn_like(keys)]
    queries, table = normal(gpu, 2048, heads, size), torch.randint(512, (64, 512), device=gpu)

    def step(counts, lengths, pages):
        offsets = torch.cat([counts[:1] * 0, counts.cumsum(0)])
        cache = dict(seqlens_k=lengths.to(gpu), page_table=table[: len(counts), :pages])
        return queries[: offsets[-1]], cache | dict(cu_seqlens_q=offsets.to(gpu), causal=True)

    q, options = step(torch.full((64,), 32), torch.full((64,), 32), 512)
    system.warm_serving(q, *pool, **options)
    loaded = system.kernel_counts().loaded
    for index in range(5000):
        counts = torch.full((int(65 ** torch.rand(())),), [1, 1, 2, 4, 9][index % 5])
        counts[0] += int(1400 ** torch.rand(())) * (index % 2)
        lengths = counts + (6000 ** torch.rand(len(counts))).long()
        q, options = step(counts, lengths, -(-int(lengths.max()) // 16))
        out = q.new_empty(len(q), heads, pool[1].shape[-1])
        rapt.attention(q, *pool, **options, out=out)
        if index % 251 == 0:
            k, v = (x[table[0]].flatten(0, 1)[None, : lengths[0]].cpu().float() for x in pool)
            rows = slice(max(int(counts[0]) - 16, 0) if latent else 0, counts[0])
            expected = rapt.attention(q[None, rows].cpu().float(), k, v, causal=True)[0]
            torch.testing.assert_close(out[rows].cpu().float(), expected, rtol=2**-7, atol=2**-6)
    rapt.check_errors()
    assert system.kernel_counts().loaded == loaded
