"""Attention's weights under compilers and transforms, and in the libraries that return them."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_near,
    check_left_to_pytorch,
    check_routed,
    counting_calls,
    dtype_for,
    integers,
    normal,
    widened,
    with_gradients,
)
from torch import nn

import rapt
from rapt import _weights, reference
from rapt.compat import flash_attn
from rapt.compat.flash_attn.flash_attn_interface import _get_block_size_n

CPU = torch.device("cpu")


def plain_weights(q, k, **options):
    return reference.attention(q, k, k, weights="heads", **options)[0]


@pytest.mark.parametrize(
    "options",
    [dict(causal=True), dict(softcap=3.0, dropout_p=0.3, dropout_key=torch.tensor([5]))],
    ids=["by_gemms", "by_formula"],
)
def test_it_compiles_with_its_gradients(options):
    def weights(q, k):
        return rapt.attention_weights(q, k, average_heads=True, **options)

    q, k = normal(CPU, 2, 9, 2, 16), normal(CPU, 2, 11, 1, 16)
    compiled = torch.compile(weights, backend="aot_eager", fullgraph=True)
    assert_near(with_gradients(compiled, q, k), with_gradients(weights, q, k))


def test_transforms_and_second_derivatives():
    def results(weights, q, k):
        def loss(q, k):
            return weights(q, k, causal=True).square().sum()

        mapped = torch.vmap(torch.func.grad(loss), (0, None))(q[:, None], k[:1])
        (dq,) = torch.autograd.grad(loss(q, k), q, create_graph=True)
        return mapped, torch.autograd.grad(dq.square().sum(), (q, k))

    inputs = normal(CPU, 2, 9, 2, 16), normal(CPU, 2, 11, 2, 16)
    assert_near(results(rapt.attention_weights, *inputs), results(plain_weights, *widened(inputs)))


# nn.MultiheadAttention.


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr("rapt._multi_head.LEAST_BYTES", 0)


def module_on(device, **options):
    return nn.MultiheadAttention(128, 2, device=device, dtype=dtype_for(device), **options)


def step(module, *inputs, **options):
    """The results, their strides, and the gradients of a loss that uses both."""
    results = module(*inputs, **options)
    loss = sum((x * torch.arange(x.shape[-1], device=x.device).sin()).sum() for x in results)
    leaves = [*inputs, *module.parameters(), *options.values()]
    leaves = [x for x in leaves if getattr(x, "requires_grad", False)]
    strides = torch.tensor([float(x.is_contiguous()) for x in results])
    return results, strides, torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize(
    "kind",
    ["default", "batch_first", "cross", "separate", "unbatched", "added_keys", "masks", "learned"],
)
def test_the_module_returns_the_same(kind, device):
    layers = dict(
        batch_first=dict(batch_first=True, bias=False),
        separate=dict(kdim=24, vdim=40),
        added_keys=dict(add_bias_kv=True, add_zero_attn=True),
    )
    module = module_on(device, **layers.get(kind, {}))
    x, memory = normal(device, 9, 3, 128), normal(device, 7, 3, 128)
    inputs, options = (x, x, x), {}
    if kind == "cross":
        inputs, options = (x, memory, memory), dict(average_attn_weights=False)
    elif kind == "separate":
        inputs = (x, normal(device, 7, 3, 24), normal(device, 7, 3, 40))
    elif kind == "unbatched":
        inputs = tuple(normal(device, 9, 128) for _ in range(3))
    elif kind in ("added_keys", "masks"):
        options = dict(
            key_padding_mask=torch.arange(9, device=device) >= integers(device, 9, 4, 1)[:, None],
            attn_mask=torch.ones(9, 9, dtype=torch.bool, device=device).triu(1),
            is_causal=True,
        )
    elif kind == "learned":
        options = dict(attn_mask=normal(device, 6, 9, 9), key_padding_mask=normal(device, 3, 9))
    check_routed(lambda: step(module, *inputs, **options))


@pytest.mark.parametrize("masks", ["none", "padding", "both"])
def test_the_fast_path_returns_the_same(masks, device):
    module, x = module_on(device, batch_first=True).eval(), normal(device, 2, 9, 128)
    padding = torch.arange(9, device=device) >= integers(device, 9, 4)[:, None]
    options = dict(key_padding_mask=None if masks == "none" else padding)
    if masks == "both":
        future = torch.ones(9, 9, dtype=torch.bool, device=device).triu(1)
        options |= dict(attn_mask=future, average_attn_weights=False)
    with torch.no_grad():
        check_routed(lambda: module(x, x, x, **options))


@pytest.mark.parametrize("training", [False, True], ids=["fast_path", "training"])
def test_a_small_call_on_a_gpu_stays_with_pytorch(training, gpu, monkeypatch):
    module, x = module_on(gpu, batch_first=True).train(training), normal(gpu, 3, 9, 128)
    scores_bytes = 3 * 2 * 9 * 9 * x.element_size()
    for least, routed in ((scores_bytes + 1, 0), (scores_bytes, 1)):
        monkeypatch.setattr("rapt._multi_head.LEAST_BYTES", least)
        with torch.set_grad_enabled(training), rapt.enable(), counting_calls() as calls:
            module(x, x, x)
        assert len(calls) == routed


def test_a_default_device_is_no_obstacle():
    module, x = module_on(CPU), normal(CPU, 9, 2, 128)
    with CPU:
        check_routed(lambda: module(x, x, x))


def test_the_types_under_autocast(device):
    module, x = module_on(device).float(), normal(device, 9, 2, 128, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        expected = step(module, x, x, x)
        with rapt.enable(), counting_calls() as calls:
            actual = step(module, x, x, x)
    assert len(calls) == 1
    assert [y.dtype for y in actual[0]] == [y.dtype for y in expected[0]]
    assert_near([y.bfloat16() for y in (*actual[0], *actual[2])], [*expected[0], *expected[2]])


def test_the_weights_have_the_dropout_of_the_output(device):
    module, x = module_on(device, dropout=0.5, batch_first=True), normal(device, 2, 9, 128)
    with rapt.enable():
        out, weights = module(x, x, x, average_attn_weights=False)
    assert 0.3 < (weights == 0).float().mean() < 0.7
    v = F.linear(x, module.in_proj_weight[256:], module.in_proj_bias[256:]).unflatten(2, (2, 64))
    assert_near(out, module.out_proj((weights @ v.transpose(1, 2)).transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("compiled", [False, True])
def test_unused_weights_cost_backward_nothing(compiled, monkeypatch):
    module, x = module_on(CPU), normal(CPU, 9, 2, 128)
    padding = torch.arange(9) >= torch.tensor([[9], [4]])

    def run(x):
        out, weights = module(x, x, x, padding)
        return out, weights.detach()

    def train():
        out, weights = (
            torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
        )(x)
        return out, weights, torch.autograd.grad(out.square().sum(), x)

    monkeypatch.delattr(_weights, "_gradients_by_gemms")
    check_routed(train)


def test_the_mask_may_be_edited_before_backward():
    module, x, mask = module_on(CPU), normal(CPU, 9, 2, 128), torch.randn(9, 9)

    def train():
        own = mask.clone()
        out, weights = module(x, x, x, attn_mask=own)
        own.zero_()
        return torch.autograd.grad(out.sum() + weights.mul_(2).square().sum(), x)

    check_routed(train)


def test_what_is_left_to_pytorch():
    module, x = module_on(CPU), normal(CPU, 9, 2, 128)
    projections = (
        module.in_proj_weight,
        None,
        None,
        None,
        False,
        0.0,
        module.out_proj.weight,
        None,
    )
    keys = torch.randn(4, 9, 64)
    check_left_to_pytorch(
        lambda: F.multi_head_attention_forward(x, x, x, 128, 2, *projections, static_k=keys),
        "static_k",
    )
    check_left_to_pytorch(lambda: torch.vmap(lambda y: module(y, y, y))(x), "function transform")
    with rapt.enable(), pytest.raises(RuntimeError, match="shape of the 2D attn_mask"):
        module(x, x, x, attn_mask=torch.zeros(1, 9))


# FlashAttention.


@pytest.mark.parametrize("varlen", [False, True])
def test_s_dmask_decodes_as_in_the_tests_of_flash_attention(varlen, device):
    q, k, v = (normal(device, 2, length, 2, 64) for length in (70, 140, 140))
    options = dict(dropout_p=0.25, causal=True, return_attn_probs=True)
    if varlen:
        lengths = (integers(device, 0, 70, 140), integers(device, 0, 140, 280), 70, 140)
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        out, _, s_dmask = flash_attn.flash_attn_varlen_func(*tokens, *lengths, **options)
    else:
        out, _, s_dmask = flash_attn.flash_attn_func(q, k, v, **options)
    assert (s_dmask.shape, s_dmask.dtype) == ((2, 2, 128, 256), q.dtype)
    s_dmask = s_dmask[..., :70, :140]
    expected = reference.attention(
        *widened((q, k, v)), causal=True, dropout_p=0.25, keep=s_dmask >= 0
    )
    assert_near(out.view(q.shape), expected[0])

    # Each block of keys is relative to the greatest score from that block on.
    assert _get_block_size_n(device, 64, True, True) >= 140
    probabilities = plain_weights(*widened((q, k)), causal=True)
    assert_near(s_dmask.abs(), probabilities / probabilities.amax(-1, keepdim=True))
    assert math.isclose((s_dmask < 0).sum() / (s_dmask != 0).sum(), 0.25, abs_tol=0.02)
