"""Unedited models of diffusers, timm and sentence-transformers, against their stock paths.

Each library is imported by its tests alone, which takes seconds.
"""

import contextlib
import os
import sys
from importlib.machinery import SourceFileLoader

import pytest
import torch
from installing import flash_attention_for_transformers, temporary_installs
from support import assert_near, counting_calls, dtype_for
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt
from rapt.compat import _timm, flash_attn, xformers

ROUNDINGS = 64  # Errors add up over the layers.


def output_and_gradients(model, run):
    out = run(model)
    weights = torch.arange(out.numel(), device=out.device).view(out.shape).sin()
    gradients = torch.autograd.grad(
        (out * weights).sum(), [*model.parameters()], materialize_grads=True
    )
    gradients = torch.cat([x.flatten() for x in gradients])
    return out, gradients / gradients.abs().max()


def check_switch(model, run, switch, calls_expected):
    """`switch(model)` gives a context in which the model reaches Rapt, with the same results."""
    with counting_calls() as calls:
        with sdpa_kernel(SDPBackend.MATH):
            expected = output_and_gradients(model, run)
        assert not calls
        with switch(model):
            calls.clear()  # diffusers tries calls of its own when it switches to xformers.
            actual = output_and_gradients(model, run)
    assert len(calls) == calls_expected
    assert_near(actual, expected, ROUNDINGS)


def enabled(_model):
    return rapt.enable()


@pytest.fixture
def diffusers():
    """It looks for its back ends once, when it is imported."""
    with temporary_installs():
        flash_attn.install()
        xformers.install()
        yield pytest.importorskip("diffusers")


def flux(diffusers, like):
    sizes = dict(in_channels=4, joint_attention_dim=8, pooled_projection_dim=8)
    heads = dict(num_attention_heads=2, attention_head_dim=64, axes_dims_rope=(16, 24, 24))
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads)
    tensors = [torch.randn(shape).to(like) for shape in [(2, 30, 4), (2, 7, 8), (2, 8), (2,)]]
    ids = [torch.randint(9, (count, 3)).to(like) for count in (30, 7)]
    return model.to(like), lambda model: model(*tensors, *ids).sample


def wan(diffusers, like):
    sizes = dict(in_channels=4, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=32)
    heads = dict(num_attention_heads=2, attention_head_dim=64, rope_max_seq_len=16)
    model = diffusers.WanTransformer3DModel(num_layers=1, **sizes, **heads)
    tensors = [torch.randn(shape).to(like) for shape in [(2, 4, 2, 8, 8), (2,), (2, 7, 8)]]
    return model.to(like), lambda model: model(*tensors).sample


def unet(diffusers, like):
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
    sizes = dict(block_out_channels=[128], layers_per_block=1, cross_attention_dim=8)
    model = diffusers.UNet2DConditionModel(attention_head_dim=2, **blocks, **sizes)
    image, text = torch.randn(2, 4, 6, 6).to(like), torch.randn(2, 7, 8).to(like)
    mask = torch.arange(7, device=like.device) < torch.tensor([[7], [3]], device=like.device)
    return model.to(like), lambda model: model(image, 1, text, encoder_attention_mask=mask).sample


def on(device):
    return torch.empty(0, device=device, dtype=dtype_for(device))


@pytest.mark.parametrize("make", [flux, wan, unet])
def test_diffusers_with_its_default_back_end(make, diffusers, device):
    check_switch(*make(diffusers, on(device)), enabled, 2)


@pytest.mark.parametrize("back_end", ["flash", "flash_varlen", "_flash_varlen_3", "xformers"])
@pytest.mark.parametrize("make", [flux, wan])
def test_diffusers_with_a_named_back_end(make, back_end, diffusers, device):
    check_switch(*make(diffusers, on(device)), lambda _: diffusers.attention_backend(back_end), 2)


def test_a_unet_that_enables_xformers(diffusers, device):
    def switch(model):
        if device.type == "cuda":
            model.enable_xformers_memory_efficient_attention(
                xformers.ops.MemoryEfficientAttentionFlashAttentionOp
            )
        else:  # That method insists on a GPU.
            model.set_attn_processor(diffusers.models.attention_processor.XFormersAttnProcessor())
        return contextlib.nullcontext()

    check_switch(*unet(diffusers, on(device)), switch, 2)


