"""What a program may do with the inputs and the output of PyTorch's attention, it may do with
those of Rapt's under `enable`."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import check_routed, dtype_for, memory_order, normal, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt

BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


def check_orders(device, size=64, **options):
    for order in itertools.permutations(range(3)):
        x = torch.empty_permuted(
            (2, 3, 16, size), (*order, 3), dtype=dtype_for(device), device=device
        )
        x.normal_()
        expected = F.scaled_dot_product_attention(x, x, x, **options)
        with rapt.enable():
            out = F.scaled_dot_product_attention(x, x, x, **options)
        assert memory_order(out) == memory_order(expected), order


@pytest.mark.parametrize("option", ["none", "dropout", "bias", "odd_heads", "autocast"])
def test_the_output_has_the_order_that_pytorch_gives(option, device):
    options = dict(dropout=dict(dropout_p=0.5), bias=dict(attn_mask=normal(device, 1, 3, 16, 16)))
    with torch.autocast(device.type, torch.bfloat16, enabled=option == "autocast"):
        check_orders(device, 60 if option == "odd_heads" else 64, **options.get(option, {}))


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_the_output_has_the_order_of_a_chosen_back_end(backend, gpu):
    with sdpa_kernel(backend):
        check_orders(gpu)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_sequence_first_output_can_be_viewed(compiled, device):
    def attend(x):
        q = x.permute(1, 2, 0, 3)
        return F.scaled_dot_product_attention(q, q, q).permute(2, 0, 1, 3).view(32, -1)

    torch.compiler.reset()
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    check_routed(functools.partial(with_gradients, function, normal(device, 16, 2, 4, 64)))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_what_the_math_back_end_does_not_save_may_be_overwritten(backend, device):
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k[..., :32], mask)

    torch.compiler.reset()
    function = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend

    def run(x, noise):
        q, mask = x * 1, noise.detach().clone()
        out = function(q, x, mask)
        q.zero_()
        mask.zero_()
        return out.add_(1)

    x, noise = normal(device, 2, 9, 64), normal(device, 9, 9).detach()
    check_routed(lambda: with_gradients(run, x, noise))


def test_an_output_made_without_gradients_may_be_edited_with_them(device):
    def run(x):
        with torch.no_grad():
            out = F.scaled_dot_product_attention(x, x, x)
        return out.add_(x)

    x = normal(device, 2, 9, 64)
    check_routed(lambda: with_gradients(run, x))
