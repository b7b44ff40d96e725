"""PyTorch's attention modules under `enable`, and above all their fast paths for inference."""

import math

import pytest
import torch
from support import (
    assert_near,
    check_left_to_pytorch,
    check_routed,
    counting_calls,
    dtype_for,
    normal,
    with_gradients,
)
from torch import nn

import rapt


@pytest.mark.parametrize("training", [False, True], ids=["fast_path", "training"])
@pytest.mark.parametrize("masks", ["none", "padding", "both"])
@pytest.mark.parametrize("kind", ["attention", "post_norm", "pre_norm"])
def test_modules_are_routed(kind, masks, training, device):
    sizes = dict(batch_first=True, dropout=0.0, device=device, dtype=dtype_for(device))
    if kind == "attention":
        module = nn.MultiheadAttention(128, 2, **sizes)
    else:
        options = dict(norm_first=True, activation="gelu") if kind == "pre_norm" else {}
        module = nn.TransformerEncoderLayer(128, 2, 32, **options, **sizes)
    module.train(training)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)
    future = torch.ones(9, 9, dtype=torch.bool, device=device).triu(1)
    padding, future = None if masks == "none" else padding, future if masks == "both" else None

    def forward(x):
        if kind == "attention":
            return module(x, x, x, padding, need_weights=False, attn_mask=future)[0]
        return module(x, future, padding)

    x = normal(device, 2, 9, 128)
    with torch.set_grad_enabled(training):
        check_routed(lambda: with_gradients(forward, x) if training else forward(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_nests_its_input_still_zeroes_the_padding():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 9, 16)
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    with torch.no_grad():
        check_left_to_pytorch(lambda: encoder(x, src_key_padding_mask=padding), "nested")


def encoder_layer(device, **options):
    sizes = dict(batch_first=True, dropout=0.0, device=device, dtype=dtype_for(device))
    return nn.TransformerEncoderLayer(128, 2, 32, **sizes, **options)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("kind", ["shared", "per_head", "padding", "both", "hidden_row", "float64"])
def test_the_fast_path_adds_a_float_mask_as_training_does(kind, norm_first, device):
    layer, x = encoder_layer(device, norm_first=norm_first), normal(device, 2, 9, 128)
    mask = normal(device, *((4, 9, 9) if kind == "per_head" else (9, 9))).detach()
    mask[3, 0 if kind == "hidden_row" else 4 :] = -math.inf
    mask = None if kind == "padding" else mask
    padding = normal(device, 2, 9).detach() if kind in ("padding", "both") else None
    expected = layer(x, mask, padding)
    with torch.no_grad(), rapt.enable(), counting_calls() as calls:
        actual = layer.eval()(x, mask.double() if kind == "float64" else mask, padding)
    assert len(calls) == 1
    assert_near(actual, expected, roundings=16)


def test_a_learned_mask_gets_its_gradient_through_a_frozen_layer(device):
    layer = encoder_layer(device).requires_grad_(False)
    x, mask = normal(device, 2, 9, 128).detach(), normal(device, 9, 9)
    # PyTorch's memory-efficient back end raises if only the mask needs a gradient.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = with_gradients(layer, x, mask)
    with rapt.enable():
        assert_near(with_gradients(layer.eval(), x, mask), expected, roundings=16)


def test_the_fast_path_keeps_its_type_under_the_autocast_of_the_cpu():
    layer, x = encoder_layer(torch.device("cpu")).eval(), torch.randn(2, 9, 128)
    with torch.no_grad(), torch.autocast("cpu"):
        expected = layer(x)
        with rapt.enable():
            actual = layer(x)
    assert actual.dtype == expected.dtype
    assert_near(actual, expected)
