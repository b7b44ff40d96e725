"""Compilation, export, function transforms and higher derivatives."""

import contextlib

import pytest
import torch
import torch._inductor.config
from processes import python
from support import assert_near, integers, normal, pytorch_sdpa, widened, with_gradients
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rapt
from rapt import _ops, reference
from rapt._attention import flatten
from rapt._ops import needed_gradients

sdpa = rapt.scaled_dot_product_attention


def qkv(device, *shape):
    return [normal(device, *shape, 2, 64) for _ in range(3)]


def call(kind, device):
    if kind == "packed":
        offsets = integers(device, 0, 9, 20)
        return flatten(*qkv(device, 20), cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=True)
    tensors, options = flatten(
        *qkv(device, 3, 5),
        layout="bhsd",
        mask=rapt.pack_mask(normal(device, 3, 1, 2, 2) > -1),
        bias=normal(device, 1, 5, 2, 2),
        sinks=normal(device, 5),
        alibi_slopes=normal(device, 3, 5),
        window=(1, None),
        dropout_p=0.2,
        dropout_key=torch.tensor([7], device=device),
    )
    return tensors, (options[0], True, *options[2:])


@pytest.mark.parametrize("kind", ["packed", "everything"])
def test_opcheck(kind, device):
    tensors, options = call(kind, device)
    needs = needed_gradients(tensors)
    torch.library.opcheck(_ops.FORWARD.operator, _ops.FORWARD.spread(tensors, (*options, needs)))

    tensors = [None if x is None else x.detach() for x in tensors]
    out, lse, saved, *_ = _ops.FORWARD.operator(*_ops.FORWARD.spread(tensors, (*options, needs)))
    tensors += (out, lse, saved, torch.randn_like(out), torch.randn_like(lse), None)
    torch.library.opcheck(_ops.BACKWARD.operator, _ops.BACKWARD.spread(tensors, (*options, needs)))


