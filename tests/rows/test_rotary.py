"""`rapt.rotary` against its formula."""

from functools import partial

import pytest
import torch
from row_cases import LAYOUTS, assert_same_bits, randn

import rapt
from rapt import accuracy, reference

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def tables(*shape, device, dtype=SINGLE):
    angles = 7 * torch.rand(shape, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def run(x, cos, sin, dy, norm_weight=None, **options):
    inputs = {"x": x, "norm_weight": norm_weight}
    return accuracy.evaluate_rows(partial(rapt.rotary, cos=cos, sin=sin, **options), inputs, dy)


def check(x, cos, sin, norm_weight=None, **options):
    dy = torch.randn_like(x)
    results = run(x, cos, sin, dy, norm_weight, **options)
    expected = accuracy.expect_rotary({"x": x, "norm_weight": norm_weight}, cos, sin, dy, **options)
    wrong = accuracy.mismatches(results, expected)
    assert not wrong, wrong
    assert results["y"].dtype == x.dtype
    assert results["y"].is_contiguous()
    return results


# On a GPU, a partner is found in the thread's registers, in vectors, or element by element.
@pytest.mark.parametrize(
    ("dim", "pairs", "interleaved", "dtype", "table_type", "weight_type"),
    [
        (128, 64, False, BRAIN, SINGLE, None),
        (128, 64, False, BRAIN, SINGLE, BRAIN),
        (128, 32, False, BRAIN, BRAIN, SINGLE),
        (80, 40, False, HALF, HALF, HALF),
        (72, 20, True, BRAIN, BRAIN, BRAIN),
        (80, 10, False, BRAIN, SINGLE, None),
        (1023, 300, True, SINGLE, HALF, SINGLE),
    ],
)
def test_matches_the_formula(device, dim, pairs, interleaved, dtype, table_type, weight_type):
    x = randn(2, 13, 19, dim, device=device, dtype=dtype)
    cos, sin = tables(20, pairs, device=device, dtype=table_type)
    weight = weight_type and randn(dim, device=device, dtype=weight_type)
    y = check(x, cos, sin, weight, interleaved=interleaved)["y"]
    assert weight is not None or torch.equal(y[..., 2 * pairs :], x[..., 2 * pairs :])


@pytest.mark.parametrize("dim", [1, 2, 7, 64, 1024])
@pytest.mark.parametrize("interleaved", [False, True])
def test_any_head_size_with_a_norm_that_has_no_weight(dim, interleaved):
    x = randn(5, 3, dim, device="cpu", dtype=SINGLE)
    check(x, *tables(5, dim // 2, device="cpu"), eps=1e-5, interleaved=interleaved)


@pytest.mark.parametrize(
    ("shape", "table", "positions"),
    [
        ((37, 4), (50,), (37,)),
        ((3, 9, 4), (50,), (3, 9)),
        ((3, 9, 4), (50,), (3, 1)),
        ((3, 9, 1), (50,), ()),
        ((3, 9, 4), (3, 9), None),
        ((3, 9, 4), (1, 11), None),
        ((2, 3, 9, 4), (2, 1, 50), (3, 9)),
    ],
)
def test_positions_and_tables_of_each_sequence(device, shape, table, positions):
    x, weight = randn(*shape, 128, device=device), randn(128, device=device)
    if positions is not None:
        dtype = torch.int32 if len(positions) == 1 else torch.int64
        positions = torch.randint(50, positions, device=device, dtype=dtype)
    check(x, *tables(*table, 64, device=device), weight, positions=positions)


def test_a_cta_sums_the_weights_gradient_over_many_rows(gpu):
    x, weight = randn(2, 2001, 40, 128, device=gpu), randn(128, device=gpu)
    check(x, *tables(2001, 64, device=gpu), weight)


def test_agrees_with_append_kv(device):
    k = randn(2, 5, 3, 128, device=device)
    cos, sin = tables(16, 64, device=device)
    lengths = torch.tensor([0, 7], device=device, dtype=torch.int32)
    caches = torch.zeros(2, 2, 16, 3, 128, device=device, dtype=BRAIN)
    _, q = rapt.append_kv(*caches, k, k, seqlens_k=lengths, rotary_cos=cos, rotary_sin=sin, q=k)
    positions = lengths[:, None] + torch.arange(5, device=device)
    torch.testing.assert_close(rapt.rotary(k, cos, sin, positions=positions), q)


@pytest.mark.parametrize("layout", ["permuted", "transposed"])
def test_any_strides(device, layout):
    x, dy = randn(2, 4, 3, 5, 128, device=device)
    (cos, sin), weight = tables(3, 64, device=device), randn(128, device=device)
    moved = [LAYOUTS[layout](t) for t in (x, dy)]
    if layout == "transposed":
        cos, sin, weight = (t.repeat_interleave(2, -1)[..., ::2] for t in (cos, sin, weight))
    expected = accuracy.expect_rotary({"x": x, "norm_weight": weight}, cos, sin, dy)
    assert not accuracy.mismatches(run(moved[0], cos, sin, moved[1], weight), expected)


def test_heads_of_any_size_are_normalised(device):
    sizes = torch.tensor([1e-30, 1e-10, 1, 1e25, 1e37], device=device).view(5, 1, 1)
    x = (sizes * torch.randn(5, 3, 128, device=device)).to(BRAIN)
    (cos, sin), weight = tables(5, 64, device=device), randn(128, device=device)
    y = rapt.rotary(x, cos, sin, norm_weight=weight, eps=0.0)
    expected = reference.rotary(x.double(), cos, sin, norm_weight=weight, eps=0.0)
    torch.testing.assert_close(y, expected.to(BRAIN))


def test_gradients_repeat_with_any_number_of_threads(device):
    x, dy = randn(2, 4, 100, 8, 128, device=device)
    call = partial(run, x, *tables(100, 64, device=device), dy, randn(128, device=device))
    first, threads = call(), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert_same_bits(call(), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 0, 2), (2, 5, 0)])
def test_nothing_to_turn(device, shape):
    x, weight = randn(*shape, 128, device=device), randn(128, device=device)
    results = run(x, *tables(5, 64, device=device), x, weight)
    assert results["y"].shape == results["dx"].shape == x.shape
    assert not results["dnorm_weight"].any()


def test_without_a_norm_x_is_not_kept(device):
    x = randn(5, 2, 128, device=device).requires_grad_()
    y = rapt.rotary(x, *tables(5, 64, device=device))
    assert all(t is None or t.shape == (5, 64) for t in y.grad_fn.saved_tensors)


@pytest.mark.parametrize("position", [-1, 9, 2**32 + 1])
def test_a_position_outside_the_tables_is_an_error(device, position):
    x, (cos, sin) = randn(2, 3, 4, 128, device=device), tables(9, 64, device=device)
    positions = torch.tensor([[0, 1, 8], [3, position, 5]], device=device)
    if device.type == "cpu":
        with pytest.raises(rapt.BadLengthsError, match=f"token 1 of sequence 1 at {position},"):
            rapt.rotary(x, cos, sin, positions=positions)
        return
    y = rapt.rotary(x, cos, sin, positions=positions)
    with pytest.raises(rapt.BadLengthsError, match="positions of rotary"):
        rapt.check_errors()
    good = positions != position
    assert y[~good].isnan().all()
    assert torch.equal(y[good], rapt.rotary(x, cos, sin, positions=positions * good)[good])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(5, 8)}, ValueError, "x has shape"),
        ({"x": torch.ones(5, 1, 1026)}, ValueError, "D from 1 to 1024"),
        ({"x": torch.ones(2, 6, 3, 8)}, ValueError, "a position for each of the 6 tokens"),
        ({"x": torch.ones(2, 5, 3, 8).int()}, TypeError, "x has dtype"),
        ({"cos": torch.ones(5, 8)}, ValueError, "R at most 4"),
        ({"cos": torch.ones(3, 5, 4)}, ValueError, "must broadcast to"),
        ({"cos": None}, TypeError, "cos must be a tensor"),
        ({"sin": torch.ones(5, 3)}, ValueError, "sin has shape"),
        ({"sin": torch.ones(5, 4).half()}, TypeError, "sin has dtype"),
        ({"positions": torch.zeros(2).long()}, ValueError, "positions has shape"),
        ({"positions": torch.zeros(5)}, TypeError, "positions has dtype"),
        ({"norm_weight": torch.ones(3, 8)}, ValueError, "norm_weight has shape"),
        ({"eps": -1.0}, ValueError, "eps is -1"),
        ({"interleaved": "yes"}, TypeError, "interleaved must be a bool"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"x": torch.ones(2, 5, 3, 8), "cos": torch.ones(5, 4), "sin": torch.ones(5, 4)}
    with pytest.raises(error, match=message):
        rapt.rotary(**arguments | changes)
