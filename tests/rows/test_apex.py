"""The adapters, on the shapes that apex's own tests use, and where apex's modules go wrong."""

import importlib
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from row_cases import randn
from sampling import crossed
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rapt import accuracy, reference
from rapt.compat import apex
from rapt.compat.apex import AttnMaskType

HIDDEN_SIZES = [768, 1024, 1536, 2048, 2304, 3072, 3840, 4096, 5120, 6144, 8192, 10240, 12288]
HIDDEN_SIZES += [12800, 14336, 15360, 16384, 18432, 20480, 24576, 25600, 30720, 32768, 40960]
HIDDEN_SIZES += [49152, 65536]


@pytest.fixture
def extension():
    """Imports one of apex's extension modules after `install`."""
    before = set(sys.modules)
    apex.install()
    added = set(sys.modules) - before
    yield importlib.import_module
    for name in added:
        del sys.modules[name]


def mask_func(scores, mask):
    return scores.masked_fill(mask, -10000.0)


def check_softmax(function, x, hidden=None, **options):
    dy = torch.randn_like(x)
    shown = None if hidden is None else ~hidden
    expected = accuracy.expect_softmax(x, dy, shown, **options)
    assert not accuracy.mismatches(accuracy.evaluate_rows(function, {"x": x}, dy), expected)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    crossed([(4, 12, 24, 24), (32, 12, 4, 214)], [torch.float16, torch.bfloat16]),
)
@pytest.mark.parametrize("kind", AttnMaskType)
@pytest.mark.parametrize(("fusion", "scale"), [(True, None), (True, 2.0), (False, 2.0)])
@pytest.mark.parametrize("masked", [False, True])
def test_softmax_module(device, shape, dtype, kind, fusion, scale, masked):
    half = dtype == torch.float16
    module = apex.FusedScaleMaskSoftmax(half, not half, kind, fusion, mask_func, True, scale)
    mask = torch.rand(shape[0], 1, *shape[2:], device=device) > 0.5
    mask[..., 0] = False
    mask = mask if masked else None
    x = randn(*shape, device=device, dtype=dtype)
    causal = kind == AttnMaskType.causal
    check_softmax(lambda x: module(x, mask), x, mask, scale=scale or 1, causal=causal)


def test_generic_module_and_wrappers_have_no_size_limit(device):
    x = randn(1, 2, 3, 20001, device=device, dtype=torch.float16)
    mask = torch.rand(1, 1, 3, 20001, device=device) > 0.5
    for fusion in (True, False):
        module = apex.GenericFusedScaleMaskSoftmax(True, False, fusion, mask_func, True, 2.0)
        check_softmax(lambda x, module=module: module(x, mask), x, mask, scale=2)
    check_softmax(lambda x: apex.generic_scaled_masked_softmax(x, mask.byte(), 2), x, mask, scale=2)
    check_softmax(lambda x: apex.scaled_masked_softmax(x, None, 2), x, scale=2)
    check_softmax(lambda x: apex.scaled_upper_triang_masked_softmax(x, mask, 1), x, causal=True)


