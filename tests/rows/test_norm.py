import math

import pytest
import torch
from row_cases import (
    DTYPES,
    LAYOUTS,
    WIDTHS,
    assert_same_bits,
    check_norm,
    randn,
    rows_for,
    run_norm,
)
from sampling import crossed
from torch.nn import functional

import rapt


def random_inputs(*shape, device, dtype=torch.bfloat16):
    shapes = {"x": shape, "weight": shape[-1:], "bias": shape[-1:]}
    return {name: randn(*size, device=device, dtype=dtype) for name, size in shapes.items()}


KINDS = {
    "bfloat16": (torch.bfloat16, torch.bfloat16, True),
    "mixed-rms": (torch.float16, torch.float32, False),
    "float32": (torch.float32, torch.float32, True),
}


@pytest.mark.parametrize(("kind", "width"), crossed(KINDS, WIDTHS))
def test_any_width(device, kind, width):
    dtype, parameter_dtype, centred = KINDS[kind]
    x = randn(rows_for(width), width, device=device, dtype=dtype) + 1
    weight, bias = (randn(width, device=device, dtype=parameter_dtype) for _ in range(2))
    check_norm(x, weight, bias if centred else None, centred)


@pytest.mark.parametrize(
    ("rows", "width"),
    [(70000, 5), (70000, 136), (9001, 771), (1100, 4096), (701, 12285), (131, 50257), (41, 140001)],
)
def test_many_rows_and_gradients_that_repeat(device, rows, width):
    inputs = random_inputs(rows, width, device=device)
    inputs["bias"] = inputs["bias"].float()
    check_norm(**inputs)
    dy = randn(rows, width, device=device)
    assert_same_bits(run_norm(inputs, dy), run_norm(inputs, dy))


def test_gradients_do_not_depend_on_the_number_of_threads():
    inputs = random_inputs(3000, 100, device="cpu", dtype=torch.float32)
    dy = torch.randn(3000, 100)
    before = torch.get_num_threads()
    results = []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results.append(run_norm(inputs, dy))
    assert_same_bits(*results[:2])


@pytest.mark.parametrize(("width", "dtype"), crossed([96, 99], DTYPES[1:]), ids=str)
@pytest.mark.parametrize(
    "types",
    [(None, None), (None, torch.float16), (torch.bfloat16, None), (torch.float32, torch.float32)],
)
def test_parameters_are_optional_and_have_their_own_types(device, width, dtype, types):
    weight, bias = (t and randn(width, device=device, dtype=t) for t in types)
    if weight is not None:
        weight[::3] = 0
    results = check_norm(randn(50, width, device=device, dtype=dtype), weight, bias)
    assert [results[name].dtype for name in ("dweight", "dbias") if name in results] == [
        t for t in types if t
    ]


@pytest.mark.parametrize("learned", ["x", "weight", "bias"])
def test_one_gradient_alone(device, learned):
    inputs = random_inputs(40, 200, device=device, dtype=torch.float32)
    dy = torch.randn_like(inputs["x"])
    expected = run_norm(inputs, dy)[f"d{learned}"]
    inputs[learned].requires_grad_()
    rapt.layer_norm(inputs["x"], 200, inputs["weight"], inputs["bias"]).backward(dy)
    torch.testing.assert_close(inputs[learned].grad, expected)


def test_a_large_mean_costs_no_accuracy(device):
    signs = torch.tensor([-1.0, 1.0], device=device).repeat(512)
    y = rapt.layer_norm(10000 + signs, 1024)
    torch.testing.assert_close(y, 0.999995 * signs, rtol=0, atol=5e-7)
    assert torch.equal(rapt.layer_norm((60000 * signs).half(), 1024), signs.half())


@pytest.mark.parametrize("width", [1, 77, 1024, 70001, 400001])
def test_a_constant_row_gives_the_bias(device, width):
    inputs = random_inputs(9, width, device=device, dtype=torch.float32)
    x = torch.full_like(inputs["x"], 9999.1)
    y = rapt.layer_norm(x, width, inputs["weight"], inputs["bias"])
    assert torch.equal(y, inputs["bias"].expand_as(y))


