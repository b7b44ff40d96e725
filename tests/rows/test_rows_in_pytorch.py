"""Softmax and the norms under the compiler, function transforms, autocast and CUDA graphs."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rapt


def fused(x, weight, bias):
    x = rapt.rms_norm(rapt.layer_norm(x, x.shape[-1:], weight, bias), x.shape[-1:], weight)
    return rapt.softmax(x, weight.detach() > -1, scale=0.5)


def plain(x, weight, bias):
    x = functional.layer_norm(x, x.shape[-1:], weight, bias)
    x = functional.rms_norm(x, x.shape[-1:], weight)
    return (x * 0.5).masked_fill(weight <= -1, -torch.inf).softmax(-1)


def inputs_of(rows, width, device):
    shapes = ((rows, width), (width,), (width,))
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs, **options):
    y = function(*inputs)
    return y, *torch.autograd.grad(y.square().sum(), inputs, **options)


def test_operators_agree_with_their_schemas_and_fakes(device):
    x, weight, bias = inputs_of(5, 12, device)
    torch.library.opcheck(torch.ops.rapt.softmax_forward, (x.mT, None, 0.5, True))
    torch.library.opcheck(torch.ops.rapt.norm_forward, (x, weight, bias, True, 1e-5))
    torch.library.opcheck(torch.ops.rapt.norm_forward, (x, None, None, False, 1e-5))


def test_one_whole_graph_serves_every_size(device):
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, width in ((100, 24), (129, 77), (300, 128)):
            inputs = inputs_of(rows, width, device)
            results = with_gradients(compiled, inputs)
            torch.testing.assert_close(results, with_gradients(fused, inputs), rtol=0, atol=0)


def test_second_derivatives(device):
    inputs = inputs_of(4, 10, device)

    def second(function):
        gradients = with_gradients(function, inputs, create_graph=True)[1:]
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), inputs)

    torch.testing.assert_close(second(fused), second(plain))


@pytest.mark.parametrize(
    "transform",
    [torch.func.jacrev, torch.func.jacfwd, lambda f: torch.vmap(f, (0, None, None))],
    ids=["reverse", "forward", "vmap"],
)
def test_function_transforms(device, transform):
    inputs = inputs_of(4, 10, device)
    torch.testing.assert_close(transform(fused)(*inputs), transform(plain)(*inputs))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rows", [0, 3])
def test_vmap_over_few_rows_or_none(device, rows, compiled):
    inputs = inputs_of(rows, 10, device)
    mapped = torch.vmap(fused, (0, None, None))
    if compiled:
        mapped = torch.compile(mapped, fullgraph=True, dynamic=False, backend="aot_eager")
    torch.testing.assert_close(with_gradients(mapped, inputs), with_gradients(plain, inputs))


def test_checkpointing_with_a_mode_round_forward(device):
    def watched(*inputs):
        with FlopCounterMode(display=False):
            return checkpoint(fused, *inputs, use_reentrant=False)

    inputs = inputs_of(4, 10, device)
    torch.testing.assert_close(with_gradients(watched, inputs), with_gradients(plain, inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(device, dtype):
    x, weight, bias = inputs_of(4, 10, device)
    with torch.autocast(device.type, torch.bfloat16):
        y = fused(x.to(dtype), weight, bias)
    torch.testing.assert_close(y, fused(x.to(dtype), weight, bias), rtol=0, atol=0)


@pytest.mark.parametrize("width", [100, 65536])
def test_a_captured_graph_follows_new_values(gpu, width):
    inputs = inputs_of(20, width, gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(fused, inputs)
    inputs[0].detach().normal_()
    graph.replay()
    fresh = [t.detach().requires_grad_() for t in inputs]
    torch.testing.assert_close(captured, with_gradients(fused, fresh), rtol=0, atol=0)
