"""Identical bits from run to run, and autograd's and CUDA's expectations of a call."""

import pytest
import torch
from cases import (
    FP32,
    Case,
    attention,
    check,
    for_reference,
    over,
    random_dlse,
    random_dout,
    require,
    require_same,
    run,
)

from rapt import accuracy


@pytest.fixture
def _global_switch():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_global_switch")
@over(
    [
        Case(),
        Case(b=2, bias="hqk", bias2="bk", sinks=True),
        *(Case(d=d, causal=True) for d in (40, 256, 320, 520)),
        Case(dtype=FP32),
    ],
    [dict(h=8, hk=2)],
)
def test_the_global_switch_gives_identical_bits(case, device):
    on_gpu = device.type == "cuda"
    arguments = case.but(sq=2048 if on_gpu else 400).arguments(device)
    arguments["deterministic"] = None
    dout = random_dout(arguments)
    first = run(arguments, dout)
    for attempt in range(30 if on_gpu else 3):
        if on_gpu:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.ones(2**20 * (attempt + 1), device=device).sin_().cos_()
        require_same(run(arguments, dout), first)


@over([Case(), Case(dtype=FP32)], [dict(h=4, hk=1, sq=1, sk=3000, deterministic=True)])
def test_a_request_does_not_depend_on_its_batch_or_capacity(case, device):
    request = case.arguments(device)

    def served(batch, capacity):
        arguments = dict(request, seqlens_k=torch.randint(1, 4096, (batch,), device=device))
        arguments["seqlens_k"][-1] = 3000
        for name, rows in dict(q=1, k=capacity, v=capacity).items():
            x = request[name].detach()
            arguments[name] = x.new_ones(batch, rows, *x.shape[2:])
            arguments[name][-1, : x.shape[1]] = x[0]
        return {name: x[-1] for name, x in run(arguments).items()}

    alone = served(1, 4096)
    require_same(served(64, 4096), alone)
    require_same(served(1, 65536), alone)


@pytest.mark.parametrize("learned", ["q", "v", "bias"])
def test_one_gradient_alone(learned, device):
    arguments = Case(bias="hqk").arguments(device)
    for name in ("q", "k", "v", "bias"):
        arguments[name].requires_grad_(name == learned)
    assert set(check(arguments)) == {"out", "lse", f"d{learned}"}


def test_a_loss_on_the_lse_alone(device):
    arguments = Case().arguments(device)
    check(arguments, dout=None, dlse=random_dlse(arguments))


def test_backward_can_run_twice(device):
    arguments = Case(deterministic=True).arguments(device)
    dout = random_dout(arguments)
    inputs = accuracy.learned(arguments)
    out, _ = attention(**arguments)

    def backward():
        gradients = torch.autograd.grad(out, [*inputs.values()], dout, retain_graph=True)
        return dict(zip(inputs, gradients, strict=True))

    require_same(backward(), backward())
    assert torch.equal(dout, random_dout(arguments))


@over([Case(), Case(dtype=FP32)], [dict(b=2, sq=220, sk=256)])
def test_graph_replay_follows_new_lengths(case, gpu):
    arguments = case.arguments(gpu)
    lengths = arguments["seqlens_k"] = torch.tensor([5, 9], device=gpu)
    dout = random_dout(arguments)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        run(arguments, dout)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = run(arguments, dout)
    lengths.copy_(torch.tensor([200, 1]))
    graph.replay()
    require(results, accuracy.expect(for_reference(arguments), dout))


def test_tensors_need_not_be_on_the_current_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check(Case().arguments(torch.device(gpu.type, 1)))
        assert torch.cuda.current_device() == 0


def test_two_streams_with_late_inputs(gpu):
    problems = [Case(b=8, causal=True, seed=seed).arguments(gpu) for seed in (1, 2)]
    dout = random_dout(problems[0])
    run(problems[0], dout)
    torch.cuda.synchronize()
    results = []
    for arguments in problems:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            late = {name: arguments[name].detach().clone().requires_grad_() for name in "qkv"}
            results.append(run(arguments | late, dout))
    torch.cuda.synchronize()
    for arguments, result in zip(problems, results, strict=True):
        require(result, accuracy.expect(for_reference(arguments), dout))