@torch.no_grad()
def test_diffusers_wraps_version_3_in_an_operator_for_gpus(diffusers, gpu):
    model, run = flux(diffusers, on(gpu))
    expected = run(model)
    with counting_calls() as calls, diffusers.attention_backend("_flash_3"):
        assert_near(run(model), expected, ROUNDINGS)
    assert len(calls) == 2


@pytest.fixture
def timm(monkeypatch):
    timm = pytest.importorskip("timm")
    monkeypatch.setattr(sys.modules["timm.layers.config"], "_USE_FUSED_ATTN", 1)  # Its default.
    return timm


def classifier(timm, name, like, **sizes):
    model = timm.create_model(name, img_size=32, num_classes=9, **sizes).to(like).eval()
    images = torch.randn(2, 3, 32, 32).to(like)
    return model, lambda model: model(images)


def test_timms_vit(timm, device):
    sizes = dict(depth=2, embed_dim=128, num_heads=2, patch_size=8)
    check_switch(*classifier(timm, "vit_tiny_patch16_224", on(device), **sizes), enabled, 2)


def test_timms_swin_calls_attention_only_if_told_to(timm, device):
    def swin():
        torch.manual_seed(0)
        sizes = dict(depths=[2], embed_dim=64, num_heads=[2], window_size=4)
        return classifier(timm, "swin_tiny_patch4_window7_224", on(device), **sizes)

    with counting_calls() as calls, rapt.enable():
        expected = output_and_gradients(*swin())
        assert not calls
        timm.layers.set_fused_attn(True, experimental=True)
        assert_near(output_and_gradients(*swin()), expected, ROUNDINGS)
    assert len(calls) == 2


@pytest.mark.parametrize("setting", [None, "1"])
@pytest.mark.parametrize(
    ("file", "layer", "shape"),
    [
        ("swin_transformer", "WindowAttention", (2, 49, 32)),
        ("xcit", "XCA", (2, 9, 32)),
    ],
)
def test_rapt_run_switches_timm_where_nothing_is_lost(
    timm, file, layer, shape, setting, monkeypatch
):
    """XCiT's call of attention has no dropout."""
    monkeypatch.setattr(os, "environ", {"TIMM_FUSED_ATTN": setting} if setting else {})
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    _timm.install()
    module, x = getattr(timm.models, file), torch.randn(shape)
    stock = getattr(module, layer)(32, 2)

    # Running the module's code again would register its models twice.
    monkeypatch.setattr(module, "use_fused_attn", module.use_fused_attn)
    monkeypatch.setattr(SourceFileLoader, "exec_module", lambda *_: None)
    if spec := sys.meta_path[0].find_spec(module.__name__, timm.models.__path__):
        spec.loader.exec_module(module)
    ours = getattr(module, layer)(32, 2)
    monkeypatch.undo()

    ours.load_state_dict(stock.state_dict())
    with counting_calls() as calls, rapt.enable():
        assert_near(*(output_and_gradients(model, lambda f: f(x)) for model in (ours, stock)))
    assert len(calls) == (file != "xcit" and not setting)


@pytest.mark.pretrained
def test_sentence_transformers(device):
    library = pytest.importorskip("sentence_transformers")
    texts = ["Attention is fused.", "Hi", "A longer sentence, so that the batch has some padding."]

    def embeddings(**options):
        options["dtype"] = dtype_for(device)
        name = "sentence-transformers/all-MiniLM-L6-v2"
        model = library.SentenceTransformer(name, device=device.type, model_kwargs=options)
        return model.encode(texts, convert_to_tensor=True)

    expected = embeddings()
    with counting_calls() as calls, rapt.enable():
        assert_near(embeddings(), expected)
    assert len(calls) == 6
    with counting_calls() as calls, flash_attention_for_transformers():
        assert_near(embeddings(attn_implementation="flash_attention_2"), expected)
    assert len(calls) == 6
