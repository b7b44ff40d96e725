"""A process that is threaded, long-lived, short of memory or forked."""

import itertools
import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import BF16, FP16, FP32, Case, check, for_reference, random_dout, require, run
from processes import python

import rapt
from rapt import _core, accuracy, system

pytestmark = pytest.mark.stress


def test_eight_threads_on_their_own_streams(device):
    """Pairs of threads share kernels, which they ask for at the same moment."""
    variants = [
        Case(d=48, causal=True, h=4, hk=2),
        Case(d=48, dtype=FP16, sq=90, b=5, q_side="packed", k_side="packed", dropout_p=0.1),
        Case(d=48, sq=150, b=2, bias="hqk", mask="bk"),
        Case(d=48, dtype=FP32, sq=2, sk=900, b=3, k_side="used"),
    ]
    problems = [case.but(seed=seed).arguments(device) for case in variants for seed in (1, 2)]
    douts = [random_dout(arguments) for arguments in problems]
    backend = getattr(torch, device.type)
    backend.synchronize()
    start = threading.Barrier(len(problems))

    def work(arguments, dout):
        with backend.stream(backend.Stream()):
            start.wait()
            return [run(arguments, dout) for _ in range(25 if device.type == "cuda" else 2)]

    with ThreadPoolExecutor(len(problems)) as pool:
        attempts = list(pool.map(work, problems, douts))
    backend.synchronize()
    for arguments, dout, results in zip(problems, douts, attempts, strict=True):
        expected = accuracy.expect(for_reference(arguments), dout)
        for extreme in (torch.amin, torch.amax):
            over_attempts = {x: torch.stack([each[x] for each in results]) for x in results[0]}
            require({name: extreme(x, 0) for name, x in over_attempts.items()}, expected)
    rapt.check_errors()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_100_000_calls_with_changing_lengths_leave_nothing_behind(device, monkeypatch):
    on_gpu = device.type == "cuda"
    calls, longest = (100_000, 1000) if on_gpu else (4000, 40)
    monkeypatch.setattr(_core, "new_empty_strided", torch.Tensor.new_empty_strided)
    x = torch.randn(2, longest, 2, 64, dtype=BF16, device=device)
    offsets = (
        torch.arange(longest + 1, device=device)[:, None] * torch.arange(3, device=device) // 2
    )

    def train(length):
        y = x[:, :length].requires_grad_()
        return torch.autograd.grad(rapt.attention(y, y, y, causal=True), y, y)[0]

    def prefill(length):
        y = x[0, :length]
        return rapt.attention(y, y, y, cu_seqlens_q=offsets[length], cu_seqlens_k=offsets[length])

    def decode(length):
        return rapt.attention(x[:, :1], x[:, :length], x[:, :length])

    def footprint():
        rapt.check_errors()
        return system.kernel_counts(), torch.cuda.memory_allocated() if on_gpu else 0

    before = system.kernel_counts()
    for length, kind in itertools.product(range(1, longest + 1), (train, prefill, decode)):
        kind(length)
    settled, resident = footprint(), resident_bytes()
    assert system.kernel_counts().loaded - before.loaded <= 30, "each kind has a few length classes"

    rng = random.Random(0)
    for kind in rng.choices([train, prefill, decode], [1, 5, 14], k=calls):
        kind(rng.randint(1, longest))
    kernels, memory = footprint()
    assert kernels == settled[0]
    assert memory <= settled[1]  # It can fall: autograd's thread frees a gradient in its own time.
    assert resident_bytes() - resident < 2**22
    check(dict(q=x[:, :1], k=x, v=x), dout=None)


def test_a_call_works_after_one_that_ran_out_of_memory(device):
    arguments = Case().arguments(device)
    batch = 2**16 if device.type == "cuda" else 2**26  # The output takes 256 GiB, or 256 TiB.
    vast = arguments["q"][:, :1].expand(batch, 2**14, -1, -1)
    with pytest.raises(RuntimeError, match=r"out of memory|allocate memory"):
        rapt.attention(vast, vast, vast)
    check(arguments)


def test_any_allocation_may_be_the_one_that_fails(device, monkeypatch):
    arguments = Case(b=3, sq=150, bias="hqk", mask="bk", k_side="used", q_offset=0).arguments(
        device
    )
    dout, allocate = random_dout(arguments), _core.new_empty_strided
    expected = accuracy.expect(for_reference(arguments), dout)

    def failing_after(count):
        left = iter(range(count))

        def allocate_or_fail(*arguments, **options):
            if next(left, None) is None:
                raise torch.OutOfMemoryError("out of memory")
            return allocate(*arguments, **options)

        return allocate_or_fail

    for count in itertools.count():
        with monkeypatch.context() as patch:
            patch.setattr(_core, "new_empty_strided", failing_after(count))
            try:
                run(arguments, dout)
                break
            except torch.OutOfMemoryError:
                pass
        require(run(arguments, dout), expected)
    assert count >= 7, "out, lse, saved and four gradients are allocated"


FORK = """
import os, sys, torch, rapt

def attend():
    v = torch.arange(300.0, device=sys.argv[1]).half()[None, :, None, None].expand(1, 300, 2, 64)
    v = v.contiguous().requires_grad_()
    out = rapt.attention(0 * v.detach(), v.detach(), v)
    out.sum().backward()
    torch.testing.assert_close((out, v.grad), (torch.full_like(v, 149.5), torch.ones_like(v)))

children = []
for _ in range(2):
    if (child := os.fork()) == 0:
        attend()
        os._exit(0)
    children.append(child)
attend()
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""


def test_children_that_are_forked_after_the_import(device):
    python("-c", FORK, device.type, timeout=120)
