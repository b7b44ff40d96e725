"""The kernels of `merge`, against float64 and, on a GPU, against the CPU."""

import math

import pytest
import torch
from cases import BF16, FP16, FP32, require, require_same
from torch.autograd import forward_ad

import rapt
from rapt import _merge, accuracy

FP64 = torch.float64
LOWEST = torch.finfo(FP32).min


def partials(device, shape=(2, 37, 3, 64), dtypes=(BF16, BF16), layout="bshd"):
    """The outputs and then the LSEs, in one list."""
    heads_first = layout == "bhsd" and len(shape) > 3
    rows = shape[:-1] if heads_first else (*shape[:-3], shape[-2], shape[-3])
    outs = [torch.randn(shape).to(device, dtype) for dtype in dtypes]
    return outs + [3 * torch.randn(rows).to(device) for _ in dtypes]


def halves(tensors):
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]


def plain(outs, lses, layout="bshd"):
    lses = torch.stack(lses)
    weights = lses.softmax(0)
    weights = weights if layout == "bhsd" and outs[0].dim() > 3 else weights.mT
    return (torch.stack(outs) * weights[..., None]).sum(0), lses.logsumexp(0)


def run(function, tensors, cotangents, layout="bshd"):
    """The two results and every gradient, by name."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    results = function(*halves(tensors), layout=layout)
    cotangents = [x.to(result) for x, result in zip(cotangents, results, strict=True)]
    gradients = torch.autograd.grad(results, tensors, cotangents)
    named = {f"gradient {i}": x for i, x in enumerate(gradients)}
    return named | dict(out=results[0].detach(), merged_lse=results[1].detach())


def cancelled(tensors, cotangents, layout):
    """The gradient of an LSE is a difference. These are its sums over absolute values, by name."""
    outs, lses = (torch.stack([x.double() for x in half]) for half in halves(tensors))
    dout, dlse = (x.double().abs() for x in cotangents)
    dots = (outs.abs() * dout).sum(-1)
    dots = dots if layout == "bhsd" and dout.dim() > 3 else dots.mT
    weights = lses.softmax(0)
    sums = weights * (dots + (weights * dots).sum(0) + dlse)
    return {f"gradient {len(outs) + i}": x for i, x in enumerate(sums)}


def require_near(results, expected, sums):
    """Within roundings of the largest value, and the accuracy rule's term for cancellation."""
    bounds = {}
    for name, x in results.items():
        value = expected[name].to(x.device, FP64)
        largest = float(value.abs().max()) if value.numel() else 0
        rounding = (16 if x.dtype == FP32 else 1) * torch.finfo(x.dtype).eps * largest
        bounds[name] = accuracy.Expected(value, rounding + 16 * 2**-24 * sums.get(name, 0))
    require(results, bounds)


def check(tensors, layout="bshd", arrange=lambda x: x):
    cotangents = [arrange(torch.randn_like(x)) for x in (tensors[0], tensors[-1])]
    results = run(rapt.merge, tensors, cotangents, layout)
    assert (results["out"].dtype, results["merged_lse"].dtype) == (tensors[0].dtype, FP32)
    sums = cancelled(tensors, cotangents, layout)
    require_near(results, run(plain, [x.double() for x in tensors], cotangents, layout), sums)
    if tensors[0].is_cuda:
        require_near(results, run(rapt.merge, [x.cpu() for x in tensors], cotangents, layout), sums)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("d", [1, 7, 8, 72, 128, 136, 515, 1024])
def test_head_sizes(d, dtype, device):
    check(partials(device, (2, 37, 3, d), (dtype, dtype)))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(
    "shape",
    [
        (50, 3, 16),
        (1, 1, 1, 16),
        (2, 3, 3, 3),
        (3, 700, 5, 64),
        (2, 3, 5, 4, 8),
        (2, 1, 3, 5, 4, 8),
    ],
    ids=str,
)
def test_shapes(shape, layout, device):
    check(partials(device, shape, layout=layout), layout)


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 2, 0)], ids=str)
def test_no_elements(shape, device):
    check(partials(device, shape))


@pytest.mark.parametrize("d", [20, 64])
@pytest.mark.parametrize("count", [1, 3, 8, 9, 16, 35])
def test_any_number_of_results_of_mixed_types(count, d, device):
    check(partials(device, (2, 37, 3, d), [(FP32, BF16, FP16)[i % 3] for i in range(count)]))


ARRANGEMENTS = dict(
    permuted=lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    transposed=lambda x: x.mT.contiguous().mT,
    padded=lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    unaligned=lambda x: torch.cat([x, x], -1)[..., 1 : x.shape[-1] + 1],
    expanded=lambda x: x[:1, ..., :1].expand(x.shape),
)


@pytest.mark.parametrize("name", ARRANGEMENTS)
@pytest.mark.parametrize("first", [0, 1])
def test_strides(first, name, device):
    arrange, tensors = ARRANGEMENTS[name], partials(device)
    tensors[first::2] = map(arrange, tensors[first::2])
    check(tensors, arrange=arrange if first else lambda x: x)


