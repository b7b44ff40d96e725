"""`rapt.cross_entropy` against PyTorch's, in float64."""

import pytest
import torch
from row_cases import assert_same_bits, randn
from torch.nn import functional

import rapt
from rapt import accuracy, reference

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def problem(rows, classes, device, dtype=BRAIN):
    """The targets include the first class, the last, and some that are ignored."""
    target = torch.randint(classes, (rows,), device=device)
    target[0], target[1], target[2::5] = 0, classes - 1, -100
    return 3 * randn(rows, classes, device=device, dtype=dtype), target


def run(x, target, dy, **options):
    return accuracy.evaluate_rows(lambda x: rapt.cross_entropy(x, target, **options), {"x": x}, dy)


def check(x, target, **options):
    dy = torch.randn(target.shape if options.get("reduction") == "none" else (), device=x.device)
    results = run(x, target, dy, **options)
    expected = accuracy.expect_cross_entropy(x, target, dy, **options)
    wrong = accuracy.mismatches(results, expected)
    assert not wrong, wrong
    assert (results["y"].dtype, results["dx"].dtype) == (SINGLE, x.dtype)
    # The rule allows one rounding of the largest element, which is more than most probabilities.
    exact = expected["dx"].value
    least = max(1e-5 * float(exact.abs().max()) / x.shape[-1], 1e-7 * (x.dtype == HALF))
    close = torch.isclose(results["dx"].double(), exact, rtol=0.01, atol=least)
    assert close.float().mean() > 0.999
    return results


# On a GPU, a row goes to a few lanes, to a CTA in one step, or to a CTA in many.
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(3, BRAIN), (3001, SINGLE), (50257, BRAIN), (151936, HALF)],
)
def test_any_number_of_classes(device, classes, dtype):
    check(*problem(37 if classes < 5000 else 9, classes, device, dtype), reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("weighted", "everything"), [(False, False), (True, False), (True, True)])
def test_options(device, reduction, weighted, everything):
    x, target = problem(9, 20001, device)
    options = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01} if everything else {}
    weight = torch.rand(20001, device=device) + 0.1 if weighted else None
    check(x, target.int() if weighted else target, weight=weight, reduction=reduction, **options)


@pytest.mark.parametrize("options", [{"label_smoothing": 1.0}, {"softcap": 30.0}, {"z_loss": 1e-4}])
def test_each_option_alone(options):
    x, target = problem(37, 77, "cpu", SINGLE)
    check(x, target.clamp(0), ignore_index=0, weight=torch.rand(77).half(), **options)


def test_many_rows_are_summed_alike_by_any_number_of_threads(device):
    x, target = problem(70001, 3, device)
    check(x, target)
    dy, threads = torch.ones((), device=device), torch.get_num_threads()
    first = run(x, target, dy)
    torch.set_num_threads(threads + 1)
    try:
        assert_same_bits(run(x, target, dy), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("shape", [(3,), (4, 3, 5, 6)])
def test_the_classes_are_on_the_axis_where_pytorch_has_them(shape):
    x = randn(*shape, device="cpu").requires_grad_()
    target = torch.randint(3, shape[:1] + shape[2:] if len(shape) > 1 else ())
    ours = rapt.cross_entropy(x, target, reduction="none")
    theirs = functional.cross_entropy(x.float(), target, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))


def test_a_view_gives_the_bits_of_its_copy(device):
    x, target = problem(9, 50304, device)
    x, target = x[:, :50257], (target % 50257).repeat_interleave(2)[::2]
    dy = torch.ones((), device=device)
    assert_same_bits(run(x, target, dy), run(x.contiguous(), target.contiguous(), dy))


@pytest.mark.parametrize("offset", [-3e38, -1e6, 1e6, 3e38])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_an_offset_of_a_whole_row_costs_no_accuracy(device, offset, smoothing):
    x, target = problem(9, 3001, device, SINGLE)
    x, options = x + offset, {"label_smoothing": smoothing, "reduction": "none"}
    dy, centred = torch.ones(9, device=device), x - x.amax(-1, keepdim=True)
    expected = accuracy.expect_cross_entropy(centred, target, dy, **options)
    assert not accuracy.mismatches(run(x, target, dy, **options), expected)


def test_infinities_and_nans_act_as_in_pytorch_except_in_ignored_rows(device):
    x, _ = problem(7, 3001, device, SINGLE)
    target = torch.tensor([5, 2000, 5, 5, 5, -100, 5], device=device)
    x[:2, 100:], x[2], x[3, 7], x[4:6, 9] = -torch.inf, -torch.inf, torch.inf, torch.nan
    results = run(x, target, torch.ones(7, device=device), reduction="none")
    expected = reference.cross_entropy(x.double(), target, reduction="none").float()
    torch.testing.assert_close(results["y"], expected, equal_nan=True)
    assert results["dx"][[0, 1, 6]].isfinite().all()
    assert results["dx"][2:5].isnan().all()
    assert not results["dx"][5].any()


@pytest.mark.parametrize("rows", [0, 4])
def test_no_row_counts(device, rows):
    x, target = randn(rows, 3, device=device), torch.full((rows,), -100, device=device)
    results = run(x, target, torch.ones((), device=device))
    assert results["y"].isnan()
    assert not results["dx"].any()
    assert rapt.cross_entropy(x, target, reduction="sum") == 0


@pytest.mark.parametrize("label", [-1, 3, 2**32])
def test_a_target_out_of_range_is_an_error(device, label):
    x, target = randn(3, 3, device=device).requires_grad_(), torch.tensor([2, label, 0]).to(device)
    if device.type == "cpu":
        with pytest.raises(rapt.BadLengthsError, match=f"target is {label} in row 1"):
            rapt.cross_entropy(x, target)
        return

    def reported(result):
        with pytest.raises(rapt.BadLengthsError, match="target of cross_entropy"):
            rapt.check_errors()
        return result

    assert reported(rapt.cross_entropy(x, target)).isnan()
    losses = reported(rapt.cross_entropy(x, target, reduction="none"))
    (dx,) = reported(torch.autograd.grad(losses.sum(), x))
    assert losses.isnan().tolist() == dx.isnan().all(-1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a tensor"),
        ({"logits": torch.ones(())}, ValueError, "logits has shape"),
        ({"logits": torch.ones(2, 5).long()}, TypeError, "logits has dtype"),
        ({"target": torch.ones(2, 5)}, TypeError, "target has dtype"),
        ({"target": torch.ones(3).long()}, ValueError, "target has shape"),
        ({"logits": torch.ones(2, 3, 5), "target": torch.ones(2, 3).long()}, ValueError, "flatten"),
        ({"weight": torch.ones(4)}, ValueError, "weight has shape"),
        ({"weight": torch.ones(5, requires_grad=True)}, ValueError, "weight requires"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"softcap": 0.0}, ValueError, "softcap is 0"),
        ({"z_loss": float("nan")}, ValueError, "z_loss is nan"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        rapt.cross_entropy(**{"logits": torch.ones(2, 5), "target": torch.ones(2).long()} | changes)
