"""`key_indices` and `value_dim` under compilation, export and function transforms."""

import pytest
import torch
from support import assert_near, normal, with_gradients
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

import rapt
from rapt import _ops, reference
from rapt._attention import flatten


def inputs(device, *batch, length=20, dtype=torch.float32):
    q, k = (normal(device, *batch, length, heads, 24, dtype=dtype) for heads in (4, 1))
    return q, k, torch.randint(-1, length // 2, (*batch, length, 1, 5), device=device)


def latent(q, k, lists):
    return rapt.attention(q, k, value_dim=16, key_indices=lists, index_block=2)


def formula(q, k, lists):
    return reference.attention(q, k, value_dim=16, key_indices=lists, index_block=2)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_opcheck():
    q, k, lists = inputs("cpu", 2)
    tensors, options = flatten(q, k, None, value_dim=16, key_indices=lists)
    options = (*options, _ops.needed_gradients(tensors))
    tensors = [None if x is None else x.detach() for x in tensors]
    out, lse, saved, *_ = _ops.FORWARD.call_operator(tensors, options)
    tensors += (out, lse, saved, torch.randn_like(out), None, None)
    checks = ("test_schema", "test_faketensor")
    arguments = _ops.BACKWARD.spread(tensors, options)
    torch.library.opcheck(_ops.BACKWARD.operator, arguments, test_utils=checks)


def test_one_compiled_graph_serves_every_length(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(latent, backend=backend, fullgraph=True, dynamic=True)
    for length in (20, 70):
        arguments = inputs(device, 3, length=length)
        with torch.compiler.set_stance("default" if length == 20 else "fail_on_recompile"):
            actual = with_gradients(compiled, *arguments)
        assert_near(actual, with_gradients(formula, *arguments), roundings=32)


def test_export():
    class Model(torch.nn.Module):
        forward = staticmethod(latent)

    exported = torch.export.export(Model(), inputs("cpu", 2)).module()
    arguments = inputs("cpu", 2)
    assert_close(with_gradients(exported, *arguments), with_gradients(formula, *arguments))


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, None, 0)], ids=str)
def test_gradients_for_each_sample(axes, device):
    def gradients(function):
        return grad(lambda *x: function(*x).sin().sum(), (0, 1))

    stacks = [x.detach() for x in inputs(device, 3, 2)]
    given = [x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)]
    samples = ([x[i * (axis == 0)] for x, axis in zip(stacks, axes, strict=True)] for i in range(3))
    expected = zip(*(gradients(formula)(*x) for x in samples), strict=True)
    assert_close(vmap(gradients(latent), axes)(*given), tuple(map(torch.stack, expected)))


def test_forward_mode_alone_and_with_reverse_mode(device):
    q, k, lists = (x.detach() for x in inputs(device, 2))
    tangents = torch.randn_like(q), torch.randn_like(k)

    def derivatives(function):
        def loss(q, k):
            return function(q, k, lists).sin().sum()

        with forward_ad.dual_level():
            out = function(q, forward_ad.make_dual(k, tangents[1]), lists)
            dual = forward_ad.unpack_dual(out).tangent
        over_reverse = jvp(grad(loss, (0, 1)), (q, k), tangents)[1]
        under_reverse = grad(lambda *x: jvp(loss, x, tangents)[1], (0, 1))(q, k)
        return dual, over_reverse, under_reverse

    assert_close(derivatives(latent), derivatives(formula))


def test_autocast_keeps_one_tensor_for_keys_and_values(device):
    q, k, lists = inputs(device, 2)
    with torch.autocast(device.type, torch.bfloat16):
        out = rapt.attention(q, k, k, value_dim=16, key_indices=lists, index_block=2)
    assert torch.equal(out, latent(q.bfloat16(), k.bfloat16(), lists))
