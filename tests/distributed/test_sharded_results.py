"""Outputs and gradients on several ranks are those of one process."""

import math
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from attention import cases
from attention.cases import FP16, FP32
from sharded import STRATEGIES, check, evaluate, local, whole, with_enormous_scores
from torch.utils.checkpoint import checkpoint

import rapt
from rapt.distributed import attention, positions, shard, unshard

DOCUMENTS = [5, 0, 61, 1, 3, 17, 9]
EVERYTHING = dict(
    causal=True, window=(40, None), scale=0.4, softcap=3.0, alibi="bh", sinks=True, dropout_p=0.3
)

PROBLEMS = {
    "plain": {},
    "causal": dict(causal=True),
    "float16": dict(causal=True, dtype=FP16),
    "float32": dict(causal=True, dtype=FP32),
    "several tiles": dict(causal=True, b=1, sq=640, d=32, dv=24),
    "one row a chunk": dict(causal=True, sq=8),
    "no rows": dict(causal=True, sq=0),
    "no batch": dict(causal=True, b=0),
    "one key head": dict(causal=True, hk=1),
    "key heads that straddle ranks": dict(causal=True, h=12, hk=3, dropout_p=0.2),
    "two batch axes": dict(outer=2, layout="bhsd", q_side="used", k_side="used", **EVERYTHING),
    "narrow window": dict(window=(3, 0)),
    "window on both sides": dict(window=(30, 13)),
    "open on the left": dict(window=(None, 7)),
    "fewer queries": dict(causal=True, sq=40, sk=96),
    "rows that see nothing": dict(causal=True, sq=96, sk=40),
    "rows that see only a sink": dict(causal=True, sq=96, sk=40, sinks=True),
    "top left": dict(causal=True, sq=40, sk=96, q_offset=0),
    "an offset each": dict(window=(20, 2), q_offset="each", b=3),
    "alibi": dict(alibi="h"),
    "learned slopes": dict(alibi="h", learned_alibi=True, causal=True),
    "learned slopes of documents": dict(q_documents=DOCUMENTS, learned_alibi=True, **EVERYTHING),
    "dropout on the grid": dict(causal=True, sq=128, dropout_p=0.5),
    "dropout off the grid": dict(sq=104, dropout_p=0.5),
    "padded": dict(causal=True, b=5, q_side="used", k_side="used", sinks=True),
    "documents": dict(q_documents=DOCUMENTS),
    "causal documents": dict(q_documents=DOCUMENTS, causal=True),
    "documents with everything": dict(q_documents=DOCUMENTS, **EVERYTHING),
    "documents that end with chunks": dict(q_documents=[24, 24, 48], causal=True, dropout_p=0.2),
    "documents of other keys": dict(
        q_documents=DOCUMENTS, k_documents=[30, 4, 9, 0, 12, 8, 1], **EVERYTHING
    ),
    "deterministic": dict(deterministic=True, **EVERYTHING),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_problem(world, name):
    check(world, whole(**PROBLEMS[name]))


def random_problem(seed):
    """In float32, where one score too many or too few is far outside the tolerance."""
    draw = random.Random(seed)

    def maybe(*values):
        return draw.choice([None, draw.choice(values)])

    def documents(total, count):
        cuts = sorted(draw.randint(0, total) for _ in range(count - 1))
        return [b - a for a, b in zip([0, *cuts], [*cuts, total], strict=True)]

    sq = 24 * draw.randint(1, 7)
    sk = draw.choice([sq, sq, 24 * draw.randint(1, 7)])
    problem = dict(
        dtype=FP32,
        seed=seed,
        h=12,
        hk=draw.choice([1, 2, 3, 12]),
        d=4,
        causal=draw.random() < 0.5,
        window=maybe((maybe(0, 5, 16, 50), maybe(0, 7, 33))),
        q_offset=maybe(None, 0, -11, 19, "each"),
        alibi=maybe(None, "h", "bh"),
        sinks=draw.random() < 0.3,
        dropout_p=draw.choice([0.0, 0.4]),
    )
    kind, count = draw.choice(["fixed", "used", "packed", "packed"]), draw.randint(1, 6)
    if kind != "packed":
        return whole(b=min(count, 3), sq=sq, sk=sk, q_side=kind, k_side=kind, **problem)
    k_documents = documents(sk, count) if sk != sq else None
    return whole(q_documents=documents(sq, count), k_documents=k_documents, **problem)


@pytest.mark.parametrize("seed", range(20))
def test_random_problem(world, seed):
    check(world, random_problem(100 * world.size + seed))


def evaluate_in_groups(members, *arguments):
    groups = {tuple(ranks): dist.new_group(ranks) for ranks in members}
    mine = [group for ranks, group in groups.items() if dist.get_rank() in ranks]
    return evaluate(*arguments, group=mine[0]) if mine else None


@pytest.mark.parametrize("members", [[[0, 2], [1, 3]], [[1, 2, 3]], [[3]]], ids=str)
def test_subgroups(worlds, members):
    arguments = whole(q_documents=DOCUMENTS, h=6, **EVERYTHING)
    check(worlds(4), arguments, function=partial(evaluate_in_groups, members))


def test_keys_and_values_far_from_zero(world):
    arguments = whole(d=64, causal=True)
    for name, mean in (("k", 20), ("v", 4)):
        arguments[name] = (arguments[name].detach() + mean).requires_grad_()
    check(world, arguments)


@pytest.mark.parametrize("dtype", [cases.BF16, FP32], ids=str)
@pytest.mark.parametrize("sinks", [False, True])
def test_enormous_scores(world, dtype, sinks):
    check(world, with_enormous_scores(dtype=dtype, sinks=sinks))


@pytest.mark.parametrize("high", [slice(1, 3), slice(0, 2)], ids=["across", "within blocks"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_backward_uses_the_unrounded_output(worlds, strategy, high):
    """The output is 257, which bfloat16 makes 256. Taken as that, dq would be 8."""
    q, k, v = (torch.zeros(1, 4, 2, 8, dtype=torch.bfloat16) for _ in "qkv")
    k[..., 0], v[..., 0], v[:, high, :, 0] = 8, 256, 258
    arguments = dict(q=q.requires_grad_(), k=k, v=v, scale=1.0)
    results = worlds(2).run(evaluate, arguments, strategy, torch.ones_like(q), None)[0]
    assert results["dq"].abs().max() < 1e-3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sums_over_ranks_stay_in_float32(worlds, strategy):
    """Rank 0 adds 256 to the gradient of a value and each other rank 1, which bfloat16 loses."""
    q, k, v = (torch.zeros(1, 8, heads, 8, dtype=torch.bfloat16) for heads in (4, 1, 1))
    dout = torch.zeros_like(q)
    dout[0, :4, :, 0] = 8 * torch.tensor([256, 1, 1, 1]).diag()
    arguments = dict(q=q, k=k, v=v.requires_grad_())
    results = worlds(4).run(evaluate, arguments, strategy, dout, None)[0]
    assert results["dv"][0, :, 0, 0].tolist() == [260] * 8  # 259, rounded once.


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_document_of_nan_stays_apart(world, strategy):
    arguments = whole(q_documents=[13, 45, 38], causal=True, dropout_p=0.2)
    dout = cases.random_dout(arguments)
    clean = world.run(evaluate, arguments, strategy, dout, None)[0]
    for name in "qkv":
        arguments[name].detach()[13:58] = math.nan
    spoiled = world.run(evaluate, arguments, strategy, dout, None)[0]
    others = [*range(13), *range(58, 96)]
    for name in ("out", "dq", "dk", "dv"):
        assert torch.equal(spoiled[name][others], clean[name][others])


def train_seeded(arguments, strategy):
    """With a generator of its own on each rank, autocast and checkpointing."""
    mine = local(arguments)
    torch.manual_seed(dist.get_rank())
    with torch.autocast("cpu", torch.bfloat16):
        out = checkpoint(attention, **mine, strategy=strategy, use_reentrant=False)
    out.sum().backward()
    return {"out": unshard(out.detach()), "dv": unshard(mine["v"].grad)}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_first_rank_draws_the_dropout_key(world, strategy):
    arguments = whole(dtype=FP32, causal=True) | {"dropout_p": 0.5}
    results = world.run(train_seeded, arguments, strategy)[0]
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        out = rapt.attention(**arguments)
    out.sum().backward()
    assert results["out"].dtype == torch.bfloat16
    cases.require_values({"out": results["out"]}, out=out)
    cases.require_values({"dv": results["dv"].bfloat16()}, dv=arguments["v"].grad)


def evaluate_compiled(arguments):
    def model(q, **rest):
        return attention(q * 2, **rest) + 1

    results = []
    for function in (model, torch.compile(model, backend="eager")):
        mine = local(arguments)
        out = function(**mine)
        results.append((out.detach(), *torch.autograd.grad(out.sum(), [mine[x] for x in "qkv"])))
    return results


def test_inside_a_compiled_model(worlds):
    for eager, compiled in worlds(2).run(evaluate_compiled, whole(causal=True, dropout_p=0.1)):
        torch.testing.assert_close(compiled, eager)


def hold_tokens():
    tokens = torch.arange(16)
    leaf = shard(torch.ones(3, 16, 2)).requires_grad_()
    (unshard(leaf) * tokens[:, None] * (dist.get_rank() + 1)).sum().backward()
    return {
        "shard": shard(tokens, 0).tolist(),
        "positions": positions(16).tolist(),
        "in documents": positions(16, cu_seqlens=torch.tensor([0, 3, 3, 13, 16])).tolist(),
        "unshard": unshard(shard(tokens[None, :])).tolist(),
        "gradient": leaf.grad[0, :, 0].tolist(),
    }


def test_which_tokens_a_rank_holds(worlds):
    held = [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]
    in_documents = [[0, 1, 1, 2], [2, 0, 9, 0], [1, 2, 7, 8], [3, 4, 5, 6]]
    for rank, found in enumerate(worlds(4).run(hold_tokens)):
        assert found == {
            "shard": held[rank],
            "positions": held[rank],
            "in documents": in_documents[rank],
            "unshard": [list(range(16))],
            "gradient": [(1 + 2 + 3 + 4) * token for token in held[rank]],
        }