def test_wrappers_follow_autocast_and_apply_does_not(device):
    x = torch.randn(1, 2, 8, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert apex.scaled_masked_softmax(x, None, 1.0).dtype == torch.bfloat16
        assert apex.scaled_upper_triang_masked_softmax(x, None, 1.0).dtype == torch.bfloat16
        assert apex.ScaledSoftmax.apply(x, 1.0).dtype == torch.float32


def test_softmax_slips():
    make = partial(apex.FusedScaleMaskSoftmax, mask_func=mask_func, softmax_in_fp32=False)
    with pytest.raises(RuntimeError, match="both set"):
        make(True, True, AttnMaskType.padding, True, scale=None)
    with pytest.raises(RuntimeError, match="needs softmax_in_fp32"):
        make(True, False, AttnMaskType.padding, True, scale=2.0)
    with pytest.raises(ValueError, match="attn_mask_type is 3"):
        make(True, False, 3, True, scale=None)
    with pytest.raises(ValueError, match=r"input has shape \(2, 2\)"):
        make(True, False, AttnMaskType.padding, True, scale=None)(torch.zeros(2, 2), None)
    with pytest.raises(TypeError, match=r"mask is torch\.float32"):
        apex.scaled_masked_softmax(torch.zeros(2, 2), torch.zeros(2, 2), 1.0)


@pytest.mark.parametrize("keys", [1, 2, 3, 4, 5, 8, 10, 11, 13, 128, 256, 1200, 1234])
def test_generic_extension(device, extension, keys):
    module = extension("generic_scaled_masked_softmax_cuda")
    x, dy = (2 * randn(2, 16, 2, keys, device=device, dtype=torch.float16) for _ in range(2))
    mask = torch.rand(2, 1, 2, keys, device=device) > 0.5
    y = module.forward(x, mask, 1.0)
    results = {"y": y, "dx": module.backward(dy, y, 1.0)}
    assert not accuracy.mismatches(results, accuracy.expect_softmax(x, dy, ~mask))
    assert not module.forward(x, torch.ones_like(mask), 1.0).any()


@pytest.mark.parametrize(
    ("name", "causal"),
    [("scaled_softmax_cuda", False), ("scaled_upper_triang_masked_softmax_cuda", True)],
)
def test_unmasked_extensions_take_a_tensor_as_scale(device, extension, name, causal):
    x, dy = (randn(8, 24, 24, device=device) for _ in range(2))
    expected = accuracy.expect_softmax(x, dy, scale=0.5, causal=causal)
    scale = torch.tensor([0.5])[0]
    y = extension(name).forward(x, scale)
    assert not accuracy.mismatches({"y": y, "dx": extension(name).backward(dy, y, scale)}, expected)
    assert extension("scaled_masked_softmax_cuda").get_batch_per_block(7, 7, 1, 1) == 1


def assert_near_layer_norm(results, x, gamma, beta, dz):
    """apex's measure: the sum of the errors over the sum of the values."""
    wide = {"x": x.double(), "weight": gamma.double(), "bias": beta.double()}
    exact = accuracy.evaluate_rows(partial(reference.norm, eps=1e-5, centred=True), wide, dz)
    for result, value in zip(results, exact.values(), strict=True):
        limit = 1e-5 if gamma.dtype == torch.float32 else 2e-2
        assert (result - value).abs().sum() < limit * value.abs().sum()


def check_layer_norm_extension(module, x, dtype, memory_efficient):
    gamma, beta = (0.2 * randn(x.shape[-1], device=x.device, dtype=dtype) for _ in range(2))
    z, mean, rstd = module.ln_fwd(x, gamma, beta, 1e-5)
    assert z.dtype == dtype
    torch.testing.assert_close(mean, x.float().mean(-1))
    dz = torch.randn_like(z)
    if memory_efficient:
        gradients = module.ln_bwd(dz, z, None, rstd, gamma, beta, True)
    else:
        gradients = module.ln_bwd(dz, x, mean, rstd, gamma, None, False)
    assert len(gradients) == 5
    assert_near_layer_norm((z, *gradients[:3]), x, gamma, beta, dz)


@pytest.mark.parametrize(("hidden", "memory_efficient"), crossed(HIDDEN_SIZES, [False, True]))
def test_layer_norm_extension_at_every_size(device, extension, hidden, memory_efficient):
    x = randn(512 if device.type == "cuda" else 8, hidden, device=device, dtype=torch.float16)
    check_layer_norm_extension(extension("fast_layer_norm"), x, x.dtype, memory_efficient)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_layer_norm_extension_on_float32_input(device, extension, dtype, memory_efficient):
    x = torch.randn(512, 768, device=device)
    check_layer_norm_extension(extension("fast_layer_norm"), x, dtype, memory_efficient)


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_layer_norm_module_under_autocast(device, memory_efficient):
    module = apex.FastLayerNorm(1001, memory_efficient=memory_efficient).to(device)
    state = {name: 1 + 0.2 * torch.randn(1001) for name in ("weight", "bias")}
    module.load_state_dict(state)
    x = torch.randn(16, 32, 1001, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        z = module(x)
    dz = torch.randn_like(z)
    z.backward(dz)
    assert (z.dtype, module.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    results = (z, x.grad, module.weight.grad, module.bias.grad)
    assert_near_layer_norm(results, x, module.weight.bfloat16(), module.bias, dz)


def test_memory_efficient_in_a_checkpoint_with_a_mode_round_forward(device):
    module = apex.FastLayerNorm(64, memory_efficient=True).to(device)
    x, dz = torch.randn(2, 10, 64, device=device, requires_grad=True)
    with FlopCounterMode(display=False):
        z = checkpoint(module, x, use_reentrant=False)
    expected = functional.layer_norm(x, [64])
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dz) for y in (z, expected)))


