"""A slip, or a rank that dies, gives every rank an error."""

import os
import re
import signal

import pytest
import torch
import torch.distributed as dist
from sharded import STRATEGIES, check, local, whole
from world import Raised

from rapt import _core
from rapt.distributed import attention, positions, shard, unshard


def rows(count, heads=4, dtype=torch.bfloat16):
    return dict.fromkeys("qkv", torch.zeros(2, count, heads, 16, dtype=dtype))


def packed(*offsets):
    offsets = torch.tensor(offsets)
    tensors = dict.fromkeys("qkv", torch.zeros(8, 4, 16))
    return tensors | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


def call(arguments, on_last_rank=None):
    last = on_last_rank and dist.get_rank() == dist.get_world_size() - 1
    return attention(**(arguments | on_last_rank if last else arguments))


def require_errors(outcomes, kind, pattern):
    for outcome in outcomes:
        assert isinstance(outcome, Raised)
        assert outcome.kind is kind, outcome.trace
        assert re.search(pattern, outcome.message), outcome.trace


SCORES = torch.ones(1, 1, 1, 32)
LENGTHS = torch.tensor([32, 5])

REFUSED = [
    ({"strategy": "tree"}, ValueError, "strategy must be .* but is 'tree'"),
    ({"mask": SCORES.bool()}, NotImplementedError, "mask cannot be sharded"),
    ({"bias": SCORES}, NotImplementedError, "bias cannot be sharded"),
    ({"page_table": LENGTHS}, NotImplementedError, "page_table cannot be sharded"),
    ({"is_causal": True}, TypeError, "is_causal is not an option"),
    ({"window": (-1, 0)}, ValueError, "window has left side -1"),
    ({"v": None}, TypeError, "v must be a tensor"),
    ({"sinks": torch.zeros(1)}, ValueError, "sinks has shape"),
    ({"seqlens_k": LENGTHS, "causal": True}, ValueError, "give seqlens_q too"),
    ({"seqlens_k": LENGTHS + 1}, ValueError, "seqlens_k holds 33, but .* 0 to 32"),
    (rows(8, dtype=torch.float64), TypeError, "q has dtype torch.float64"),
    (rows(7), ValueError, "length of q is 28, but must be a multiple of 8"),
    (rows(8, heads=6) | {"strategy": "all_to_all"}, ValueError, "6 heads, but .* the 4 ranks"),
    (packed(0, 3, 8), ValueError, "cu_seqlens_q runs from 0 to 8, but must run from 0 to 32"),
    (packed(0, 9, 4, 32), ValueError, "cu_seqlens_q falls from 9 to 4"),
    (packed(0, 32) | {"cu_seqlens_k": None}, NotImplementedError, "only together"),
    (packed(0, 9, 32) | {"seqlens_q": LENGTHS}, NotImplementedError, "seqlens_q and seqlens_k"),
]


@pytest.mark.parametrize(("changes", "kind", "pattern"), REFUSED, ids=[x[2] for x in REFUSED])
def test_refused_on_every_rank(worlds, changes, kind, pattern):
    require_errors(worlds(4).attempt(call, rows(8) | changes), kind, pattern)


DISAGREEMENTS = [
    (rows(8), rows(10), r"the shape of q .* \(2, 8, 4, 16\) on rank 0 and \(2, 10, 4, 16\) on"),
    (rows(8), rows(8, dtype=torch.float16), "the dtype of q must be the same"),
    (rows(8), {"causal": True}, "causal must be the same .* True on rank 3"),
    (rows(8), {"strategy": "all_to_all"}, "strategy must be the same"),
    (rows(8), {"return_lse": True}, "return_lse must be the same"),
    (rows(8), {"k": rows(8)["k"].requires_grad_()}, "whether k needs a gradient"),
    (packed(0, 9, 32), packed(0, 10, 32), r"cu_seqlens_q .* \[0, 10, 32\] on rank 3"),
]


@pytest.mark.parametrize(("usual", "last", "pattern"), DISAGREEMENTS, ids=range(len(DISAGREEMENTS)))
def test_ranks_that_disagree(worlds, usual, last, pattern):
    require_errors(worlds(4).attempt(call, usual, last), ValueError, pattern)


def test_one_rank_refuses_and_the_group_goes_on(world):
    *others, last = world.attempt(call, rows(8), {"softcap": "high"})
    require_errors([last], TypeError, "^softcap")
    require_errors(others, ValueError, f"rank {world.size - 1} of the group refused .* softcap")
    check(world, whole(causal=True))


def unshard_unequal():
    unshard(torch.zeros(1, 2 + 2 * dist.get_rank()))


def test_slips_in_sharding(worlds):
    world = worlds(4)
    require_errors(world.attempt(shard, torch.zeros(1, 12)), ValueError, "dim 1 is 12, .* of 8")
    require_errors(world.attempt(positions, 12), ValueError, "length is 12, but .* multiple of 8")
    require_errors(world.attempt(unshard, torch.zeros(1, 3)), ValueError, "is 12, but .* of 8")
    require_errors(world.attempt(unshard_unequal), ValueError, "the shape of x must be the same")


def call_from_outside():
    group = dist.new_group([0])
    return attention(**rows(8), group=group)


def test_a_group_without_this_process(worlds):
    member, outsider = worlds(2).attempt(call_from_outside)
    assert member.shape == (2, 8, 4, 16)
    require_errors([outsider], ValueError, "group must include this process, but lacks rank 1")


def train_until_rank_1_dies(arguments, strategy, moment):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    dist.barrier()
    if dist.get_rank() == 1:
        setattr(_core, moment, die)
    attention(**local(arguments), strategy=strategy).sum().backward()


@pytest.mark.parametrize("moment", ["explain", "forward", "backward"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_rank_that_dies(world, strategy, moment):
    """It dies while it checks its arguments, or in the first kernel of a pass."""
    outcomes = world.attempt(train_until_rank_1_dies, whole(), strategy, moment)
    world.close()
    assert outcomes.pop(1) is EOFError
    require_errors(outcomes, RuntimeError, "gloo")
