"""Runs a whole problem on the ranks of a world, and holds the results to the accuracy rule."""

import itertools
from functools import partial

import torch
import torch.distributed as dist
from attention import cases

import rapt.distributed
from rapt import accuracy
from rapt.distributed import shard, unshard

STRATEGIES = ("ring", "all_to_all")
CPU = torch.device("cpu")
BASE = cases.Case(d=16, b=2, h=4, hk=2, sq=96)


def whole(case=BASE, q_documents=None, k_documents=None, **changes):
    """The arguments of a one-process call. Lists of document lengths make it packed."""
    case = case.but(**changes)
    if q_documents is None:
        return case.arguments(CPU)
    lengths = {"q": q_documents, "k": k_documents or q_documents}
    case = case.but(b=len(q_documents), sq=sum(lengths["q"]), sk=sum(lengths["k"]), layout="bshd")
    arguments = case.arguments(CPU)
    for name in "qkv":
        arguments[name] = arguments[name][0].detach().clone().requires_grad_()
    for side, values in lengths.items():
        offsets = list(itertools.accumulate(values, initial=0))
        arguments[f"cu_seqlens_{side}"] = torch.tensor(offsets, dtype=case.index_dtype)
    return arguments


def with_enormous_scores(**changes):
    """Causal, with every score and any sink at -2^27. Every type holds those, so plain is exact."""
    arguments = whole(causal=True, scale=0.25, **changes)
    q, k = (arguments[name].detach() for name in "qk")
    half = q.shape[-1] // 2
    q[..., :half], k[..., half:] = 0, 0
    q[..., 0], k[..., 0] = 2**15, -(2**14)
    if "sinks" in arguments:
        arguments["sinks"].detach().fill_(-(2**27))
    return arguments


def row_axis(arguments):
    return -2 if arguments.get("layout") == "bhsd" and arguments["q"].dim() > 3 else -3


def local(arguments, group=None, device=CPU):
    """This rank's arguments."""
    made = dict(arguments)
    for name, x in arguments.items():
        if isinstance(x, torch.Tensor):
            part = shard(x, row_axis(arguments), group=group) if name in ("q", "k", "v") else x
            made[name] = part.detach().to(device).requires_grad_(x.requires_grad)
    return made


def evaluate(arguments, strategy, dout, dlse, group=None, device=CPU):
    """On a rank: the results of the whole problem, put together from those of all ranks."""
    axis = row_axis(arguments)
    results = accuracy.evaluate(
        partial(rapt.distributed.attention, group=group, strategy=strategy, return_lse=True),
        local(arguments, group, device),
        shard(dout, axis, group=group).to(device),
        None if dlse is None else shard(dlse, -1, group=group).to(device),
    )
    assert results["out"].is_contiguous()
    assert results["out"].dtype == arguments["q"].dtype
    for name, x in results.items():
        if name in ("dsinks", "dalibi_slopes"):
            dist.all_reduce(x, group=group)
        else:
            results[name] = unshard(x, -1 if name == "lse" else axis, group=group)
    return {name: x.cpu() for name, x in results.items()}


def check(world, arguments, strategies=STRATEGIES, function=evaluate):
    dout, dlse = cases.random_dout(arguments), cases.random_dlse(arguments)
    expected = accuracy.expect(cases.for_reference(arguments), dout, dlse)
    for strategy in strategies:
        found = [x for x in world.run(function, arguments, strategy, dout, dlse) if x is not None]
        assert found
        for results in found:
            assert results.keys() == expected.keys()
            cases.require(results, expected)