@pytest.mark.parametrize(
    ("dtype", "head_size"),
    [(torch.float16, 40), (torch.float16, 64), (torch.bfloat16, 512), (torch.float32, 64)],
    ids=str,
)
def test_the_traced_size_of_the_saved_buffer_is_enough(dtype, head_size, device):
    x = normal(device, 3, 333, 2, head_size, dtype=dtype)
    tensors, options = flatten(x, x, x)
    arguments = _ops.FORWARD.spread(tensors, (*options, needed_gradients(tensors)))
    torch.library.opcheck(_ops.FORWARD.operator, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize("shape", [(2, 1, 70, 129), (2, 3, 1, 1, 16)], ids=str)
def test_opcheck_of_pack_mask(shape, device):
    torch.library.opcheck(torch.ops.rapt.pack_mask, (normal(device, *shape) > 0,))


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length(device):
    def model(x, bias, lengths):
        q, k, v = x.unbind(2)
        mask = rapt.pack_mask(bias[:, :1] > -1)
        first = rapt.attention(q, k, v, mask=mask, bias=bias, return_lse=True)
        second = rapt.attention(q, v, k, seqlens_k=lengths, return_lse=True)
        y = rapt.merge(*zip(first, second, strict=True))[0].transpose(1, 2)
        return sdpa(y, y[:1], y[:1], is_causal=True).transpose(1, 2).flatten(2)

    # On the CPU, Inductor would spend a minute in the C++ compiler.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for length in (100, 129, 300):
        x, bias = normal(device, 5, length, 3, 2, 64), normal(device, 1, 2, length, length)
        arguments = (x, bias, integers(device, 1, 0, 50, 99, length))
        expected = with_gradients(model, *arguments)
        with torch.compiler.set_stance("default" if length == 100 else "fail_on_recompile"):
            assert_near(with_gradients(compiled, *arguments), expected, roundings=32)


def generation_step(device, dtype, pages):
    """The arguments of `generate` for two sequences, which hold all but three of their slots."""
    q, k, v = (normal(device, 2, 3, heads, 64, dtype=torch.bfloat16) for heads in (4, 2, 2))
    cache = [normal(device, 2 * pages, 4, 2, 64).detach().to(dtype) for _ in range(2)]
    table = torch.randperm(2 * pages, device=device).view(2, pages)
    lengths, angles = integers(device, 4 * pages - 3, 0), normal(device, 2, 600, 8).detach()
    descale = (None, *torch.rand(2, 2, device=device) + 1) if dtype.itemsize == 1 else None
    return q.detach(), k.detach(), v.detach(), cache, table, lengths, angles, descale


def generate(q, k, v, cache, table, lengths, angles, descale):
    both = dict(page_table=table, descale=descale)
    rotary = dict(rotary_cos=angles[0], rotary_sin=angles[1], q=q)
    lengths, q = rapt.append_kv(*cache, k, v, seqlens_k=lengths, **both, **rotary)
    return rapt.attention(q, *cache, seqlens_k=lengths, causal=True, **both), lengths


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_one_compiled_graph_serves_every_cache(dtype, device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(generate, backend=backend, fullgraph=True, dynamic=True)
    for pages in (25, 33, 75):
        results = []
        for function in (generate, compiled):
            torch.manual_seed(pages)
            arguments = generation_step(device, dtype, pages)
            with torch.compiler.set_stance("default" if pages == 25 else "fail_on_recompile"):
                results.append((*function(*arguments), *(x.float() for x in arguments[3])))
        assert all(map(torch.equal, *results))


@pytest.mark.parametrize("sliced", ["inside", "outside"])
def test_compiled_code_appends_to_slices_of_one_tensor(sliced, device):
    def append(k_cache, v_cache, k, lengths):
        return rapt.append_kv(k_cache, v_cache, k, k, seqlens_k=lengths)

    k, lengths = torch.ones(3, 1, 4, 8, device=device), integers(device, 1, 5, 2)
    expected, cache = (torch.zeros(2, 3, 9, 4, 8, device=device) for _ in range(2))
    append(*expected, k, lengths)
    with torch._inductor.config.patch(force_disable_caches=True):
        if sliced == "inside":
            torch.compile(lambda x, *rest: append(*x, *rest), fullgraph=True, dynamic=True)(
                cache, k, lengths
            )
        else:
            with pytest.warns(UserWarning, match="v_cache is a slice"):
                torch.compile(append, fullgraph=True, dynamic=False)(*cache, k, lengths)
    assert torch.equal(cache, expected)


def test_export_of_a_cache(device):
    class Model(torch.nn.Module):
        def forward(self, *arguments):
            return generate(*arguments)

    results = []
    program = torch.export.export(Model(), generation_step(device, torch.bfloat16, 2))
    for function in (generate, program.module(), program.run_decompositions().module()):
        torch.manual_seed(1)
        arguments = generation_step(device, torch.bfloat16, 2)
        results.append((*function(*arguments), *arguments[3]))
        assert all(map(torch.equal, results[0], results[-1]))


def test_opcheck_of_a_cache(device):
    q, k, v, cache, table, lengths, angles, _ = generation_step(device, torch.bfloat16, 2)
    k_cache, v_cache = cache
    for rotary in ((None,) * 4, (*angles, None, q.transpose(1, 2).contiguous().transpose(1, 2))):
        arguments = (k_cache, v_cache, k, v, lengths, table, None, None, None, *rotary, None)
        torch.library.opcheck(torch.ops.rapt.append_in_place, (*arguments, False, True))
    fp8 = (x.to(torch.float8_e4m3fn) for x in (q, k_cache, v_cache))
    tensors, options = flatten(*fp8, page_table=table, seqlens_k=lengths)
    for return_lse in (False, True):
        arguments, keywords = (
            _ops.FORWARD.spread(tensors, (*options, ())),
            {"return_lse": return_lse},
        )
        torch.library.opcheck(
            _ops.FORWARD.operator, arguments, keywords, test_utils="test_faketensor"
        )


def test_vmap_over_queries_that_share_a_cache(device):
    q, _, _, cache, table, lengths, _, descale = generation_step(device, torch.float8_e4m3fn, 2)

    def attend(q):
        return rapt.attention(q, *cache, page_table=table, seqlens_k=lengths, descale=descale)

    assert torch.equal(
        torch.vmap(attend)(torch.stack([q, -q])), torch.stack([attend(q), attend(-q)])
    )


def test_fp8_gives_the_same_bits_compiled_and_mapped(device):
    x = normal(device, 2, 1, 200, 2, 64).detach().to(torch.float8_e4m3fn)

    def attend(x):
        return rapt.attention(x, x, x)

    assert torch.equal(torch.compile(attend, backend="aot_eager", fullgraph=True)(x), attend(x))
    assert torch.equal(torch.vmap(attend)(x), attend(x))


def test_compiled_autocast_causal_bias_and_dropout(device):
    def model(q, k, bias):
        with torch.autocast(device.type, torch.bfloat16):
            return sdpa(q, k, k, bias, 0.3) - sdpa(q, k, k, bias, 0.3)

    q, k = (normal(device, 1, 2, rows, 64, dtype=torch.float32) for rows in (5, 9))
    results = []
    for function in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        results.append(function(q, k, causal_lower_right(5, 9)))
    assert results[0].any(), "two calls with the same arguments must draw different patterns"
    assert torch.equal(*results)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(strict, device, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = rapt.attention(x, x, x, causal=True, dropout_p=0.2).transpose(1, 2)
            return sdpa(y, y, y)

    shapes = [{1: torch.export.Dim("length", min=3, max=999)}]
    example = normal(device, 2, 20, 2, 64).detach()
    program = torch.export.export(Model(), (example,), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    x = normal(device, 2, 33, 2, 64)
    results = []
    for model in (torch.export.load(tmp_path / "model.pt2").module(), Model()):
        torch.manual_seed(1)
        results.append(with_gradients(model, x))
    assert_near(*results, roundings=32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sdpa_with_dropout(reentrant, device):
    def attend(x):
        return sdpa(x, x, x, dropout_p=0.3)

    results = []
    for function in (attend, lambda x: checkpoint(attend, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x = normal(device, 1, 2, 40, 64)
        function(x).square().sum().backward()
        results.append(x.grad)
    assert_near(*results)


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["plain", "lse", "sdpa"])
def test_checkpointing_with_a_mode_round_one_pass(kind, watched, device):
    """The mode sends one of the two runs through the operator."""

    def attend(x):
        if kind == "sdpa":
            return sdpa(x, x, x)
        if kind == "plain":
            return rapt.attention(x, x, x, causal=True)
        out, lse = rapt.attention(x, x, x, return_lse=True)
        return out * lse.mT[..., None]

    def mode(name):
        return FlopCounterMode(display=False) if name == watched else contextlib.nullcontext()

    x = normal(device, 2, 20, 2, 64)
    with mode("forward"):
        loss = checkpoint(attend, x, use_reentrant=False).square().sum()
    with mode("backward"):
        loss.backward()
    assert_near(x.grad, torch.autograd.grad(attend(x).square().sum(), x))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["joined", "looped", "packed_mask", "sdpa", "merged"])
def test_vmap_over_nothing(kind, compiled, device):
    def attend(q, k, mask):
        if kind == "sdpa":
            return sdpa(*(x.transpose(1, 2) for x in (q, k, k)), mask).transpose(1, 2)
        mask = rapt.pack_mask(mask) if kind == "packed_mask" else mask
        sinks = k[0, 0, :, 0] if kind == "looped" else None
        out, lse = rapt.attention(q, k, k, mask=mask, sinks=sinks, return_lse=True)
        return rapt.merge([out, out], [lse, lse])[0] if kind == "merged" else out

    q, k = normal(device, 0, 3, 5, 2, 64), normal(device, 3, 7, 2, 64)
    mask = normal(device, 0, 3, 1, 5, 7) > 0
    mapped = torch.vmap(attend, (0, None, 0))
    if compiled:
        torch.compiler.reset()
        mapped = torch.compile(mapped, backend="aot_eager", fullgraph=True)
    out = mapped(q, k, mask)
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert_near(torch.autograd.grad(out.sum(), (q, k)), [q, torch.zeros_like(k)], roundings=0)
    per_sample = torch.func.grad(lambda *x: attend(*x).sum(), 1)
    assert torch.vmap(per_sample, (0, None, 0))(q, k, mask).shape == (0, *k.shape)


@pytest.mark.parametrize("route", ["eager", "compiled", "exported", "grad", "vmap", "by_hand"])
def test_alibi_slopes_get_their_gradient(route, device):
    class Model(torch.nn.Module):
        def forward(self, slopes):
            return rapt.attention(q, k, v, alibi_slopes=slopes, causal=True)

    # So few keys that on Hopper fixed slopes would take the short kernels, which save nothing.
    q, k, v = qkv(device, 3, 20)
    slopes = (normal(device, 3, 2, dtype=torch.float32) / 8).detach().requires_grad_()
    dout, wide, model = torch.randn_like(q), widened(slopes), Model()
    out = reference.attention(*widened((q, k, v)), alibi_slopes=wide, causal=True)[0]
    expected = torch.autograd.grad(out, wide, dout.double())

    if route == "compiled":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    elif route == "exported":
        model = torch.export.export(model, (slopes.detach(),)).module()
    if route == "grad":
        found = torch.func.grad(lambda x: (model(x) * dout).sum())(slopes)
    elif route == "vmap":
        found = torch.autograd.grad(torch.vmap(model)(slopes[None]), slopes, dout[None])[0]
    elif route == "by_hand":
        options = dict(alibi_slopes=slopes, causal=True)
        results = rapt.attention(q, k, v, return_lse=True, **options)
        _, _, _, found = rapt.attention_backward(dout, q, k, v, *results, **options)
    else:
        found = torch.autograd.grad(model(slopes), slopes, dout)[0]
    assert found.dtype == slopes.dtype
    assert_near(found.to(q.dtype), expected)


@pytest.mark.parametrize("kind", ["bias", "sinks", "alibi_slopes"])
def test_vmap_equals_a_loop(kind, device):
    queries, (_, k, v) = normal(device, 2, 9, 3, 2, 64), qkv(device, 2, 11)
    mask = normal(device, 2, 1, 9, 11) > -1
    learned = normal(device, 1, 2, 9, 11) if kind == "bias" else normal(device, 2)

    def attend(q, k, v, learned):
        return rapt.attention(q, k, v, mask=mask, **{kind: learned})

    def loop(function):
        return lambda queries, *rest: torch.stack([function(q, *rest) for q in queries.unbind(2)])

    def mapped(function):
        return torch.vmap(function, in_dims=(2, None, None, None))

    arguments = (queries, k, v, learned)
    assert_near(
        with_gradients(mapped(attend), *arguments), with_gradients(loop(attend), *arguments)
    )
    for index in (1, 3):
        per_sample = torch.func.grad(lambda *x: attend(*x).square().sum(), index)
        assert_near(mapped(per_sample)(*arguments), loop(per_sample)(*arguments))


def test_vmap_over_packed_masks(device):
    q, k, v = qkv(device, 1, 20)
    masks = normal(device, 3, 1, 1, 20, 20) > 0
    mapped = torch.vmap(lambda mask: rapt.attention(q, k, v, mask=rapt.pack_mask(mask)))(masks)
    assert_near(mapped, torch.stack([rapt.attention(q, k, v, mask=mask) for mask in masks]))


def test_vmap_obeys_its_randomness_argument(device):
    x = normal(device, 1, 1, 2, 20, 64).expand(2, -1, -1, -1, -1)
    for randomness in ("same", "different"):
        out = torch.vmap(lambda x: sdpa(x, x, x, dropout_p=0.5), randomness=randomness)(x)
        assert torch.equal(out[0], out[1]) == (randomness == "same")


def test_jacobians(device):
    q, k, v = (normal(device, 1, 2, 5, 64) for _ in range(3))

    def of(function, k, v):
        return lambda q: function(q, k, v)[..., :2]

    expected = torch.func.jacrev(of(pytorch_sdpa, *widened((k, v))))(widened(q))
    assert_near(torch.func.jacrev(of(sdpa, k, v))(q), expected)
    assert_near(torch.autograd.functional.jacobian(of(sdpa, k, v), q, vectorize=True), expected)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_second_derivatives(dropout_p, device):
    key = torch.tensor([5], device=device)
    keep = reference.dropout_keep(key, 0.3, range(3), range(2), range(9), 9) if dropout_p else None

    def penalty(function, **options):
        def run(q, k, v, bias, slopes):
            scores = dict(bias=bias, alibi_slopes=slopes / 8, causal=True, dropout_p=dropout_p)
            out, lse = function(q, k, v, **scores, **options)
            loss = out.square().sum() + lse.sum()
            dq, dbias, dslopes = torch.autograd.grad(loss, (q, bias, slopes), create_graph=True)
            return dq * (dbias.sum((0, 1, 2))[:, None, None] + dslopes[:, None]) / 100

        return run

    arguments = (*qkv(device, 3, 9), normal(device, 1, 2, 9, 9), normal(device, 2))
    actual = with_gradients(penalty(rapt.attention, dropout_key=key, return_lse=True), *arguments)
    expected = with_gradients(penalty(reference.attention, keep=keep), *widened(arguments))
    assert_near(actual, expected, roundings=32)


def test_a_second_derivative_is_not_lost_when_the_incoming_gradient_is_constant(device):
    def curvature(function, k, v):
        gradient = torch.func.grad(lambda q: function(q, k, v).sum())
        return torch.func.grad(lambda q: gradient(q).square().sum())

    q, k, v = (normal(device, 1, 2, 5, 64) for _ in range(3))
    expected = curvature(pytorch_sdpa, *widened((k, v)))(widened(q))
    assert_near(curvature(sdpa, k, v)(q), expected, roundings=32)
    (dq,) = torch.autograd.grad(sdpa(q, k, v).sum(), q, create_graph=True)
    assert_near(torch.autograd.grad(dq.square().sum(), q), expected, roundings=32)


def test_derivatives_that_do_not_exist_raise(device):
    q, k, v = (x.detach() for x in qkv(device, 1, 9))
    out, lse = rapt.attention(q, k, v, return_lse=True)
    dq = rapt.attention_backward(out, q.requires_grad_(), k, v, out, lse)[0]
    with pytest.raises(NotImplementedError, match="attention_backward has no derivative"):
        dq.sum().backward()


@pytest.mark.slow
def test_a_graph_can_be_captured_before_anything_is_compiled(gpu, tmp_path):
    script = """
import torch, rapt
q = torch.randn(2, 200, 2, 64, device="cuda", dtype=torch.bfloat16)
lengths = torch.tensor([5, 9], device="cuda")
def step():
    x = q.detach().requires_grad_()
    out = rapt.attention(x, x, x, seqlens_k=lengths, dropout_p=0.2)
    return out.detach(), *torch.autograd.grad(out, x, q)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = step()
lengths.copy_(torch.tensor([200, 1]))
torch.manual_seed(1)
graph.replay()
torch.manual_seed(1)
torch.testing.assert_close(captured, step(), atol=0.05, rtol=0.02)
rapt.check_errors()
lengths.fill_(201)
graph.replay()
try:
    rapt.check_errors()
except ValueError:
    print("reported")
"""
    assert python("-c", script, env={"RAPT_CACHE_DIR": str(tmp_path)}).strip() == "reported"
