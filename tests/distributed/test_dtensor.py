"""Attention and the row operations on DTensors, against one call on the whole tensors."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import rapt

mesh_of = functools.cache(functools.partial(init_device_mesh, "cpu"))


def normal(*shape):
    return torch.randn(shape, requires_grad=True)


def compare(function, tensors, axes, kept=True, shape=(2,), rapt_on=contextlib.nullcontext):
    """`axes` has the sharded axis of some tensors for each dimension of the mesh. The other
    floats are replicated. If the first tensor's placement is `kept`, forward sends nothing."""
    mesh, sharded = mesh_of(shape), dict(tensors)
    for name, x in tensors.items():
        if x.is_floating_point() or name in axes:
            placements = [Shard(a) for a in axes.get(name, ())] or [Replicate()] * mesh.ndim
            sharded[name] = distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)
            sharded[name].requires_grad_(x.requires_grad)

    def with_gradients(results, inputs):
        loss = sum((x * x.detach().cos()).sum() for x in results if x.requires_grad)
        return results, torch.autograd.grad(loss, [x for x in inputs.values() if x.requires_grad])

    expected = with_gradients(tree_leaves(function(**tensors)), tensors)
    with rapt_on():
        before = rapt.report()
        with CommDebugMode() if kept else contextlib.nullcontext() as traffic:
            results = tree_leaves(function(**sharded))
        report = rapt.report() - before
    assert report.calls
    assert not report.fallbacks
    if kept:
        assert traffic.get_total_counts() == 0
        assert results[0].placements == next(iter(sharded.values())).placements
    assert results[0].stride() == expected[0][0].stride()
    whole, gradients = with_gradients([x.full_tensor() for x in results], sharded)
    assert_close((whole, tuple(x.full_tensor() for x in gradients)), expected, rtol=2e-5, atol=2e-5)


def qkv(heads=4, kv_heads=2, batch=(3,)):
    torch.manual_seed(0)
    return {x: normal(*batch, 9, heads if x == "q" else kv_heads, 8) for x in "qkv"}


def along(*axes):
    return dict.fromkeys("qkv", axes)


def by_batch_and_by_head():
    every = qkv() | {
        "bias": normal(1, 4, 9, 9),
        "mask": torch.rand(3, 1, 9, 9) > 0.2,
        "sinks": normal(4),
        "alibi_slopes": normal(3, 4),
        "seqlens_q": torch.tensor([9, 4, 7]),
    }
    attend = functools.partial(rapt.attention, causal=True, return_lse=True, return_max_scores=True)
    compare(attend, every, along(0))
    compare(attend, every, along(2))
    compare(rapt.attention, qkv(kv_heads=1), {"q": (2,)})
    compare(rapt.attention, qkv(batch=(2, 3)), along(0))
    for axis, heads in ((0, 2), (2, 2), (2, 1)):
        lists = {"key_indices": torch.randint(-1, 9, (3, 9, heads, 4))}
        latent = {name: x for name, x in qkv().items() if name != "v"}
        compare(functools.partial(rapt.attention, value_dim=4), latent | lists, along(axis))
    packed = functools.partial(rapt.attention, cu_seqlens_q=torch.tensor([0, 4, 9]))
    compare(packed, qkv(batch=()) | {"cu_seqlens_k": torch.tensor([0, 2, 9])}, along(1))
    causal = rapt.create_block_mask(lambda b, h, q, k: q >= k, None, None, 9, 9, "cpu")
    compare(functools.partial(rapt.attention, mask=rapt.pack_mask(causal)), qkv(), along(2))
    compare(functools.partial(rapt.attention, mask=causal), qkv(), along(2), kept=False)


def gathered_where_it_must_be():
    compare(functools.partial(rapt.attention, causal=True), qkv(), along(1), kept=False)
    compare(rapt.attention, qkv(heads=6, kv_heads=3), along(2), kept=False)
    by_head = functools.partial(rapt.attention, score_mod=lambda s, b, h, q, k: s * (h + b))
    compare(by_head, qkv(), along(2), kept=False)
    mask = rapt.pack_mask(torch.rand(3, 4, 9, 9) > 0.2)
    compare(functools.partial(rapt.attention, mask=mask), qkv(), along(0), kept=False)


def dropout_has_the_pattern_of_one_call():
    def attend(q, k, v):
        torch.manual_seed(dist.get_rank() if isinstance(q, DTensor) else 0)
        return rapt.attention(q, k, v, dropout_p=0.5)

    for axis in (0, 3):
        compare(attend, qkv(batch=(3, 2)), along(axis), kept=False)


