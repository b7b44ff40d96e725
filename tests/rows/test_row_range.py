"""Norms of rows whose squares leave the range of float32.

Without `eps`, a norm does not change when a row is multiplied by a power of two. So these tests
hold scaled rows to the tolerance of ordinary ones, which no overflow of plain's can widen.
"""

import pytest
import torch
from row_cases import assert_same_bits, randn, run_norm

import rapt
from rapt import accuracy

# On a GPU: teams that share a warp, a block, a cluster, and two passes.
each_width = pytest.mark.parametrize("width", [24, 77, 4096, 65536, 300001])
each_kind = pytest.mark.parametrize(
    ("dtype", "centred"),
    [(torch.bfloat16, True), (torch.float32, True), (torch.bfloat16, False)],
    ids=["bfloat16", "float32", "bfloat16-rms"],
)


def inputs_of(x, centred):
    weight, bias = randn(2, x.shape[-1], device=x.device, dtype=x.dtype)
    return {"x": x, "weight": weight, "bias": bias if centred else None}


def check_scaled(x, powers, centred, eps=0.0):
    """Checks a norm of each row of x times 2 to its power. `eps` must be too small to matter."""
    inputs = inputs_of(x, centred)
    dy = torch.randn_like(x)
    scales = torch.tensor([2.0**power for power in powers], device=x.device)[:, None]
    results = run_norm(inputs | {"x": x * scales.to(x.dtype)}, dy, centred, eps)
    results["dx"] = results["dx"].double() * scales
    wrong = accuracy.mismatches(results, accuracy.expect_norm(inputs, dy, eps=0.0, centred=centred))
    assert not wrong, f"with rows times 2 to the powers {powers}: {wrong}"


@each_width
@each_kind
def test_huge_and_tiny_rows_among_ordinary_ones(device, width, dtype, centred):
    powers = [83, 0, -83, 120, -110, 50, -28]
    check_scaled(randn(len(powers), width, device=device, dtype=dtype) + 1, powers, centred)


@each_width
@each_kind
def test_rows_that_are_huge_only_in_part(device, width, dtype, centred):
    x = randn(3, width, device=device, dtype=dtype)
    x[0, : width // 2] *= 2.0**-83
    x[1, 1:] *= 2.0**-83
    x[2] = (torch.arange(width) - (width - 1) / 2).sign()
    check_scaled(x, [83] * 3, centred, eps=1e-5)


@pytest.mark.parametrize("width", [24, 4096])
@each_kind
def test_values_that_differ_by_more_than_the_largest_float(device, width, dtype, centred):
    x = torch.full((1, width), 1.875, device=device, dtype=dtype)
    x[:, ::4] *= -1
    inputs, dy = inputs_of(x, centred), torch.randn_like(x)
    results = run_norm(inputs | {"x": x * 2.0**127}, dy, centred)
    del results["dx"]  # It is subnormal.
    expected = accuracy.expect_norm(inputs, dy, eps=0.0, centred=centred)
    assert not accuracy.mismatches(results, expected)


@each_width
def test_a_huge_constant_row_gives_the_bias(device, width):
    inputs = inputs_of(torch.full((2, width), 3e38, device=device), centred=True)
    y = rapt.layer_norm(inputs["x"], width, inputs["weight"], inputs["bias"])
    assert torch.equal(y, inputs["bias"].expand_as(y))


@each_kind
def test_eps_counts_beside_tiny_rows(device, dtype, centred):
    inputs = inputs_of(randn(4, 77, device=device, dtype=dtype), centred)
    dy = torch.randn_like(inputs["x"])
    results = run_norm(inputs | {"x": inputs["x"] * 2.0**-60}, dy, centred, eps=2.0**-120)
    results["dx"] *= 2.0**-60
    expected = accuracy.expect_norm(inputs, dy, eps=1.0, centred=centred)
    assert not accuracy.mismatches(results, expected)


@each_kind
def test_a_huge_row_leaves_the_bits_of_its_neighbours_alone(device, dtype, centred):
    inputs = inputs_of(randn(16, 24, device=device, dtype=dtype), centred)
    dy = torch.randn_like(inputs["x"])
    before = run_norm(inputs, dy, centred)
    inputs["x"][::2] *= 2.0**83
    after = run_norm(inputs, dy, centred)
    assert_same_bits(*({name: x[name][1::2] for name in ("y", "dx")} for x in (before, after)))


@pytest.mark.parametrize("power", [83, -83, 45, 120])
@pytest.mark.parametrize("centred", [True, False])
def test_function_transforms_have_the_same_range(device, centred, power):
    norm = rapt.layer_norm if centred else rapt.rms_norm
    x, tangent = torch.randn(2, 3, 24, device=device)

    def jvp(scale):
        return torch.func.jvp(lambda x: norm(x * scale, 24, eps=0.0), (x,), (tangent,))

    torch.testing.assert_close(jvp(2.0**power), jvp(1.0))