def test_an_outlier_in_the_first_column(device):
    x = randn(4, 20000, device=device, dtype=torch.float32)
    x[:, 0] = 1e5
    check_norm(x)


def test_nan_fills_its_own_row_only(device):
    inputs = random_inputs(9, 77, device=device)
    inputs["x"][4] = math.nan
    results = run_norm(inputs, torch.randn_like(inputs["x"]))
    for name in ("y", "dx"):
        assert results[name].isnan().sum(-1).tolist() == [0] * 4 + [77] + [0] * 4


@pytest.mark.parametrize("width", [64, 77])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_equals_its_contiguous_copy(device, layout, width):
    inputs = random_inputs(4, 3, 5, width, device=device)
    dy = torch.randn_like(inputs["x"])
    views = {
        name: LAYOUTS[layout](t.expand_as(dy))[(0,) * (4 - t.dim())] for name, t in inputs.items()
    }
    assert_same_bits(run_norm(views, LAYOUTS[layout](dy)), run_norm(inputs, dy))


def test_the_gradient_of_a_plain_sum(device):
    inputs = random_inputs(50, 256, device=device)
    ones = torch.ones((), dtype=torch.bfloat16, device=device).expand(50, 256)
    assert_same_bits(run_norm(inputs, ones), run_norm(inputs, ones.contiguous()))


def test_signatures_and_defaults_are_those_of_pytorch(device):
    x = 1e-3 * torch.randn(2, 3, 4, 5, device=device)
    weight, bias = torch.randn(2, 4, 5, device=device)
    torch.testing.assert_close(
        rapt.layer_norm(x, [4, 5], weight, bias), functional.layer_norm(x, [4, 5], weight, bias)
    )
    for t, w in ((x, weight), (x.bfloat16(), weight.bfloat16())):
        torch.testing.assert_close(rapt.rms_norm(t, (4, 5), w), functional.rms_norm(t, (4, 5), w))


@pytest.mark.parametrize("shape", [(0, 24), (3, 0)])
def test_empty_tensors(device, shape):
    inputs = random_inputs(*shape, device=device)
    results = run_norm(inputs, inputs["x"])
    assert results["y"].shape == results["dx"].shape == shape
    assert results["dweight"].tolist() == results["dbias"].tolist() == [0] * shape[1]


def test_more_than_2_to_the_31_elements(gpu):
    x = torch.empty(2**21 + 3, 1024, dtype=torch.bfloat16, device=gpu).normal_()
    inputs = random_inputs(1, 1024, device=gpu)
    dy = torch.zeros_like(x)
    dy[-1].normal_()
    results = run_norm(inputs | {"x": x}, dy)
    for name, expected in run_norm(inputs | {"x": x[-1:]}, dy[-1:]).items():
        assert torch.equal(results[name][-len(expected) :], expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input": None}, TypeError, "input must be a tensor"),
        ({"input": torch.zeros(2, 3, dtype=torch.float64)}, TypeError, "input is torch.float64"),
        ({"normalized_shape": (2,)}, ValueError, r"normalized_shape is \(2,\), .* \(2, 3\)"),
        ({"normalized_shape": ()}, ValueError, r"normalized_shape is \(\)"),
        ({"normalized_shape": torch.ones(3)}, TypeError, "normalized_shape is a tensor"),
        ({"weight": torch.ones(1, 3)}, ValueError, r"weight has shape \(1, 3\)"),
        ({"bias": torch.ones(3, dtype=torch.int64)}, TypeError, "bias has dtype int64"),
        ({"bias": 1e-5}, TypeError, "bias must be a tensor"),
        ({"eps": -1.0}, ValueError, "eps is -1"),
    ],
)
def test_a_slip_names_its_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        rapt.layer_norm(**{"input": torch.zeros(2, 3), "normalized_shape": 3} | arguments)
