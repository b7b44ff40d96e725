"""Problems too large for the reference, checked on samples. The CPU takes small stand-ins."""

import pytest
import torch
from cases import BF16, require, run

import rapt
from rapt import _residual, accuracy

pytestmark = pytest.mark.stress


def test_more_than_2_to_the_31_elements(device, subtests):
    """Whole sequences are sampled: the first, the last, and those round 2^31 bytes and elements."""
    heads, head_size = 16, 128
    limit = 2**31 if device.type == "cuda" else 2**20
    tokens = limit // (heads * head_size)
    longest = 1000 if device.type == "cuda" else 150
    values = torch.randn(tokens + 6 * longest, heads, head_size, dtype=BF16, device=device)

    for sq, sk, training in [(longest, longest, True), (60, 60, True), (1, longest, False)]:
        with subtests.test(sq=sq, sk=sk):
            batch = tokens // sk + 2
            # All four are views of one buffer, a sequence apart.
            q, k, v, dout = (
                values[i * sk : (i + batch) * sk].unflatten(0, (batch, sk)) for i in range(4)
            )
            assert k.numel() > limit
            tensors = dict(q=q[:, :sq], k=k, v=v)
            tensors = {name: x.requires_grad_(training) for name, x in tensors.items()}
            results = run(dict(tensors, causal=True), dout if training else None)

            sample = [0, tokens // 2 // sk, batch - 2, batch - 1]
            results = {name: x[sample] for name, x in results.items()}
            arguments = {name: x[sample] for name, x in tensors.items()} | dict(causal=True)
            require(results, accuracy.expect(arguments, dout[sample] if training else None))


@pytest.mark.usefixtures("much_memory")
def test_heads_that_are_2_to_the_31_bytes_apart(device):
    """With lists, the rows of a tile are heads. A residual has one byte for each element."""
    length = 2**22 + 5 if device.type == "cuda" else 300
    q = torch.randn(1, 2, length, 64, dtype=BF16, device=device)
    k, v = (torch.randn(1, 1, 70, size, dtype=BF16, device=device) for size in (64, 512))
    lists = torch.randint(70, (1, length, 1, 3), device=device)

    def last_rows(first):
        options = dict(key_indices=lists[:, first:], layout="bhsd", return_lse=True)
        out, _ = rapt.attention(q[:, :, first:].contiguous(), k, v, **options)
        return [x[:, :, -100:].clone() for x in (out, _residual.carried(out).view(out.shape))]

    assert all(map(torch.equal, last_rows(0), last_rows(length - 100)))


def test_a_million_causal_tokens(device):
    """`dout` is zero outside the sampled rows, so they alone decide the whole of dk and dv."""
    length = 2**20 + 77 if device.type == "cuda" else 2**12 + 77
    q, k, v, noise = torch.randn(4, 1, length, 1, 64, dtype=BF16, device=device)
    edges = [0, 1, length // 16, length // 2, length - 78, length - 77, length - 1]
    rows = torch.cat([torch.tensor(edges), torch.randint(length, (9,))]).unique().to(device)
    dout = torch.zeros_like(noise).index_copy_(1, rows, noise[:, rows])
    arguments = {name: x.requires_grad_() for name, x in dict(q=q, k=k, v=v).items()}

    results = run(dict(arguments, causal=True), dout)
    assert results["out"].isfinite().all()
    assert results["dq"].count_nonzero() == results["dq"][:, rows].count_nonzero()
    results |= {name: results[name][:, rows] for name in ("out", "dq")}
    results["lse"] = results["lse"][..., rows]
    mask = torch.arange(length, device=device) <= rows[None, None, :, None]
    require(results, accuracy.expect(dict(arguments, q=q[:, rows], mask=mask), dout[:, rows]))
