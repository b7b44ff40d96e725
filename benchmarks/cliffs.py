"""Times ordinary calls that lie between the shapes of `rapt bench`, which a plan can easily miss.

Unless a case says otherwise, it is inference in bfloat16 with 32 query heads on 8 key heads of 128.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from named_cases import parse_options
from torch import Tensor

import rapt
from rapt import accuracy
from rapt.bench import race, report
from rapt.bench.shape import AttentionShape
from rapt.bench.workload import parse_shape

Arguments = dict[str, Any]
DEVICE = torch.device("cuda")
LLAMA = "h=32 hk=8 d=128 inference"


def shaped(shape: str, **options: Any) -> Arguments:
    return AttentionShape(**parse_shape(shape)).arguments(DEVICE) | options


def integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets(lengths: Sequence[int]) -> Tensor:
    return integers([0, *itertools.accumulate(lengths)])


def ragged_keys() -> Arguments:
    return shaped(f"{LLAMA} b=8 s=32 sk=16384 causal", seqlens_k=integers([16384] + 7 * [1025]))


def prefill_with_decode(chunk: int, context: int) -> Arguments:
    queries, keys = [chunk] + 63 * [1], [context] + 63 * [512]
    made = shaped(f"{LLAMA} s={sum(queries)} sk={sum(keys)} causal")
    pages = torch.randperm(sum(keys) // 16, device=DEVICE).int().split([n // 16 for n in keys])
    return made | {
        "q": made["q"][0],
        "k": made["k"].view(-1, 16, 8, 128),
        "v": made["v"].view(-1, 16, 8, 128),
        "cu_seqlens_q": offsets(queries),
        "seqlens_k": integers(keys),
        "page_table": torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True),
    }


def long_and_tiny() -> Arguments:
    lengths = [16384] + 2000 * [8]
    made = shaped(f"h=16 s={sum(lengths)} d=64 causal")
    made |= {name: made[name][0].detach().requires_grad_() for name in "qkv"}
    return made | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets(lengths))


def masked_decode() -> Arguments:
    visible = torch.arange(8192, device=DEVICE) < 513
    return shaped(f"{LLAMA} b=16 s=1 sk=8192", mask=visible.repeat(16, 1, 1, 1))


def zeros_in_values() -> Arguments:
    made = shaped("b=4 h=16 s=2048 d=64 dtype=float32")
    return made | {"v": made["v"].detach().relu().requires_grad_()}


def odd_pool() -> Arguments:
    """One sequence, in a pool that has room for 64."""
    made = shaped("b=64 h=8 s=1 sk=4096 d=100 page=16")
    return made | {name: made[name][:1] for name in ("q", "page_table", "seqlens_k")}


CASES: dict[str, Callable[[], Arguments]] = {
    "ragged-keys": ragged_keys,
    "prefill-with-decode": partial(prefill_with_decode, 64, 65536),
    "long-prefill-with-decode": partial(prefill_with_decode, 2048, 8192),
    "long-and-tiny": long_and_tiny,
    "deterministic-one-key-head": partial(shaped, "h=32 hk=1 s=8192 d=128 causal deterministic"),
    "deterministic-few-queries": partial(shaped, f"{LLAMA} s=8 sk=65536 deterministic"),
    "masked-decode": masked_decode,
    "float32-decode": partial(shaped, f"{LLAMA} s=1 sk=32768 dtype=float32"),
    "float32-short": partial(shaped, "b=512 h=8 s=32 d=32 dtype=float32"),
    "float32-zeros": zeros_in_values,
    "fp8-lse": partial(shaped, "b=2 h=16 s=4096 d=128 causal dtype=float8_e4m3fn", return_lse=True),
    "heads-of-1024": partial(shaped, "b=2 h=4 s=1024 d=1024"),
    "decode-48": partial(shaped, "b=8 h=16 s=1 sk=8192 d=48 inference"),
    "odd-pool": odd_pool,
}


def explain(name: str) -> str:
    arguments = CASES[name]()
    arguments.pop("return_lse", None)
    return rapt.explain(**arguments)


def microseconds(arguments: Arguments) -> float:
    """Of forward, and of backward too if anything has a gradient."""
    call: Callable[[], Any] = partial(rapt.attention, **arguments)
    if inputs := list(accuracy.learned(arguments).values()):
        forward, dout = call, torch.randn_like(call())

        def call() -> object:
            return torch.autograd.grad(forward(), inputs, dout)

    return race({"rapt": call}, DEVICE)["rapt"]


def main() -> None:
    options = parse_options(__doc__, CASES)
    print(report.machine(DEVICE), flush=True)
    with ThreadPoolExecutor(len(options.names)) as pool:
        plans = list(pool.map(explain, options.names))
    for name, plan in zip(options.names, plans, strict=True):
        print(f"{name:28}{microseconds(CASES[name]()):9.1f} us", flush=True)
        if options.explain:
            print(plan, end="\n\n")


if __name__ == "__main__":
    main()
