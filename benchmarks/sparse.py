"""Times attention to chosen keys, and latent attention, in bfloat16 on a GPU.

Each case is also checked on a few queries against the plain formula. FLOPs count every chosen key,
and five products in backward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from named_cases import parse_options
from torch import Tensor

import rapt
from rapt.bench import race, report

Arguments = dict[str, Any]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAGE = 64


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def tokens(heads: int, queries: int, keys: int, training: bool = False) -> Arguments:
    """Each query has the same 2048 random keys, moved round the sequence by a random distance."""
    moves = torch.randint(keys, (1, queries, 1, 1), device=DEVICE)
    return {
        "q": random(1, queries, heads, 576).requires_grad_(training),
        "k": random(1, keys, 1, 576).requires_grad_(training),
        "v": None,
        "value_dim": 512,
        "key_indices": ((torch.randperm(keys, device=DEVICE)[:2048] + moves) % keys).int(),
    }


def blocks(batch: int = 4, length: int = 16384) -> Arguments:
    """Each query and key head has 16 random blocks of those that it can see, or all of them."""
    positions = torch.arange(length, device=DEVICE)
    hidden = positions[::64] > positions.view(-1, 1, 1)
    best = (
        torch.rand(batch, length, 4, length // 64, device=DEVICE).masked_fill_(hidden, -1).topk(16)
    )
    return {
        "q": random(batch, length, 64, 128),
        "k": random(batch, length, 4, 128),
        "v": random(batch, length, 4, 128),
        "key_indices": torch.where(best.values < 0, -1, best.indices).int(),
        "index_block": 64,
        "causal": True,
    }


def latent(batch: int, heads: int, queries: int, keys: int) -> Arguments:
    pages = batch * keys // PAGE
    return {
        "q": random(batch, queries, heads, 576),
        "k": random(pages, PAGE, 1, 576),
        "v": None,
        "value_dim": 512,
        "page_table": torch.randperm(pages, device=DEVICE).int().view(batch, -1),
        "seqlens_k": torch.full((batch,), keys, dtype=torch.int32, device=DEVICE),
        "causal": True,
    }


CASES: dict[str, Callable[[], Arguments]] = {
    "chosen-forward": partial(tokens, 128, 4096, 32768),
    **{
        f"chosen-backward-{n}k": partial(tokens, 64, n << 10, n << 10, True) for n in (4, 8, 16, 32)
    },
    "chosen-blocks": blocks,
    "latent-128h": partial(latent, 128, 128, 2, 4096),
    "latent-16h": partial(latent, 128, 16, 1, 4096),
    "latent-long": partial(latent, 4, 32, 1, 65536),
}


def plain(case: Arguments, q: Tensor, k: Tensor, query: int) -> Tensor:
    """The output of one query of the last sequence, in its last group of heads."""
    rows = k[case["page_table"][-1]].flatten(0, 1) if "page_table" in case else k[-1]
    values = rows[..., : case["value_dim"]] if case["v"] is None else case["v"][-1]
    keys = torch.arange(len(rows), device=DEVICE)
    if "key_indices" in case:
        entries = case["key_indices"][-1, query, -1]
        keys = keys.view(-1, case.get("index_block", 1))[entries[entries >= 0]].flatten()
    if case.get("causal"):
        keys = keys[keys <= query + len(rows) - q.shape[1]]
    heads = q[-1, query, -q.shape[2] // k.shape[2] :].float()
    scores = heads @ rows[keys, -1].float().T * q.shape[-1] ** -0.5
    return scores.softmax(-1) @ values[keys, -1].float()


def error(case: Arguments) -> float:
    """The largest error of the output or a gradient, over that tensor's largest element."""
    q, k = case["q"], case["k"]
    queries = sorted({0, q.shape[1] // 3, q.shape[1] - 1})
    expected = torch.stack([plain(case, q, k, query) for query in queries])
    got = rapt.attention(**case)[-1, queries, -expected.shape[1] :]
    pairs = list(zip(got, expected, strict=True))
    if q.requires_grad:
        dout = torch.randn_like(got)
        gradients = (torch.autograd.grad(x, (q, k), dout.to(x.dtype)) for x in (got, expected))
        pairs += zip(*gradients, strict=True)
    return torch.stack([(a - b).abs().max().float() / b.abs().max() for a, b in pairs]).max().item()


def measure(case: Arguments) -> tuple[float, float]:
    """Microseconds and FLOPs: of backward alone if there are gradients, and else of forward."""
    q, k = case["q"], case["k"]
    call: Callable[[], Any] = partial(rapt.attention, **case)
    out = call()
    products = q.shape[-1] + out.shape[-1]
    if q.requires_grad:
        call = partial(torch.autograd.grad, out, (q, k), torch.randn_like(out), retain_graph=True)
        products = 2 * products + q.shape[-1]
    if "key_indices" in case:
        keys = case["key_indices"].shape[-1] * case.get("index_block", 1)
    else:
        keys = case["page_table"].shape[-1] * PAGE
    return race({"rapt": call}, DEVICE)["rapt"], 2 * q.shape[:-1].numel() * keys * products


def main() -> None:
    options = parse_options(__doc__, CASES)
    print(report.machine(DEVICE), flush=True)
    for name in options.names:
        case = CASES[name]()
        time, flops = measure(case)
        rate = flops / time / 1e6
        print(f"{name:22}{time:10.1f} us{rate:7.1f} TFLOP/s   error {error(case):.4f}", flush=True)
        if options.explain:
            print(rapt.explain(**case), end="\n\n")


if __name__ == "__main__":
    main()
