"""What the tests of the PyTorch front end share.

They check that arguments reach the kernels with the right meaning. The kernels' own accuracy is
the subject of tests/attention.
"""

import contextlib
import warnings
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import rapt
from rapt import _core, accuracy


def dtype_for(device):
    return torch.float16 if device.type == "cuda" else torch.float32


def normal(device, *shape, dtype=None):
    return torch.randn(shape, device=device, dtype=dtype or dtype_for(device), requires_grad=True)


def integers(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_near(actual, expected, roundings=8):
    """Every tensor in `actual` is within some roundings of the largest value expected of it.

    Inputs have unit variance, so that is the scale of a result that cancels to zero.
    """
    for index, (x, y) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        y = y.detach().double()
        largest = float(y.abs().nan_to_num(posinf=0).max()) if y.numel() else 0
        eps = max(torch.finfo(x.dtype).eps, 1e-6)  # In float32, the order of a sum matters more.
        wrong = accuracy.Expected(y, roundings * eps * max(largest, 1)).mismatch(x)
        assert wrong is None, f"result {index}: {wrong}"


def with_gradients(function, *arguments, **options):
    """The function's result, and the gradient of each argument that requires one."""
    out = function(*arguments, **options)
    leaves = tree_leaves((arguments, options))
    inputs = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    dout = torch.arange(out.numel(), device=out.device).view(out.shape).sin().half().to(out.dtype)
    return out, torch.autograd.grad(out, inputs, dout, materialize_grads=True)


def widened(values):
    def widen(x):
        if type(x) is not torch.Tensor or not x.is_floating_point():
            return x
        return x.detach().double().requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, widen, values)


def pytorch_sdpa(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch._C._nn.scaled_dot_product_attention(*arguments, **options)


@contextlib.contextmanager
def counting_calls():
    """Yields a list that gains an item for each forward pass that reaches Rapt's kernels."""
    calls = []

    def counting(function):
        def counted(*arguments):
            if isinstance(results := function(*arguments), tuple):
                calls.append(arguments)
            return results

        return counted

    counted = {name: counting(getattr(_core, name)) for name in ("forward", "try_forward")}
    with mock.patch.multiple(_core, **counted):
        yield calls


def memory_order(x):
    """The axes that hold more than one element, from the outermost in."""
    axes = [axis for axis, size in enumerate(x.shape) if size > 1 and x.numel()]
    return sorted(axes, key=x.stride, reverse=True)


@contextlib.contextmanager
def enabled_afresh():
    """`rapt.enable()` with no memory of earlier calls. Afterwards, the list has its warnings."""
    from rapt import _routing  # It imports PyTorch's compiler.

    def forget():
        _routing._noticed.clear()
        _routing.not_compiled.clear()
        _routing.verdicts.clear()
        _routing.shortcuts.clear()
        _routing._plan_refusal.cache_clear()

    notices = []
    forget()
    try:
        with rapt.enable(), warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            yield notices
    finally:
        forget()
    notices += [str(warning.message) for warning in seen if "Rapt" in str(warning.message)]


def check_routed(run, calls_expected=1):
    """`run` gives the same with Rapt as without, and reaches Rapt only while it is enabled."""
    with counting_calls() as calls:
        expected = run()
        with rapt.enable():
            actual = run()
        run()
    assert len(calls) == calls_expected
    assert_near(actual, expected, roundings=16)


def check_left_to_pytorch(run, reason):
    """`run` gives the same bits with Rapt as without, and one notice however often it runs."""
    torch.manual_seed(1)
    expected = run()
    with counting_calls() as calls, enabled_afresh() as notices:
        run()
        torch.manual_seed(1)
        actual = run()
    assert len(notices) == 1
    assert reason in notices[0]
    assert not calls
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
