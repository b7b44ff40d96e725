"""The norms with a residual, a scale and a shift, or another type for the output."""

from functools import partial

import pytest
import torch
from row_cases import LAYOUTS, assert_same_bits, check_norm, randn, run_norm

import rapt
from rapt import reference

HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


def random_inputs(shape, device, samples=1, **types):
    """A tensor for each name in `types`. The first `samples` axes are those of scale and shift."""
    modulation = (*shape[:samples], *[1] * (len(shape) - 1 - samples), shape[-1])
    shapes = dict(weight=shape[-1:], bias=shape[-1:], scale=modulation, shift=modulation)
    return {n: randn(*shapes.get(n, shape), device=device, dtype=t) for n, t in types.items()}


def every_input(shape, device, x=BRAIN, samples=1):
    others = dict(weight=FULL, bias=FULL, residual=FULL, scale=x, shift=x)
    return random_inputs(shape, device, samples, x=x, **others)


# On a GPU: lanes of a warp with rows that are not aligned, a CTA, a cluster, and two passes.
@pytest.mark.parametrize("shape", [(3, 701, 77), (5, 45, 1536), (2, 7, 20000), (2, 3, 200001)])
def test_everything_at_once(device, shape):
    check_norm(**every_input(shape, device))


@pytest.mark.parametrize(
    ("shape", "types", "options"),
    [
        ((700, 4096), dict(x=BRAIN, weight=BRAIN, residual=BRAIN), dict(centred=False)),
        ((700, 99), dict(x=HALF, weight=HALF, bias=HALF, residual=HALF), {}),
        ((300, 768), dict(x=BRAIN, weight=FULL, bias=FULL), dict(out_dtype=FULL)),
        ((300, 96), dict(x=FULL, residual=HALF), dict(out_dtype=HALF)),
        ((300, 9, 192), dict(x=BRAIN, scale=FULL, shift=FULL), {}),
        ((4, 50, 72), dict(x=FULL, weight=FULL, shift=HALF), dict(centred=False)),
    ],
)
def test_each_keyword_and_type(device, shape, types, options):
    check_norm(**random_inputs(shape, device, **types), **options)


@pytest.mark.parametrize("samples", [0, 1, 2, 3])
def test_a_sample_is_any_leading_axes(device, samples):
    check_norm(**every_input((3, 2, 11, 77), device, samples=samples))


def test_a_sum_whose_squares_overflow(device):
    inputs = every_input((3, 9, 77), device)
    inputs["residual"][1] *= 1e30
    check_norm(**inputs)


@pytest.mark.parametrize("layout", ["offset", "permuted"])
def test_a_view_equals_its_contiguous_copy(device, layout):
    inputs = every_input((4, 3, 5, 77), device, samples=2)
    dy, dsum = torch.randn_like(inputs["x"]), torch.randn_like(inputs["residual"])
    views = {name: LAYOUTS[layout](t) if t.dim() > 1 else t for name, t in inputs.items()}
    results = run_norm(views, LAYOUTS[layout](dy), dsum=LAYOUTS[layout](dsum))
    assert_same_bits(results, run_norm(inputs, dy, dsum=dsum))


@pytest.mark.parametrize("shape", [(0, 5, 77), (3, 0, 77), (3, 5, 0)])
def test_empty_tensors(device, shape):
    inputs = every_input(shape, device)
    results = run_norm(inputs, inputs["x"], dsum=inputs["residual"])
    for name, given in inputs.items():
        assert torch.equal(results[f"d{name}"], torch.zeros_like(given))


def fused(x, **others):
    return rapt.layer_norm(x, x.shape[-1], **others)


plain = partial(reference.fused_norm, eps=1e-5, centred=True)


def learned_inputs(device, shape=(3, 4, 12)):
    return {name: t.requires_grad_() for name, t in every_input(shape, device, FULL).items()}


def with_gradients(function, inputs, used=(0, 1), **options):
    results = function(**inputs)
    loss = sum(results[i].sin().sum() for i in used)
    learned = [t for t in inputs.values() if t.requires_grad]
    return *results, *torch.autograd.grad(loss, learned, allow_unused=True, **options)


@pytest.mark.parametrize("used", [(0,), (1,)])
def test_one_result_alone_is_used(device, used):
    inputs = learned_inputs(device)
    results = [with_gradients(function, inputs, used) for function in (fused, plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("learned", ["residual", "scale"])
def test_one_gradient_alone(device, learned):
    inputs = every_input((3, 4, 12), device, FULL)
    inputs[learned].requires_grad_()
    results = [with_gradients(function, inputs, (0,)) for function in (fused, plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_several_normalised_axes(device):
    inputs = learned_inputs(device)
    grids = {name: t.unflatten(-1, (3, 4)) for name, t in inputs.items()}
    results = rapt.layer_norm(grids.pop("x"), (3, 4), **grids)
    assert all(map(torch.equal, (t.flatten(-2) for t in results), fused(**inputs)))


def test_second_derivatives_and_transforms(device):
    inputs = learned_inputs(device)

    def second(function):
        gradients = with_gradients(function, inputs, create_graph=True)[2:]
        return torch.autograd.grad(sum(g.mean().square() for g in gradients), [*inputs.values()])

    def tangents(function):
        return torch.func.jvp(lambda named: function(**named), (inputs,), (inputs,))

    for derivative in (second, tangents):
        torch.testing.assert_close(derivative(fused), derivative(plain), rtol=1e-4, atol=1e-4)


def test_the_operator_agrees_with_its_schema_and_fake(device):
    inputs = [t.requires_grad_() for t in every_input((3, 4, 77), device).values()]
    torch.library.opcheck(torch.ops.rapt.fused_norm_forward, (*inputs, True, 1e-5, None))


def test_one_whole_graph_serves_every_size_under_autocast(device):
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((3, 10, 77), (5, 7, 1536)):
            inputs = {n: t.requires_grad_() for n, t in every_input(shape, device).items()}
            with torch.autocast(device.type, BRAIN):
                results = with_gradients(compiled, inputs)
            torch.testing.assert_close(results, with_gradients(fused, inputs), rtol=0, atol=0)


def test_a_captured_graph_follows_new_values(gpu):
    inputs = learned_inputs(gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(fused, inputs)
    fresh = {name: t.detach().normal_().requires_grad_() for name, t in inputs.items()}
    graph.replay()
    torch.testing.assert_close(captured, with_gradients(fused, fresh), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"residual": 1.0}, TypeError, "residual must be a tensor"),
        ({"residual": torch.zeros(2, 1, 3)}, ValueError, r"residual has shape \(2, 1, 3\)"),
        ({"residual": torch.zeros(2, 2, 3).half()}, TypeError, "residual has dtype float16"),
        ({"scale": torch.zeros(2, 3)}, ValueError, r"scale has shape \(2, 3\), .* \(B, 1, width\)"),
        ({"shift": torch.zeros(1, 2, 3)}, ValueError, r"shift has shape \(1, 2, 3\), .* sample"),
        ({"scale": torch.zeros(2, 1, 3), "shift": torch.zeros(1, 1, 3)}, ValueError, "shift has"),
        ({"out_dtype": torch.float64}, TypeError, "out_dtype must be torch.float16"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype must be torch.float16"),
    ],
)
def test_a_slip_names_its_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        rapt.rms_norm(torch.zeros(2, 2, 3, dtype=BRAIN), 3, **arguments)
