import math

import pytest
import torch
from row_cases import (
    DTYPES,
    LAYOUTS,
    WIDTHS,
    assert_same_bits,
    check_softmax,
    randn,
    rows_for,
    run_softmax,
)
from sampling import crossed

import rapt


def random_mask(*shape, device):
    return torch.rand(shape, device=device) > 0.3


KINDS = {
    "bfloat16-mask": (torch.bfloat16, True, False),
    "float16-causal": (torch.float16, False, True),
    "float32-both": (torch.float32, True, True),
}


@pytest.mark.parametrize(("kind", "width"), crossed(KINDS, WIDTHS))
def test_any_width(device, kind, width):
    dtype, masked, causal = KINDS[kind]
    rows = rows_for(width)
    mask = random_mask(rows, width, device=device) if masked else None
    x = 4 * randn(2, rows, width, device=device, dtype=dtype)
    y = check_softmax(x, mask, scale=0.7, causal=causal)["y"]
    if masked:
        assert not y.masked_select(~mask).any()


@pytest.mark.parametrize("width", [40, 45, 8200])
@pytest.mark.parametrize(
    "shape", [(), (1,), (-1,), (5, 1), (3, 1, -1), (2, 1, 1, -1), (2, 1, 5, -1), (1, 3, 5, -1)]
)
def test_mask_broadcasts(device, width, shape):
    mask = random_mask(*(width if size < 0 else size for size in shape), device=device)
    check_softmax(randn(2, 3, 5, width, device=device), mask)


def test_a_mask_too_large_for_the_cache(gpu):
    mask = random_mask(2, 1, 900, 20001, device=gpu)
    x = randn(2, 3, 900, 20001, device=gpu)
    assert torch.equal(rapt.softmax(x, mask), rapt.softmax(x, mask.expand_as(x).contiguous()))


@pytest.mark.parametrize(("rows", "width"), [(2, 6), (7, 3), (64, 64), (300, 129), (130, 2056)])
def test_causal_rows_end_at_the_last_key_and_do_not_read_what_they_hide(device, rows, width):
    x, dy = (randn(3, rows, width, device=device) for _ in range(2))
    check_softmax(x, causal=True)
    hidden = torch.arange(width) > torch.arange(rows)[:, None] + width - rows
    poisoned = [t.masked_fill(hidden.to(device), math.nan) for t in (x, dy)]
    results = run_softmax(*poisoned, causal=True)
    assert_same_bits(results, run_softmax(x, dy, causal=True))
    assert torch.equal(results["y"][0].cpu() == 0, hidden)


@pytest.mark.parametrize("width", [70, 70001])
def test_a_row_with_nothing_visible_gives_zeros(device, width):
    mask = random_mask(4, width, device=device)
    mask[0] = False
    x = randn(4, width, device=device)
    x[3] = -math.inf
    results = check_softmax(x, mask)
    assert not results["y"][::3].any()
    assert not results["dx"][::3].any()


def test_hidden_values_and_their_gradients_do_not_matter(device):
    mask = random_mask(9, 77, device=device)
    x, dy = (randn(9, 77, device=device) for _ in range(2))
    results = run_softmax(x.where(mask, math.nan), dy.where(mask, math.inf), mask)
    assert_same_bits(results, run_softmax(x, dy, mask))


def test_nan_fills_its_own_row_only(device):
    x = randn(9, 77, device=device)
    x[4, [0, -1]] = math.nan
    assert rapt.softmax(x).isnan().sum(-1).tolist() == [0] * 4 + [77] + [0] * 4


@pytest.mark.parametrize("value", [torch.finfo().min, -65536.0, 98304.0**2, torch.finfo().max])
def test_equal_scores_of_any_size_weigh_the_same(device, value):
    x = torch.full((2, 5), value, device=device)
    y = rapt.softmax(x, torch.arange(5, device=device) != 3, scale=0.9)
    assert y.tolist() == [[0.25, 0.25, 0.25, 0, 0.25]] * 2


