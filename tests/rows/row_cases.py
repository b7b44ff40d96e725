"""What the tests of softmax and the norms share."""

from functools import partial

import torch

import rapt
from rapt import accuracy

DTYPES = [torch.float16, torch.bfloat16, torch.float32]

# On a GPU these reach every kind of team: lanes, a warp, a block, a cluster, and two passes.
WIDTHS = [1, 3, 8, 24, 77, 127, 128, 768, 1001, 4096, 4097, 12288, 30001, 65536, 70001, 262144]
WIDTHS += [300001, 1000003]

# Each holds the values of the (4, 3, rows, width) tensor that it is given, in other memory.
LAYOUTS = {
    "offset": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "padded": lambda x: _within(x, (*x.shape[:-1], x.shape[-1] + 8)),
    "padded_oddly": lambda x: _within(x, (*x.shape[:-1], x.shape[-1] + 3)),
    "sliced": lambda x: _within(x, (*x.shape[:-2], x.shape[-2] + 8, x.shape[-1])),
    "permuted": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "transposed": lambda x: x.mT.contiguous().mT,
}


def _within(x, shape):
    around = x.new_full(shape, torch.nan if x.is_floating_point() else True)
    return around[tuple(map(slice, x.shape))].copy_(x)


def rows_for(width):
    """Enough rows for every phase of an odd width, where that is cheap."""
    return 37 if width < 5000 else 9 if width < 100000 else 3


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def run_softmax(x, dy, mask=None, **options):
    return accuracy.evaluate_rows(partial(rapt.softmax, mask=mask, **options), {"x": x}, dy)


def check_softmax(x, mask=None, **options):
    dy = torch.randn_like(x)
    results = run_softmax(x, dy, mask, **options)
    expected = accuracy.expect_softmax(x, dy, mask, **options)
    wrong = accuracy.mismatches(results, expected)
    assert not wrong, wrong
    assert results["y"].dtype == results["dx"].dtype == x.dtype
    return results


def run_norm(inputs, dy, centred=True, eps=1e-5, dsum=None):
    """y has the type of `dy`."""

    def norm(x, **others):
        function = rapt.layer_norm if centred else rapt.rms_norm
        out_dtype = None if dy.dtype == x.dtype else dy.dtype
        return function(x, x.shape[-1:], **others, eps=eps, out_dtype=out_dtype)

    return accuracy.evaluate_rows(norm, inputs, dy, dsum)


def check_norm(x, weight=None, bias=None, centred=True, eps=1e-5, out_dtype=None, **fused):
    inputs = {"x": x, "weight": weight, "bias": bias} | fused
    dy = torch.randn_like(x, dtype=out_dtype)
    dsum = torch.randn_like(x + fused["residual"]) if "residual" in fused else None
    results = run_norm(inputs, dy, centred, eps, dsum)
    expected = accuracy.expect_norm(inputs, dy, dsum, eps=eps, centred=centred)
    wrong = accuracy.mismatches(results, expected)
    assert not wrong, wrong
    assert results["y"].dtype == (out_dtype or x.dtype)
    if dsum is not None:
        torch.testing.assert_close(results["sum"], x + fused["residual"], rtol=0, atol=0)
    return results


def assert_same_bits(results, others):
    unlike = [name for name in results if not torch.equal(results[name], others[name])]
    assert not unlike, unlike