def pytorchs_function():
    def attend(function, q, k, v, mask):
        return function(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2)

    def routed(*arguments):
        return F.scaled_dot_product_attention(*arguments)

    tensors = qkv(heads=2) | {"mask": torch.rand(3, 2, 9, 9) > 0.2}
    for function in (routed, rapt.scaled_dot_product_attention):
        for axes in (along(0) | {"mask": (0,)}, along(2) | {"mask": (1,)}):
            compare(functools.partial(attend, function), tensors, axes, rapt_on=rapt.enable)

    # This is how context parallelism passes its shards.
    x, before = distribute_tensor(torch.ones(2, 2, 8, 8), mesh_of((2,)), [Shard(2)]), rapt.report()
    with rapt.enable(), contextlib.suppress(NotImplementedError):
        routed(x, x, x)
    assert not (rapt.report() - before).calls


def rows():
    torch.manual_seed(0)
    tensors = {"input": normal(3, 5, 16), "weight": normal(16)}
    layer_norm = functools.partial(rapt.layer_norm, normalized_shape=16)
    for axis in range(3):
        axes, kept = {"input": (axis,)}, axis < 2
        compare(layer_norm, tensors | {"bias": normal(16)}, axes, kept)
        compare(functools.partial(rapt.rms_norm, normalized_shape=16), tensors, axes, kept)
        fused = {"residual": normal(3, 5, 16), "scale": normal(3, 1, 16), "shift": normal(3, 1, 16)}
        compare(layer_norm, tensors | fused, axes, kept)
        scores = {"x": tensors["input"], "mask": torch.rand(5, 16) > 0.2}
        compare(rapt.softmax, scores, {"x": (axis,)}, kept)
        compare(functools.partial(rapt.softmax, causal=True), scores, {"x": (axis,)}, axis == 0)


def compiled():
    def model(q, k, v, weight):
        q, key = rapt.rms_norm(q, 8, weight), torch.tensor([7])
        out = rapt.attention(q, k, v, dropout_p=0.5, dropout_key=key).transpose(1, 2)
        return F.scaled_dot_product_attention(out, out, out).transpose(1, 2)

    function = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    tensors = qkv() | {"weight": normal(8)}
    with rapt.enable():
        compare(function, tensors, along(2), kept=False)


def errors():
    q = distribute_tensor(torch.ones(4, 9, 2, 8), mesh_of((2,)), [Shard(0)])
    with pytest.raises(TypeError, match="k must be a DTensor"):
        rapt.attention(q, q.to_local(), q)
    with pytest.raises(ValueError, match="mask"):  # Its shards, of 2 and 1, would each fit.
        rapt.attention(q, q, q, mask=torch.ones(3, 1, 9, 9, dtype=torch.bool))
    with pytest.raises(TypeError, match="mask is a DTensor"):
        rapt.pack_mask(q > 0)


class Norm(nn.LayerNorm):
    def forward(self, x):
        return rapt.layer_norm(x, self.normalized_shape, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm(32)
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        x = self.norm(x)
        q, k, v = (layer(x).unflatten(-1, (4, 8)) for layer in (self.q, self.k, self.v))
        return self.out(rapt.attention(q, k, v, causal=True).flatten(-2))


def a_parallel_model(shape=(1, 2)):
    """Tensor and sequence parallelism along the second dimension, and FSDP2 along the first."""
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    whole, x = Block(), torch.randn(2, 8, 32)
    model = copy.deepcopy(whole)
    plan = {name: ColwiseParallel(input_layouts=Shard(1), use_local_output=False) for name in "qkv"}
    plan |= {"norm": SequenceParallel(), "out": RowwiseParallel(output_layouts=Shard(1))}
    fully_shard(parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"])

    def mine(t):
        return distribute_tensor(t, mesh, [Shard(0), Shard(1)], src_data_rank=None).to_local()

    out, expected = model(mine(x)), whole(x)
    assert_close(out, mine(expected.detach()))
    (out.square().sum() * shape[0]).backward()  # FSDP2 averages the gradients.
    expected.square().sum().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad, rtol=1e-4, atol=1e-4)


def on_a_mesh_of_two_dimensions():
    def attend(q, k, v, bias):
        return rapt.attention(q, k, v, bias=bias, dropout_p=0.5, dropout_key=torch.tensor([7]))

    for axes in ((0, 2), (0, 0), (2, 2)):
        tensors = qkv(kv_heads=4) | {"bias": normal(1, 1, 9, 9)}
        compare(attend, tensors, along(*axes), kept=False, shape=(2, 2))
    a_parallel_model((2, 2))


ON_TWO_RANKS = (
    by_batch_and_by_head,
    gathered_where_it_must_be,
    dropout_has_the_pattern_of_one_call,
    pytorchs_function,
    rows,
    compiled,
    errors,
    a_parallel_model,
)


@pytest.mark.parametrize("check", ON_TWO_RANKS, ids=lambda check: check.__name__)
def test_two_ranks(check, worlds):
    worlds(2).run(check)


def test_four_ranks(worlds):
    worlds(4).run(on_a_mesh_of_two_dimensions)
