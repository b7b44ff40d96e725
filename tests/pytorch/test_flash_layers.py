"""The stand-ins for FlashAttention's rotary embedding, norms and loss."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, integers, normal, widened, with_gradients

from rapt import reference
from rapt.compat.flash_attn.layers import rotary
from rapt.compat.flash_attn.losses.cross_entropy import CrossEntropyLoss
from rapt.compat.flash_attn.ops import rms_norm
from rapt.compat.flash_attn.ops.triton import layer_norm as norms
from rapt.compat.flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from rapt.compat.flash_attn.ops.triton.rotary import apply_rotary

CPU = torch.device("cpu")


def tables(device):
    angles = 6 * torch.rand(20, 8, device=device)
    return angles.cos(), angles.sin()


def turned(x, cos, sin, positions, interleaved=False):
    positions = torch.as_tensor(positions, device=x.device)
    cos, sin = (t[positions][..., None, :].to(x.dtype) for t in (cos, sin))
    return reference.rotate(x, cos, sin, interleaved)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("each", [False, True], ids=["one offset", "an offset each"])
def test_rotary_positions(each, packed, inplace, device):
    cos, sin = tables(device)
    x = normal(device, *((6,) if packed else (3, 2)), 2, 32)
    starts = (4, 9, 0) if each else (5, 5, 5)
    lengths = (2, 0, 4) if packed else (2, 2, 2)
    positions = [start + i for start, n in zip(starts, lengths, strict=True) for i in range(n)]
    positions = torch.tensor(positions).view(x.shape[:-2])
    expected = with_gradients(turned, widened(x), cos, sin, positions, True)
    before = x.detach().clone()
    offsets = integers(device, *starts) if each else 5
    cu_seqlens = integers(device, 0, 2, 2, 6) if packed else None
    arguments = (x, cos, sin, True, inplace, offsets, cu_seqlens, 4)
    actual = with_gradients(rotary.ApplyRotaryEmb.apply, *arguments)
    assert_near(actual, expected)
    assert torch.equal(x, actual[0] if inplace else before)


def test_rotating_one_slice_in_place_spares_what_was_saved_of_another():
    cos, sin = tables(CPU)

    def run(rotate, x):
        q, k = (2 * x).unbind(2)
        return k.square() + rotate(q)

    x = normal(CPU, 2, 5, 2, 3, 16)
    assert_near(
        with_gradients(run, lambda q: rotary.apply_rotary_emb(q, cos, sin, inplace=True), x),
        with_gradients(run, lambda q: turned(q, cos, sin, range(5)), x),
    )
    with pytest.raises(ValueError, match="cos or sin requires a gradient"):
        rotary.apply_rotary_emb_qkv_(normal(CPU, 2, 5, 3, 1, 16), cos.requires_grad_(), sin)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_rotary_functions(interleaved):
    (cos, sin), x = tables(CPU), torch.randn(2, 20, 3, 16)
    expected = turned(x, cos, sin, range(20), interleaved)
    assert_near(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), expected)
    assert_near(apply_rotary(expected, cos, sin, interleaved=interleaved, conjugate=True), x)
    quarter = turned(x, cos * 0, sin * 0 + 1, range(20), interleaved)
    assert torch.equal(rotary.rotate_half(x, interleaved), quarter)
    with pytest.raises(ValueError, match="seqlen_offsets is -1"):
        apply_rotary(x, cos, sin, -1)


@pytest.mark.parametrize("scale_base", [None, 4])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
def test_the_rotary_module(form, scale_base):
    module = rotary.RotaryEmbedding(8, 100, scale_base=scale_base)
    positions, fractions = torch.arange(7.0)[:, None], torch.arange(4) / 4
    angles = positions / 100**fractions
    growth = ((fractions + 0.4) / 1.4) ** ((positions - 3) / scale_base) if scale_base else 1

    def actual(x):
        x = x.clone()
        if form == "qkv":
            return module(x, seqlen_offset=2)
        if form == "grouped":
            return module(x.flatten(2, 3), seqlen_offset=2, num_heads_q=2).view(x.shape)
        q, kv = module(x[:, :, 0], x[:, :, 1:], integers(CPU, 2, 2), 7)
        return torch.cat([q[:, :, None], kv], 2)

    def expected(x):
        q, k, v = x.unbind(2)
        q = turned(q, angles.cos() * growth, angles.sin() * growth, range(2, 7))
        k = turned(k, angles.cos() / growth, angles.sin() / growth, range(2, 7))
        return torch.stack([q, k, v], 2)

    x = normal(CPU, 2, 5, 3, 2, 12)
    assert_near(with_gradients(actual, x), with_gradients(expected, widened(x)))


def plain_norm(x, weight, bias, is_rms):
    if is_rms:
        return F.rms_norm(x, x.shape[-1:], weight, 1e-6) + bias
    return F.layer_norm(x, x.shape[-1:], weight, bias, 1e-6)


@pytest.mark.parametrize("is_rms", [False, True])
def test_a_norm_with_a_float32_residual(is_rms, device):
    x, weight, bias = normal(device, 2, 5, 64), normal(device, 64), normal(device, 64)
    tensors = (x, weight, bias, normal(device, 2, 5, 64, dtype=torch.float32))

    def actual(*tensors):
        y, total = (norms.rms_norm_fn if is_rms else norms.layer_norm_fn)(*tensors, prenorm=True)
        assert (y.dtype, total.dtype) == (x.dtype, torch.float32)
        return torch.stack([y, total.to(y.dtype)])

    def expected(x, weight, bias, residual):
        return torch.stack([plain_norm(x + residual, weight, bias, is_rms), x + residual])

    out, gradients = with_gradients(actual, *tensors)
    gradients = [gradient.to(x.dtype) for gradient in gradients]
    assert_near((out, gradients), with_gradients(expected, *widened(tensors)))


@pytest.mark.parametrize("shape", [(32,), (6, 32), (2, 3, 2, 32)], ids=str)
@pytest.mark.parametrize("parallel", [False, True])
def test_every_option_of_a_norm(parallel, shape):
    x, x1, residual = (normal(CPU, *shape) for _ in range(3))
    weight, bias, weight1, bias1 = (normal(CPU, 32) for _ in range(4))
    rowscale = None if parallel else torch.rand(shape[:-1])
    second = (x1, weight1, bias1) if parallel else (None,) * 3
    out, residual_out = torch.empty(2, *shape)
    flags = (True, False, True, True, None, out, residual_out)
    *results, kept, kept1 = norms.rms_norm_fn(
        x, weight, bias, residual, *second, 1e-6, 0.25, rowscale, *flags
    )
    assert 0 < kept.float().mean() < 1
    total = (
        x * kept + x1 * kept1 if parallel else x * kept * rowscale[..., None]
    ) / 0.75 + residual
    pairs = [(weight, bias), (weight1, bias1)][: 1 + parallel]
    expected = [*(plain_norm(total, w + 1, b, True) for w, b in pairs), total]
    assert_near((results, out, residual_out), (expected, expected[0], total))
    inputs = (x, residual, weight, bias, *(second if parallel else ()))
    assert_near(*(torch.autograd.grad(sum(y).sin().sum(), inputs) for y in (results, expected)), 32)


def test_the_older_rms_norm():
    x, residual = torch.randn(2, 3, 5, 16)
    weight, bias, layerscale = torch.randn(3, 16)
    rowscale = torch.randn(3, 5)
    y, total, kept = rms_norm.dropout_add_rms_norm(
        x, residual, weight, bias, 0.5, 0.1, rowscale, layerscale, True, False, True
    )
    assert 0 < kept.sum() < kept.numel()
    expected = 2 * kept * x * rowscale[..., None] * layerscale + residual
    assert_near((y, total), (F.rms_norm(expected, (16,), weight, 0.1) + bias, expected))

    assert_near(rms_norm.RMSNorm(16, 0.1)(x), F.rms_norm(x, (16,), eps=0.1))
    for wide in (False, True):
        module = rms_norm.DropoutAddRMSNorm(16, True, 0.5, 0.1, wide, dtype=torch.bfloat16).eval()
        y, total = module(x.bfloat16())
        assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32 if wide else torch.bfloat16)
        assert_near(y, F.rms_norm(x, (16,), eps=0.1))


def test_the_types_of_a_norms_results():
    x, module = torch.randn(3, 32).bfloat16(), norms.RMSNorm(32, 1e-6, 0.5, True).eval()
    for residual, in_fp32, dtype in [
        (None, False, x.dtype),
        (None, True, torch.float32),
        (x, True, x.dtype),
    ]:
        y, total = module(x, residual, True, in_fp32)
        assert (y.dtype, total.dtype) == (x.dtype, dtype)
        assert_near(y, F.rms_norm(x.double(), (32,)))
    assert (
        norms.layer_norm_fn(x, module.weight, None, out_dtype=torch.float32).dtype == torch.float32
    )
    linear = torch.randn(5, 32)
    actual = norms.layer_norm_linear_fn(x.float(), module.weight + 1, None, linear, None)
    assert_near(actual, F.layer_norm(x.double(), (32,), eps=1e-6) @ linear.double().T)


def plain_loss(logits, labels, smoothing=0.0, scale=1.0, z_scale=0.0):
    z = z_scale * (logits * scale).logsumexp(1).square() * (labels != -100)
    return F.cross_entropy(
        logits * scale, labels, label_smoothing=smoothing, reduction="none"
    ) + z, z


@pytest.mark.parametrize("options", [(), (0.1, 0.7, 0.01)], ids=["plain", "every option"])
def test_the_loss(options, device):
    logits, labels = normal(device, 5, 99), integers(device, 3, -100, 98, 0, 7).long()
    module = CrossEntropyLoss(-100, "mean", *options, inplace_backward=True, return_z_loss=True)
    wide = widened(logits)
    actual, expected = (
        module(logits, labels),
        [x.sum() / 4 for x in plain_loss(wide, labels, *options)],
    )
    assert_near(actual, expected)
    assert not actual[1].requires_grad
    assert_near(torch.autograd.grad(actual[0], logits), torch.autograd.grad(expected[0], wide))


def test_a_precomputed_lse_is_applied():
    """It is that of twice as many classes."""
    logits, labels = normal(CPU, 4, 9), integers(CPU, 3, -100, 8, 0).long()
    others = torch.randn(4, 9)
    lse = torch.cat([logits, others], 1).logsumexp(1)
    assert_near(
        with_gradients(
            lambda x: cross_entropy_loss(x, labels, lse, lse_square_scale=0.1)[0], logits
        ),
        with_gradients(
            lambda x: plain_loss(torch.cat([x, others], 1), labels, 0, 1, 0.1)[0], logits
        ),
    )


def test_the_loss_refuses_classes_on_several_ranks():
    with (
        mock.patch("torch.distributed.get_world_size", return_value=2),
        pytest.raises(NotImplementedError, match="process_group"),
    ):
        CrossEntropyLoss(process_group=object())(torch.ones(2, 3), torch.zeros(2).long())