@pytest.mark.parametrize("width", [2048, 400000])
def test_scores_that_climb_fall_or_jump(device, width):
    climb = torch.linspace(-300, 300, width, device=device)
    jump = torch.zeros_like(climb)
    jump[-3] = 200
    check_softmax(torch.stack([climb, -climb, jump]))


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e4])
def test_odd_scales(device, scale):
    check_softmax(randn(5, 5, device=device, dtype=torch.float32), scale=scale, causal=True)


@pytest.mark.parametrize("width", [64, 77])
@pytest.mark.parametrize(("layout", "dtype"), crossed(LAYOUTS, DTYPES[1:]), ids=str)
def test_a_view_equals_its_contiguous_copy(device, layout, width, dtype):
    x, dy = (randn(4, 3, 5, width, device=device, dtype=dtype) for _ in range(2))
    mask = random_mask(4, 1, 5, width, device=device)
    views = [LAYOUTS[layout](t) for t in (x, dy, mask)]
    assert_same_bits(run_softmax(*views), run_softmax(x, dy, mask))


def test_backward_takes_a_broadcast_gradient_and_leaves_its_inputs_alone(device):
    x = randn(6, 300, device=device).requires_grad_()
    dy = randn(6, 1, device=device).expand(6, 300)
    y = rapt.softmax(x, causal=True)
    kept = {"y": y.detach().clone(), "dy": dy.contiguous()}
    (first,) = torch.autograd.grad(y, x, dy, retain_graph=True)
    dense = dy.contiguous()
    assert torch.equal(first, torch.autograd.grad(y, x, dense)[0])
    assert_same_bits({"y": y, "dy": dense}, kept)


@pytest.mark.parametrize("width", [2, 136])
def test_more_rows_than_a_grid_axis_holds(device, width):
    check_softmax(randn(70000, width, device=device))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (2, 0, 3)])
def test_empty_tensors(device, shape):
    x = randn(*shape, device=device)
    assert [t.shape for t in run_softmax(x, x, causal=True).values()] == [shape, shape]


@pytest.mark.usefixtures("much_memory")
def test_rows_further_apart_than_32_bits(gpu):
    x = torch.empty(4 * 2**30 + 77, dtype=torch.bfloat16, device=gpu).as_strided(
        (5, 77), (2**30, 1)
    )
    x.normal_()
    assert_same_bits(run_softmax(x, x), run_softmax(x.contiguous(), x.contiguous()))


@pytest.mark.usefixtures("much_memory")
def test_more_than_2_to_the_31_elements(gpu):
    x = torch.empty(2**21 + 3, 1025, dtype=torch.bfloat16, device=gpu).normal_()
    y = rapt.softmax(x)
    torch.testing.assert_close(y[-9:], x[-9:].softmax(-1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.zeros(3, dtype=torch.int32)}, TypeError, "x has dtype int32"),
        ({"x": torch.zeros(3, dtype=torch.float64)}, TypeError, "x is torch.float64"),
        ({"x": torch.zeros(())}, ValueError, "needs at least one axis"),
        ({"x": torch.zeros(3), "causal": True}, ValueError, "causal needs an axis of queries"),
        ({"mask": torch.ones(2, 3)}, TypeError, "mask has dtype float32, but must be bool"),
        ({"mask": torch.ones(3, 2) > 0}, ValueError, r"mask has shape \(3, 2\), .* \(2, 3\)"),
        ({"mask": torch.ones(1, 2, 3) > 0}, ValueError, "must broadcast"),
        ({"mask": 0.125}, TypeError, "mask must be a tensor"),
        ({"scale": math.inf}, ValueError, "scale is inf"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a float"),
    ],
)
def test_a_slip_names_its_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        rapt.softmax(**{"x": torch.zeros(2, 3)} | arguments)
