"""Second and higher derivatives of attention, in chunks that are forced to be small."""

import random
from unittest import mock

import pytest
import torch
from cases import BF16, FP32, Case, check_tangents, check_weights, over, random_tangents
from draws import draw_shape, draw_variant
from test_composite import check_second_derivatives
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rapt
from rapt import _attention, _chunks, _ops, accuracy, reference

CPU = torch.device("cpu")
SMALL = Case(dtype=FP32, d=8)


@pytest.fixture(autouse=True)
def _smallest_chunks(monkeypatch):
    monkeypatch.setattr(_chunks, "SCORES", 1)


def assert_close(actual, expected):
    for x, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (x - wanted).abs().max() <= 1e-4 * wanted.abs().max()


def exact(q, k, v, **options):
    return reference.attention(q.double(), k.double(), v.double(), **options)[0].float()


def draw(seed, count):
    rng = random.Random(seed)
    variants = (draw_variant(rng, [FP32]).but(d=8, dv=rng.choice([8, 3])) for _ in range(count))
    drawn = (draw_shape(rng, x, rng.randint(17, 40), rng.randint(1, 40)) for x in variants)
    return [
        x.but(
            q_offset=x.q_offset // 10 if isinstance(x.q_offset, int) else x.q_offset,
            window=x.window and tuple(side and side // 10 for side in x.window),
        )
        for x in drawn
    ]


@over(draw(3, 24))
def test_any_options(case, monkeypatch):
    # Parts of one sequence, or up to two whole sequences.
    scores = case.h * (case.outer or 1) * case.sq * case.sk
    monkeypatch.setattr(_chunks, "SCORES", [1, 1, 2 * scores][case.seed % 3])
    check_second_derivatives(case, CPU)


@over(
    [
        SMALL.but(b=2, h=4, hk=2, sq=40, layout="bhsd", causal=True, chosen=9, sinks=True),
        SMALL.but(b=3, sq=40, q_side="gaps", k_side="gaps", chosen=3, index_block=4, alibi="h"),
        SMALL.but(sq=20, dv=3, hk=1, chosen=9, latent="value_dim"),
    ]
)
def test_lists_of_keys(case):
    check_second_derivatives(case, CPU)
    check_weights(case.arguments(CPU), average=case.causal)
    check_tangents(case.arguments(CPU), random_tangents(case.arguments(CPU)))


@over([SMALL.but(b=3, sq=70, sk=150, q_side="gaps", k_side="gaps", dropout_p=0.3)])
def test_chunks_drop_what_the_kernels_dropped(case, device):
    check_second_derivatives(case, device)


@over([SMALL.but(b=2, sq=150, mask="bh", block_mask="both", block_size=(48, 100))])
def test_a_chunk_may_start_inside_an_entry_of_a_block_mask(case, monkeypatch):
    monkeypatch.setattr(_chunks, "SCORES", 2 * 48 * 150)
    check_second_derivatives(case, CPU)


def derivatives(out, leaves, order):
    loss = out.float().square().sum()
    for remaining in reversed(range(order)):
        found = torch.autograd.grad(loss, leaves, create_graph=remaining > 0)
        loss = sum(x.float().square().sum() for x in found).sqrt()
    return found


@pytest.mark.parametrize("order", [2, 3, 4])
def test_a_score_function_at_each_order(order):
    inputs = [*torch.randn(3, 2, 1, 20, 2, 4) / 2, torch.randn(2, 20), torch.randn(20)]

    def results(attend):
        q, k, v, gains, table = leaves = [x.clone().requires_grad_() for x in inputs]

        def function(x, b, h, i, j):
            return x * gains[b, i].tanh() + table[i - j]

        return derivatives(attend(q, k, v, score_mod=function, causal=True), leaves, order)

    assert_close(results(rapt.attention), results(exact))


def test_a_shard_keeps_its_place_in_the_dropout_pattern():
    leaves, key = [x.requires_grad_() for x in torch.randn(3, 2, 20, 2, 8)], torch.tensor([5])
    call = _attention.flatten(*leaves, (1, 3, 16, 32), dropout_p=0.3, dropout_key=key)
    keep = reference.dropout_keep(key, 0.3, range(1, 3), range(3, 5), range(16, 36), 52)[..., 32:]
    expected = derivatives(exact(*leaves, dropout_p=0.3, keep=keep), leaves, 2)
    assert_close(derivatives(_ops.forward(*call, False)[0], leaves, 2), expected)


def test_chunks_are_added_in_float32(monkeypatch):
    arguments = SMALL.but(dtype=BF16, sq=16 * 24, sk=9, bias="k").arguments(CPU)
    leaves = [*accuracy.learned(arguments).values()]
    with torch.autocast("cpu"):
        chunked = derivatives(rapt.attention(**arguments), leaves, 2)
    monkeypatch.setattr(_chunks, "SCORES", 2**24)
    whole = derivatives(rapt.attention(**arguments), leaves, 2)
    for x, wanted in zip(chunked, whole, strict=True):
        assert (x - wanted).abs().max() <= 2**-7 * wanted.abs().max()


def penalty(f):
    return lambda x: grad(f)(x).square().sum()


TRANSFORMS = {
    "grad": lambda f, x: grad(penalty(f))(x),
    "third": lambda f, x: grad(penalty(penalty(f)))(x),
    "jacrev": lambda f, x: jacrev(lambda x: grad(f)(x)[..., 0, 0].flatten()[::9])(x),
    "vmap": lambda f, x: vmap(grad(penalty(f)))(torch.stack([x, -x])),
    "grad of vmap": lambda f, x: grad(lambda x: vmap(grad(penalty(f)))(x).sum())(x[None]),
    "vectorize": lambda f, x: torch.autograd.functional.hessian(
        lambda y: f(x * y), x.new_ones(x.shape[-1]), vectorize=True
    ),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, packed):
    x, v = torch.randn(2, *([] if packed else [1]), 22, 2, 4) / 2
    offsets = torch.tensor([0, 3, 22]) if packed else None
    options = dict(causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets)

    def loss(attend):
        return lambda x: attend(x, x, v, **options).square().sum()

    assert_close(*(TRANSFORMS[name](loss(attend), x) for attend in (rapt.attention, exact)))


def test_forward_mode_through_the_cotangent_of_a_second_derivative():
    q, k, v = torch.randn(3, 1, 20, 2, 4)

    def pushed(attend):
        return jvp(vjp(grad(lambda q: attend(q, k, v).sum()), q)[1], (k,), (v,))

    assert_close(pushed(rapt.attention), pushed(exact))


class Watch(TorchDispatchMode):
    """Notes the largest storage that an operation returns, and counts reads from the device."""

    largest = reads = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        results = operator(*arguments, **keywords or {})
        sizes = (x.untyped_storage().nbytes() for x in tree_leaves(results) if torch.is_tensor(x))
        self.largest = max([self.largest, *sizes])
        aten = torch.ops.aten
        self.reads += operator.overloadpacket in (aten._local_scalar_dense, aten.nonzero)
        return results


def one_long_sequence_among_short_ones(length):
    offsets = torch.tensor([0, *range(length // 2, length + 1, 4)])
    q, k, v = (x.requires_grad_() for x in torch.randn(3, length, 1, 8))
    return dict(q=q, k=k, v=v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)


def dense(**options):
    return lambda length: SMALL.but(h=1, sq=length, **options).arguments(CPU)


@pytest.mark.parametrize(
    "make",
    [
        dense(causal=True, bias="k", alibi="h", dropout_p=0.1),
        dense(mask="h", block_mask="function"),
        one_long_sequence_among_short_ones,
    ],
    ids=["dropout", "block mask", "packed"],
)
def test_memory_is_linear_and_the_host_does_not_wait(make, monkeypatch):
    def largest(length):
        monkeypatch.setattr(_chunks, "SCORES", 32 * length)
        arguments = make(length)
        leaves = [*accuracy.learned(arguments).values()]
        first = torch.autograd.grad(rapt.attention(**arguments).sum(), leaves, create_graph=True)
        tolist = mock.Mock(wraps=torch.Tensor.tolist)  # A dispatch mode does not see it.
        with Watch() as watch, mock.patch.object(torch.Tensor, "tolist", lambda x: tolist(x)):
            torch.autograd.grad(sum(x.square().sum() for x in first), leaves)
        assert watch.reads == 0
        assert tolist.call_count == sum(name.startswith("cu_seqlens") for name in arguments)
        return watch.largest

    assert largest(256) <= 2 * largest(128)


def test_a_second_derivative_that_can_be_differentiated_saves_no_scores():
    arguments = dense()(64)
    q = arguments["q"]
    (dq,) = torch.autograd.grad(rapt.attention(**arguments).sum(), q, create_graph=True)
    nodes = [torch.autograd.grad(dq.sum(), q, create_graph=True)[0].grad_fn]
    for node in nodes:
        nodes += {x for x, _ in node.next_functions if x is not None and x not in nodes}
    saved = [getattr(node, name) for node in nodes for name in dir(node) if "saved" in name]
    assert max(x.nbytes for x in tree_leaves(saved) if torch.is_tensor(x)) <= q.nbytes
