"""Tensors whose memory does not hold their values, or is not theirs alone."""

import contextlib

import pytest
import torch
import torch._inductor.config
from support import assert_near, integers, normal
from torch.utils.flop_counter import FlopCounterMode

import rapt
from rapt.compat.apex import layer_norm as apex


def attention(q, k, v, bias, second_bias, sinks, slopes, key, lengths, offsets):
    scores = dict(bias=(bias, second_bias), sinks=sinks, alibi_slopes=slopes, q_offset=offsets)
    dropout = dict(dropout_p=0.2, dropout_key=key)
    return rapt.attention(q, k, v, seqlens_k=lengths, return_lse=True, **scores, **dropout)


def block_backward(dout, q, k, v, out, lse, dlse):
    return rapt.attention_backward(dout, q, k, v, out, lse, dlse=dlse)


def sdpa(q, k, v, bias):
    return (rapt.scaled_dot_product_attention(q, k, v, bias),)


def append(k, v, q, cos, sin, lengths):
    caches = [k.new_zeros(2, 9, 2, 64) for _ in range(2)]
    rotary = dict(rotary_cos=cos, rotary_sin=sin, q=q)
    lengths, q = rapt.append_kv(*caches, k, v, seqlens_k=lengths, **rotary)
    return lengths.float(), q, *caches


def rows(x, y, weight, bias):
    norms = rapt.layer_norm(y, 8, weight, bias), rapt.rms_norm(y, 8, weight)
    return rapt.softmax(x), *norms


def apex_norm(x, weight, bias):
    return apex.ln_fwd(x, weight, bias, 1e-5)


def inputs_of(function, device):
    def floats(*shapes, learned=True):
        return [normal(device, *shape).requires_grad_(learned) for shape in shapes]

    tokens, lengths = (2, 5, 2, 64), integers(device, 4, 3)
    if function is attention:
        learned = floats(*[tokens] * 3, (1, 2, 5, 5), (2, 1, 1, 5), (2,), (2,))
        return [*learned, torch.tensor([7], device=device), lengths, integers(device, 1, 2)]
    if function is block_backward:
        lses = torch.rand(2, 2, 2, 5, device=device) + 5
        return [*floats(*[tokens] * 5, learned=False), *lses]
    if function is sdpa:
        return floats(*[tokens] * 3, (2, 5, 2, 2))
    if function is append:
        return [*floats(*[tokens] * 3, (9, 4), (9, 4), learned=False), lengths]
    if function is rows:
        return floats((3, 8), (3, 8), (8,), (8,))
    return floats((3, 8), (8,), (8,), learned=False)


def negated(x):
    """The same values, over memory that holds their opposites."""
    return torch._neg_view(-x)


def results(function, inputs, leaves, seed=torch.clone):
    outputs = function(*inputs)
    if not leaves:
        return outputs
    seeds = [seed(torch.arange(y.numel()).sin().view(y.shape).to(y)) for y in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, seeds)


every_function = pytest.mark.parametrize(
    "function", [attention, block_backward, sdpa, append, rows, apex_norm]
)


@every_function
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, "watched"])
def test_a_negated_view_keeps_its_sign(function, mode, device):
    inputs = inputs_of(function, device)
    leaves = [x for x in inputs if x.requires_grad and mode is not torch.inference_mode]
    expected = results(function, inputs, leaves)
    with FlopCounterMode(display=False) if mode == "watched" else mode():
        for slot, x in enumerate(inputs):
            changed = [*inputs[:slot], negated(x), *inputs[slot + 1 :]]
            assert_near(results(function, changed, leaves), expected)
        assert_near(results(function, inputs, leaves, seed=negated), expected)


@pytest.mark.parametrize("function", [attention, append, rows])
def test_negated_views_in_compiled_code(function, device):
    inputs = inputs_of(function, device)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_near(compiled(*map(negated, inputs)), function(*inputs))


def test_a_negated_input_of_inductor(device):
    x = normal(device, 1, 5, 2, 64).detach()

    def model(x):
        return rapt.attention(x, x, x), rapt.softmax(x)

    with torch._inductor.config.patch(force_disable_caches=True):
        assert_near(torch.compile(model, fullgraph=True)(negated(x)), model(x))


@every_function
def test_a_zero_tensor_has_no_memory(function, device):
    inputs = [x.detach() for x in inputs_of(function, device)]
    for slot, x in enumerate(inputs):
        found = [
            function(
                *inputs[:slot], make(x.shape, dtype=x.dtype, device=device), *inputs[slot + 1 :]
            )
            for make in (torch._efficientzerotensor, torch.zeros)
        ]
        assert_near(*found)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_cache_must_hold_its_values(mode, device):
    with mode():
        k, cache = torch.ones(1, 1, 2, 8, device=device), torch.zeros(1, 3, 2, 8, device=device)
        lengths = integers(device, 1)
        with pytest.raises(ValueError, match="v_cache is a lazily negated view"):
            rapt.append_kv(cache, negated(cache), k, k, seqlens_k=lengths)
        zeros = torch._efficientzerotensor(cache.shape, device=device)
        with pytest.raises(RuntimeError, match="ZeroTensors are immutable"):
            rapt.append_kv(zeros, cache, k, k, seqlens_k=lengths)
    assert not cache.any()


def test_appending_to_a_lazy_clone_leaves_the_original(device):
    k, original = torch.ones(1, 1, 2, 8, device=device), torch.zeros(1, 3, 2, 8, device=device)
    caches = [torch._lazy_clone(original) for _ in range(2)]
    rapt.append_kv(*caches, k, 2 * k, seqlens_k=integers(device, 1))
    assert [x[0, :, 0, 0].tolist() for x in (*caches, original)] == [[0, 1, 0], [0, 2, 0], [0] * 3]