def test_special_values_are_treated_as_by_the_composite(device):
    values = torch.tensor([-math.inf, math.inf, math.nan, 0, 3, -1e9, -1e9 + 512, 2**17, LOWEST])
    lses = torch.cartesian_prod(values, values, values).T[:, None].to(device).unbind()
    outs = torch.randn(3, len(values) ** 3, 1, 8).to(device).unbind()
    out, lse = rapt.merge(outs, lses)
    expected_out, expected_lse = rapt.merge([x.double() for x in outs], lses)
    torch.testing.assert_close(out, expected_out.float(), equal_nan=True)
    torch.testing.assert_close(lse, expected_lse, equal_nan=True)
    is_known = [rapt.lse_terms(x)[lse.isfinite()][:, 2].isfinite() for x in (lse, expected_lse)]
    assert torch.equal(*is_known)


def test_empty_results_get_no_gradient(device):
    tensors = partials(device)
    tensors[2].fill_(-math.inf)
    tensors[3][0] = -math.inf
    results = run(rapt.merge, tensors, [torch.ones_like(tensors[i]) for i in (0, 2)])
    used = torch.tensor([0, 1]).view(2, 1, 1)
    gradients = {f"gradient {i}": x for i, x in enumerate([0, used[..., None], 0, used])}
    require_same(results, gradients)


@pytest.mark.parametrize("d", [20, 64, 256])
def test_merging_in_place(d, device):
    outs, lses = halves(partials(device, (2, 700, 3, d), (FP32, FP32)))
    terms = [
        rapt.lse_terms(rapt.merge([out], [lse])[1]) for out, lse in zip(outs, lses, strict=True)
    ]
    out, lse = rapt.merge(outs, terms)
    _merge.merge_into(outs[0], terms[0], outs[1], terms[1])
    require_same(dict(out=outs[0], terms=terms[0]), dict(out=out, terms=rapt.lse_terms(lse)))


def test_a_graph_replays_a_merge_of_many_results(gpu):
    tensors = partials(gpu, dtypes=[BF16] * 20)
    rapt.merge(*halves(tensors))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = rapt.merge(*halves(tensors))
    for x in tensors:
        x.normal_()
    graph.replay()
    require_same(dict(out=out), dict(out=rapt.merge(*halves(tensors))[0]))


def test_gradients_of_float64(device):
    tensors = [x.double().requires_grad_() for x in partials(device, (1, 3, 2, 2))]
    assert torch.autograd.gradgradcheck(lambda *x: rapt.merge(*halves(x)), tensors)
    assert torch.autograd.gradcheck(lambda *x: rapt.merge(*halves(x)), tensors)


def penalty(function, tensors):
    out, lse = function(*halves(tensors))
    gradients = torch.autograd.grad(out.square().sum() + lse.sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in gradients), tensors)


def forward_mode(function, tensors):
    with forward_ad.dual_level():
        results = function(*halves([forward_ad.make_dual(x, x.cos()) for x in tensors]))
        return [forward_ad.unpack_dual(x).tangent for x in results]


def batched_gradients(function, tensors):
    out, _ = function(*halves(tensors))
    return torch.autograd.grad(out, tensors, torch.stack([out, out.cos()]), is_grads_batched=True)


def only_the_lse(function, tensors):
    return torch.autograd.grad(function(*halves(tensors))[1].square().sum(), halves(tensors)[1])


def compiled_per_sample(function, tensors):
    per_sample = torch.vmap(torch.func.grad(lambda x: function(*halves(x))[0].square().sum()))
    compiled = torch.compile(per_sample, backend="aot_eager", fullgraph=True)
    return compiled([x.detach() for x in tensors])


@pytest.mark.parametrize(
    "derive", [penalty, forward_mode, batched_gradients, only_the_lse, compiled_per_sample]
)
def test_other_derivatives(derive, device):
    tensors = [x.requires_grad_() for x in partials(device, (2, 5, 3, 8), (FP32, FP32))]
    expected = [x.float() for x in derive(plain, [x.double() for x in tensors])]
    torch.testing.assert_close(list(derive(rapt.merge, tensors)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_opcheck(layout, device):
    tensors = [x.requires_grad_() for x in partials(device, (2, 5, 3, 8), (FP32, BF16), layout)]
    torch.library.opcheck(torch.ops.rapt.merge_forward.default, (tensors, layout == "bhsd", False))


@pytest.mark.parametrize("dtype", [FP32, FP64], ids=str)
@pytest.mark.parametrize(("index", "name"), [(1, r"outs\[1\]"), (3, r"lses\[1\]")])
def test_a_wrong_shape_is_named(index, name, dtype, device):
    tensors = partials(device, dtypes=(dtype, dtype))
    tensors[index] = tensors[index][:1]
    with pytest.raises(ValueError, match=name):
        rapt.merge(*halves(tensors))
