"""Pieces that look like a norm or a rotation: `rapt.fuse` must never change what they compute."""

import copy

import pytest
import torch
from torch import nn

import rapt


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Norm(nn.Module):
    def __init__(self, variant=""):
        super().__init__()
        self.weight, self.variant, self.eps = nn.Parameter(torch.randn(16)), variant, 0.01

    def forward(self, x):
        h = x - x.mean(-1, keepdim=True) if self.variant == "centred" else x
        y, weight = rms(h, self.eps), self.weight
        match self.variant:
            case "one more":
                weight = 1 + weight
            case "eps outside":
                y = x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps)
            case "clamped":
                y = rms(x.clamp(-1e4, 1e4), self.eps)
            case "frozen":
                with torch.no_grad():
                    weight = weight + 0
            case "by length":
                y = y if x.shape[1] < 6 else 2 * y
            case "by mode":
                y = y if self.training else 2 * y
            case "by axes":
                y = y if x.dim() == 3 else 2 * y
            case "by type":
                y = y if x.dtype == torch.float32 else 2 * y
            case "in place":
                return x.copy_(y * weight)
        return y * weight


def runs(name, action):
    before = rapt.report()
    result = action()
    return result, any(x == name for x, _ in (rapt.report() - before).calls)


@pytest.mark.parametrize("variant", ["", "centred", "one more"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
def test_a_norm_keeps_its_values_and_its_order_in_memory(variant, order):
    norm, x = Norm(variant), torch.randn(2, 3, 16, 16).permute(order)
    expected = norm(x)
    assert rapt.fuse(norm).swapped == {("norm", ""): "Norm"}
    actual, ran = runs("norm_forward", lambda: norm(x))
    assert ran == (order[-1] == 3)
    torch.testing.assert_close(actual, expected, check_stride=True)


@pytest.mark.parametrize("variant", ["eps outside", "clamped", "frozen", "by length", "in place"])
def test_a_near_miss_is_left(variant):
    assert rapt.fuse(Norm(variant)).left.keys() == {("norm", "")}


@pytest.mark.parametrize("variant", ["by mode", "by axes", "by type"])
def test_each_kind_of_call_has_its_own_probe(variant):
    norm = Norm(variant)
    assert rapt.fuse(norm).swapped
    norm(torch.randn(2, 3, 16))
    x = torch.randn(5, 16, dtype=torch.bfloat16)
    assert torch.equal(norm.eval()(x), Norm.forward(norm, x))


def test_hooks_stay_and_the_probe_leaves_no_trace():
    norm, x, seen = Norm("centred"), torch.randn(2, 3, 16), []
    norm.eps = 0.125
    norm.register_forward_hook(lambda _, __, y: seen.append(y) or 2 * y)
    state = torch.get_rng_state()
    with torch.inference_mode():
        rapt.fuse(norm)
    assert not seen
    assert norm.weight.grad is None
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(norm(x), 2 * Norm.forward(norm, x))


def test_a_shallow_copy_uses_its_own_weight():
    norm, x = Norm(), torch.randn(2, 3, 16)
    rapt.fuse(norm)
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.zeros(16)
    assert not replica(x).any()


def test_other_tensors_and_transforms_run_the_code_of_the_model():
    class Subclass(torch.Tensor):
        pass

    norm, x = Norm(), torch.randn(2, 3, 16)
    rapt.fuse(norm)
    other = copy.deepcopy(norm)
    other.weight = nn.Parameter(norm.weight.detach().as_subclass(Subclass))
    calls = (
        lambda: other(x),
        lambda: norm(x.double()),
        lambda: norm(x[..., :1]),
        lambda: torch.vmap(norm)(x),
        lambda: torch.export.export(norm, (x,)).module()(x),
    )
    assert not any(runs("norm_forward", call)[1] for call in calls)


def turn(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None]


class Tables(nn.Module):
    def forward(self, angles, variant):
        other = 2 * angles if variant == "unequal halves" else angles
        both = torch.cat([angles, other], -1)
        if variant == "pairs":
            both = angles.repeat_interleave(2, -1)
        if variant == "written":
            both[..., 0] = 0
        return both.cos() * 1.5, both.sin() * 1.5


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = Tables()

    def forward(self, x, angles, variant):
        cos, sin = self.tables(angles, variant)
        if variant == "edited":
            cos[..., 0] = 0
        if variant == "mixed":
            cos, sin = cos * torch.arange(8), sin.flip(-1)
        return turn(x, cos, sin)


@pytest.mark.parametrize(
    "variant", ["", "shared", "unequal halves", "pairs", "written", "edited", "mixed", "one row"]
)
@pytest.mark.parametrize("inference", [False, True])
def test_rotation_needs_tables_that_hold_each_angle_twice(variant, inference):
    layer, x = Layer(), torch.randn(2, 5, 3, 8).transpose(1, 2)
    angles = torch.randn(1 if variant == "shared" else 2, 1 if variant == "one row" else 5, 4)
    expected = layer(x, angles, variant)
    assert rapt.fuse(layer).swapped == {("rotation", ""): "Layer"}
    with torch.inference_mode(inference):
        actual, ran = runs("rotary_forward", lambda: layer(x, angles, variant))
    assert ran == (variant in ("", "shared"))
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_learned_angles_get_their_gradient():
    layer, x, angles = Layer(), torch.randn(2, 3, 5, 8), torch.randn(2, 5, 4, requires_grad=True)
    expected = torch.autograd.grad(layer(x, angles, "").sum(), angles)
    rapt.fuse(layer)
    torch.testing.assert_close(torch.autograd.grad(layer(x, angles, "").sum(), angles), expected)


def turn_back(x, cos, sin):
    return turn(x, cos, -sin)


def test_a_rotation_the_other_way_is_left():
    class Backwards(Layer):
        def forward(self, x, angles):
            return turn_back(x, *self.tables(angles, ""))

    assert rapt.fuse(Backwards()).left.keys() == {("rotation", "")}