def test_a_gradient_that_the_output_cannot_give_is_nan(device, extension):
    module, x = extension("fast_layer_norm"), torch.randn(10, 4, device=device)
    gamma = torch.tensor([1.0, 0, 2, 3], device=device)
    z, _, rstd = module.ln_fwd(x, gamma, gamma, 1e-5)
    dgamma = module.ln_bwd(x, z, None, rstd, gamma, gamma, True)[1]
    assert dgamma.isnan().tolist() == [False, True, False, False]


@pytest.mark.parametrize(("weight", "bias", "kept"), [(2, 1, False), (0, 0, True), (1e-6, 1, True)])
def test_memory_efficient_frees_the_input_unless_the_output_loses_it(device, weight, bias, kept):
    module = apex.FastLayerNorm(64, memory_efficient=True).to(device)
    module.weight.detach()[3], module.bias.detach()[3] = weight, bias
    source = torch.randn(10, 64, device=device, requires_grad=True)
    x = source + 1
    storage = weakref.ref(x.untyped_storage())
    z = module(x)
    del x
    assert (storage() is not None) == kept
    inputs, dz = (source, module.weight, module.bias), torch.randn_like(z)
    expected = functional.layer_norm(source + 1, [64], *inputs[1:])
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, dz) for y in (z, expected)))


def packed(lengths, spare_rows, device):
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)
    qkv = randn(sum(lengths) + spare_rows, 3, 2, 64, device=device, dtype=torch.float16)
    return qkv.requires_grad_(), offsets, torch.randn_like(qkv[:, 0])


def check_attention(context, dqkv, qkv, offsets, dout):
    arguments = dict(zip("qkv", qkv.unbind(1), strict=True))
    expected = accuracy.expect(arguments | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}, dout)
    results = dict(zip(("out", "dq", "dk", "dv"), (context, *dqkv.unbind(1)), strict=True))
    assert not accuracy.mismatches(results, expected)


@pytest.mark.parametrize("lengths", [[128] * 32, [512] * 2, [384, 1, 0, 600, 256]])
def test_fmha_module(device, lengths):
    config = SimpleNamespace(
        attention_probs_dropout_prob=0.5, num_attention_heads=2, hidden_size=128
    )
    qkv, offsets, dout = packed(lengths, 5, device)
    with torch.autocast(device.type, torch.bfloat16):
        context = apex.FMHA(config)(qkv.flatten(1), offsets, 128, False, True)
    assert (context.shape, context.dtype) == ((len(qkv), 128), torch.float16)
    (dqkv,) = torch.autograd.grad(context, qkv, dout.flatten(1))
    check_attention(context.view_as(dout), dqkv, qkv, offsets, dout)
    assert not context[-5:].any()
    assert not dqkv[-5:].any()


def test_fmha_extension(device, extension):
    fmhalib = extension("fmhalib")
    qkv, offsets, dout = packed([128, 30, 77], 0, device)
    context, saved = fmhalib.fwd(qkv, offsets, 0.5, 128, False, False, True, None)
    dqkv, _, _ = fmhalib.bwd_nl(dout, qkv, saved, offsets, 0.5, 128, True)
    check_attention(context, dqkv, qkv, offsets, dout)

    generator = torch.Generator(device).manual_seed(7)
    dropped, saved = fmhalib.fwd(qkv, offsets, 0.5, 128, True, False, True, generator)
    dqkv, _ = fmhalib.bwd(dout, qkv, saved, offsets, 0.5, 128, True)
    torch.manual_seed(7)
    expected = apex.FMHAFun.apply(qkv, offsets, 0.5, 128, True, True)
    assert torch.equal(dropped, expected)
    assert not torch.equal(dropped, context)
    torch.testing.assert_close(dqkv, torch.autograd.grad(expected, qkv, dout)[0])
