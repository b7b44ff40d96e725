import pytest
import torch
from support import assert_near, normal, widened, with_gradients

from rapt.compat.cuequivariance import triangle_attention


def plain(q, k, v, bias, mask, scale):
    scores = (q @ k.mT * scale + bias).where(mask.bool(), -1e9)
    return scores.softmax(-1) @ v, scores.logsumexp(-1), scores.amax(-1)


def inputs(device):
    q, k, v = (normal(device, 2, 3, 2, 24, 32) for _ in "qkv")
    return q, k, v, normal(device, 2, 1, 2, 24, 24, dtype=torch.float32)


def test_a_row_with_no_key_averages_the_values(device):
    tensors = inputs(device)
    mask = (torch.rand(2, 3, 1, 1, 24, device=device) < 0.6).float()
    mask[1, 0] = 0
    out, gradients = with_gradients(triangle_attention, *tensors, mask, 0.2)
    actual = out, [x.to(out.dtype) for x in gradients]  # That of the bias is stored in float32.
    assert_near(actual, with_gradients(lambda *x: plain(*x)[0], *widened(tensors), mask, 0.2))
    assert_near(actual[0][1, 0, :, 5], tensors[2][1, 0].mean(-2))


def test_the_lse_and_the_maximum():
    tensors = inputs(torch.device("cpu"))
    mask = torch.rand(2, 3, 1, 1, 24) < 0.6
    mask[1, 0] = False
    actual = triangle_attention(*tensors, mask, return_aux=True)
    expected = plain(*widened(tensors), mask, 32**-0.5)
    for rows in ((0,), (1, 0)):  # Apart, since those of the empty row are huge.
        assert_near([x[rows] for x in actual], [x[rows] for x in expected])


def test_lengths_in_place_of_a_mask():
    tensors = [x[0] for x in inputs(torch.device("cpu"))]
    lengths = torch.tensor([7, 99, 0], dtype=torch.int32).view(3, 1, 1, 1)
    actual = triangle_attention(*tensors, return_aux=True, kv_lengths=lengths)
    expected = plain(*widened(tensors), torch.arange(24) < lengths, 32**-0.5)
    assert_near([x[0, :2] for x in actual], [x[:2] for x in expected])
    assert not any(x[0, 2].any() for x in actual)


def test_bad_shapes_are_named():
    q, k, v, bias = inputs(torch.device("cpu"))
    with pytest.raises(ValueError, match=r"bias has shape .* must be \(2, 1, 2, 24, 24\)"):
        triangle_attention(q, k, v, bias[0])
    with pytest.raises(ValueError, match="mask has shape"):
        triangle_attention(q, k, v, bias, bias)
    with pytest.raises(ValueError, match="mask and kv_lengths are both given"):
        triangle_attention(q, k, v, bias, bias, kv_lengths=bias)
