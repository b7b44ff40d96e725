"""What one call leaves behind for the next, and the allocator that other tests replace."""

import pytest
import torch
from cases import FP16, Case, check, check_case

import rapt
from rapt import _core

BASE = Case(sq=20, b=2)


@pytest.fixture
def _usual_allocator(monkeypatch):
    monkeypatch.setattr(_core, "new_empty_strided", torch.Tensor.new_empty_strided)


@pytest.mark.parametrize(
    "change",
    [
        dict(dtype=FP16),
        dict(sk=21),
        dict(hk=1),
        dict(causal=True),
        dict(window=(3, 0)),
        dict(scale=0.5),
        dict(mask="k"),
        dict(sinks=True),
        dict(k_side="used"),
    ],
    ids=str,
)
def test_a_call_does_not_take_the_plan_of_a_similar_one(change, device):
    for case in (BASE, BASE.but(**change), BASE):
        check_case(case, device)


def test_a_call_does_not_take_the_plan_of_another_device(gpu):
    for device in (gpu, torch.device("cpu"), gpu):
        check_case(BASE, device)


def test_a_known_shape_may_come_with_a_layout_that_needs_copies(device):
    arguments = BASE.arguments(device)
    check(arguments)
    for name in "qkv":
        check(arguments | {name: arguments[name].detach().mT.contiguous().mT.requires_grad_()})


def test_more_shapes_than_plans_are_kept(device):
    v = torch.arange(40.0, device=device)[None, :, None, None].expand(1, 40, 1, 64)
    for length in [*range(1, 41), *range(40, 0, -1)]:
        out = rapt.attention(0 * v[:, :1], v[:, :length], v[:, :length])
        torch.testing.assert_close(out, torch.full_like(out, (length - 1) / 2))


@pytest.mark.usefixtures("_usual_allocator")
@pytest.mark.parametrize("case", [BASE, BASE.but(bias="hqk", sinks=True, dlse=True)], ids=str)
def test_the_usual_allocator_gives_right_results(case, device):
    check_case(case, device)


@pytest.mark.usefixtures("_usual_allocator")
@pytest.mark.parametrize("inference", [False, True])
def test_the_usual_allocator_gives_ordinary_tensors(inference, device):
    q = torch.ones(1, 5, 2, 64, dtype=torch.bfloat16, device=device).transpose(1, 2)
    with torch.inference_mode(inference), torch.device("meta"):
        out = rapt.scaled_dot_product_attention(q, q, q)
    assert (out.device, out.stride(), out.is_inference()) == (q.device, q.stride(), inference)
    assert out.untyped_storage().resizable()
    assert torch.equal(out, q)
