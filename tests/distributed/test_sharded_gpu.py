"""The sharded arithmetic on CUDA tensors, and NCCL as far as this machine's GPUs allow."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from attention.cases import BF16, FP32
from sharded import check, evaluate, whole, with_enormous_scores

from rapt.distributed._ranks import Ranks

pytestmark = pytest.mark.gpu

PROBLEMS = {
    "causal": dict(causal=True, b=1, sq=1024, d=128),
    "documents": dict(
        q_documents=[70, 0, 333, 5, 104], causal=True, d=64, dropout_p=0.2, sinks=True
    ),
    "learned slopes": dict(causal=True, sq=400, d=64, alibi="h", learned_alibi=True),
    "padded": dict(window=(150, 20), sq=400, b=3, d=64, q_side="used", k_side="used", alibi="h"),
}


def evaluate_on_gpu(*arguments):
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return evaluate(*arguments, device=torch.device("cuda"))


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("nccl", 2)])
def test_problem(worlds, backend, ranks, name):
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"NCCL needs a GPU for each of {ranks} ranks")
    check(worlds(ranks, backend), whole(**PROBLEMS[name]), function=evaluate_on_gpu)


@pytest.mark.parametrize(("dtype", "sq"), [(BF16, 96), (BF16, 1200), (FP32, 96)], ids=str)
def test_enormous_scores(worlds, dtype, sq):
    check(worlds(2), with_enormous_scores(dtype=dtype, sq=sq, d=64), function=evaluate_on_gpu)


def transfer_to_self():
    """On a stream that is still busy making what is to be sent."""
    ranks = Ranks(None)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(2, 4096, 64, device="cuda", dtype=torch.bfloat16)
        torch.cuda._sleep(10**8)
        x += 3
        parts = [x[:, :7], x + 1]
        exchange = partial(ranks.exchange, target=0, source=0, like=x)
        arrived = exchange(send=parts, receive=[part.shape for part in parts]).wait()
        arrived += ranks.all_to_all([x[None] + 2])
        return [y.unique().tolist() for y in arrived]


def test_nccl_with_one_rank(worlds):
    world = worlds(1, "nccl")
    check(world, whole(**PROBLEMS["documents"]), function=evaluate_on_gpu)
    assert world.run(transfer_to_self) == [[[3], [4], [5]]]
