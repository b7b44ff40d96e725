"""`rotary` and `cross_entropy` under the compiler, transforms, autocast and CUDA graphs."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rapt
from rapt import reference


def model(module, x, weight, cos, sin, positions):
    x = module.rotary(x, cos, sin, positions=positions, norm_weight=weight)
    x = module.rotary(x, cos, sin, interleaved=True)
    target = (positions - 1).repeat_interleave(x.shape[-2])
    options = {"ignore_index": -1, "label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01}
    return module.cross_entropy(x.flatten(0, 1), target, weight.detach().abs(), **options)


fused, plain = partial(model, rapt), partial(model, reference)


def inputs_of(tokens, device, learns_tables=False):
    x, weight = (torch.randn(s, device=device, requires_grad=True) for s in ((tokens, 3, 16), 16))
    cos, sin = (torch.randn(12, 8, device=device, requires_grad=learns_tables) for _ in range(2))
    return x, weight, cos, sin, torch.arange(tokens, device=device).flip(0)


def with_gradients(function, inputs, **options):
    loss = function(*inputs)
    return loss, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad], **options)


def test_operators_agree_with_their_schemas_and_fakes(device):
    x, weight, cos, sin, positions = inputs_of(5, device)
    ops, checks = torch.ops.rapt, ("test_schema", "test_autograd_registration", "test_faketensor")
    check = partial(torch.library.opcheck, test_utils=checks)
    check(ops.rotary_forward, (x, cos, sin, positions, weight, False, None))
    x, weight = x.detach(), weight.detach()
    check(ops.rotary_backward, (x, cos, sin, positions, weight, x, False, None, True))
    check(ops.rotary_backward, (x, cos, sin, None, None, x, True, None, False))
    for reduction in (0, 2):
        options = (reduction, -1, 0.1, 4.0, 0.0)
        check(ops.cross_entropy_forward, (x[:, 0].contiguous(), positions, weight, *options))


@pytest.mark.parametrize("learns_tables", [False, True])
def test_one_whole_graph_serves_every_size(device, learns_tables):
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 7):
            inputs = inputs_of(tokens, device, learns_tables)
            results = with_gradients(compiled, inputs)
            torch.testing.assert_close(results, with_gradients(plain, inputs))


@pytest.mark.parametrize("learns_tables", [False, True])
def test_first_and_second_derivatives(device, learns_tables):
    inputs = inputs_of(4, device, learns_tables)
    torch.testing.assert_close(with_gradients(fused, inputs), with_gradients(plain, inputs))

    def second(function):
        gradients = with_gradients(function, inputs, create_graph=True)[1:]
        return with_gradients(lambda *_: sum(g.square().sum() for g in gradients), inputs)

    torch.testing.assert_close(second(fused), second(plain))


def test_function_transforms(device):
    x, *others = inputs_of(4, device)
    for transform in (torch.func.grad, torch.func.jacfwd):
        expected = transform(plain)(x, *others).float()
        torch.testing.assert_close(transform(fused)(x, *others), expected)
    mapped = torch.vmap(lambda x: fused(x, *others))(torch.stack([x, -x]))
    torch.testing.assert_close(mapped, torch.stack([plain(x, *others), plain(-x, *others)]))


def test_autocast_and_checkpointing_change_nothing(device):
    inputs = inputs_of(4, device)
    with torch.autocast(device.type, torch.bfloat16):
        results = with_gradients(partial(checkpoint, fused, use_reentrant=False), inputs)
    torch.testing.assert_close(results, with_gradients(fused, inputs), rtol=0, atol=0)


def test_a_captured_graph_follows_new_values(gpu):
    inputs = inputs_of(9, gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(fused, inputs)
    inputs[0].detach().normal_()
    inputs[-1].random_(12)
    graph.replay()
    fresh = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    torch.testing.assert_close(captured, with_gradients(fused, fresh), rtol=0, atol=0)
