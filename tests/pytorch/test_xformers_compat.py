import pytest
import torch
from support import assert_near, counting_calls, normal, widened, with_gradients

from rapt.compat.xformers.ops import memory_efficient_attention, memory_efficient_attention_forward
from rapt.compat.xformers.ops.fmha import attn_bias as biases


def plain(q, k, v, bias=0, scale=None):
    """For (B, S, ..., D) inputs."""
    q, k, v = (x.movedim(1, -2) for x in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias
    return (scores.softmax(-1) @ v).movedim(-2, 1)


def blocks(device):
    return biases.BlockDiagonalMask.from_seqlens([2, 1], [3, 2], device=device)


def padded(kind, device):
    return kind.from_seqlens([2, 1], 3, [2, 1], device=device)


# Each bias, and the keys that each of three queries sees.
PATTERNS = {
    "top left": (lambda _: biases.LowerTriangularMask(), "10000 11000 11100"),
    "bottom right": (lambda _: biases.LowerTriangularFromBottomRightMask(), "11100 11110 11111"),
    "last keys": (
        lambda _: biases.LowerTriangularFromBottomRightMask().make_local_attention(2),
        "01100 00110 00011",
    ),
    "window": (lambda _: biases.LocalAttentionFromBottomRightMask(1, 1), "01110 00111 00011"),
    "blocks": (blocks, "11100 11100 00011"),
    "causal blocks": (lambda x: blocks(x).make_causal(), "10000 11000 00010"),
    "blocks from the end": (
        lambda x: blocks(x).make_causal_from_bottomright(),
        "11000 11100 00011",
    ),
    "local blocks": (lambda x: blocks(x).make_local_attention(1), "10000 01000 00010"),
    "local blocks from the end": (
        lambda x: blocks(x).make_local_attention_from_bottomright(2),
        "11000 01100 00011",
    ),
    "padded": (lambda x: padded(biases.BlockDiagonalPaddedKeysMask, x), "110000 110000 000100"),
    "causal padded": (
        lambda x: padded(biases.BlockDiagonalCausalWithOffsetPaddedKeysMask, x),
        "100000 110000 000100",
    ),
}


def check_pattern(name, device):
    make, rows = PATTERNS[name]
    dense = torch.tensor([[float(x) for x in row] for row in rows.split()], device=device).log()
    bias = make("cpu").to(device)
    assert torch.equal(bias.materialize((1, 2, *dense.shape), device=device)[0, 1], dense)
    tensors = [normal(device, 1, dense.shape[axis], 2, 64) for axis in (0, 1, 1)]
    assert_near(
        with_gradients(memory_efficient_attention, *tensors, bias),
        with_gradients(plain, *widened(tensors), dense),
    )


@pytest.mark.parametrize("name", PATTERNS)
def test_each_bias_object_hides_its_keys(name):
    check_pattern(name, torch.device("cpu"))


def test_packed_sequences_on_a_gpu(gpu):
    check_pattern("causal blocks", gpu)


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)], ids=["BMK", "BMHK", "BMGHK"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_tensor_bias_in_each_layout(heads, causal):
    q, k, v = (
        torch.randn(2, n, *heads, d, requires_grad=True) for n, d in [(5, 8), (7, 8), (7, 4)]
    )
    bias = torch.randn(2, *heads, 5, 7, requires_grad=True)
    hidden = torch.ones(5, 7).tril().log() if causal else 0

    def actual(q, k, v, bias):
        bias = biases.LowerTriangularMask().add_bias(bias) if causal else bias
        return memory_efficient_attention(q, k, v, bias, 0.0, 0.3)

    def expected(q, k, v, bias):
        return plain(q, k, v, bias + hidden, 0.3)

    tensors = (q, k, v, bias)
    assert_near(with_gradients(actual, *tensors), with_gradients(expected, *widened(tensors)))
    assert actual(*tensors).is_contiguous()


def test_expanded_keys_are_shared_without_a_copy():
    q = torch.randn(2, 5, 2, 3, 16)
    k = torch.randn(2, 7, 2, 1, 16, requires_grad=True).expand(-1, -1, -1, 3, -1)
    with counting_calls() as calls:
        assert_near(memory_efficient_attention_forward(q, k, k), plain(q, k, k))
    assert calls[0][0][1].shape == (2, 7, 2, 16)
    assert_near(with_gradients(memory_efficient_attention, q, k, k), with_gradients(plain, q, k, k))


def test_batches_are_packed_and_split_again():
    batches = [torch.randn(2, 3, 2, 8), torch.randn(1, 5, 2, 8)]
    bias, x = biases.BlockDiagonalMask.from_tensor_list(batches)
    expected = [plain(x, x, x) for x in batches]
    assert_near(bias.split(memory_efficient_attention(x, x, x, bias)), expected)
    bias = biases.BlockDiagonalMask.from_seqlens([3, 3, 5], device="cpu")
    assert len(bias.split(x)) == 3
    bias._batch_sizes = [2, 1]  # As DINOv2 does.
    assert_near(bias.make_causal().split(x), batches)


def test_the_output_type_is_the_querys_or_the_one_asked_for():
    q = torch.randn(1, 9, 2, 16)
    with torch.autocast("cpu"):
        out = memory_efficient_attention(q, q, q)
    assert out.dtype == torch.float32
    assert_near(out, plain(*widened((q, q, q))))

    q = q.bfloat16().requires_grad_()
    out = memory_efficient_attention(q, q, q, output_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert not torch.equal(out, out.bfloat16().float())
    expected = memory_efficient_attention(q, q, q)
    assert_near(out.bfloat16(), expected)
    assert_near(*(torch.autograd.grad(x.sum(), q) for x in (out, expected)))


def test_bad_arguments_are_named():
    q = torch.ones(1, 4, 2, 8)
    for arguments, message in [
        ((q, q, q, "causal"), "attn_bias must be a tensor or"),
        ((q, q, q, torch.ones(1, 2, 4, 4).bool()), "attn_bias is torch.bool"),
        ((q, q, q, torch.ones(4, 4)), "with 4 axes"),
        ((q, q, q, blocks("cpu")), r"query starts with the axes \(1, 4\)"),
        ((q, q[:, :, :1], q), "must have query's heads"),
        ((q, q[0], q), "must all have 3, 4 or 5 axes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            memory_efficient_attention(*arguments)
