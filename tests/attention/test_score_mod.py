"""Score functions, against PyTorch's own evaluation and autograd of the same function."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from cases import BF16, FP16, FP32
from sampling import param

import rapt
from rapt import reference, system


def scores_of(q, k):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    return torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5


def mean_of(v, probabilities):
    v = v.repeat_interleave(probabilities.shape[1] // v.shape[2], 2)
    return torch.einsum("bhqk,bkhd->bqhd", probabilities, v)


def plain_softmax(q, k, score_mod, visible, bias=None, softcap=None):
    """In q's type, apart from the function itself, which Rapt runs in float32."""
    scores = scores_of(q, k)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = (scores if bias is None else scores + bias).to(torch.promote_types(q.dtype, FP32))
    visible = visible.expand(scores.shape)
    # Only visible scores are given to the function, so that it may fail on the others.
    changed = score_mod(scores[visible], *visible.nonzero().int().T)
    scores = torch.full_like(scores, -math.inf).masked_scatter(visible, changed.to(scores.dtype))
    return scores.to(q.dtype).softmax(-1)


def band(sq, sk, causal=False, window=(None, None)):
    distance = torch.arange(sq)[:, None] + sk - sq - torch.arange(sk)
    return (distance >= (0 if causal else -sk)) & (distance <= (window[0] or sq + sk))


def check(
    build, shapes, device, dtype=BF16, *, size=(2, 150, 200, 4, 2, 64), train=True, **options
):
    """`build(*tensors)` gives the function. A shape stands for a learned tensor of that shape."""
    b, sq, sk, h, hk, d = size
    inputs = [torch.randn(b, s, n, d).to(device, dtype) for s, n in ((sq, h), (sk, hk), (sk, hk))]
    tables = [(torch.randn(x) if isinstance(x, tuple) else x).to(device) for x in shapes]
    dout = torch.randn_like(inputs[0])
    visible = band(sq, sk, options.get("causal"), options.get("window", (None, None))).to(device)
    visible = visible & options.get("mask", True)

    def results(attend, convert=lambda x: x, seed=dout):
        leaves = [
            convert(x).detach().requires_grad_(train) if x.is_floating_point() else x
            for x in inputs + tables
        ]
        out = attend(*leaves[:3], build(*leaves[3:]))
        learned = [x for x in leaves if x.requires_grad]
        if not train:
            return [out]
        return [out, *torch.autograd.grad(out, learned, seed.to(out), materialize_grads=True)]

    recorded = []

    def formula(q, k, v, function):
        softmax = plain_softmax(q, k, function, visible, *map(options.get, ("bias", "softcap")))
        recorded.append(softmax.detach())
        return mean_of(v, softmax)

    def without_cancellation(q, k, v, _):
        change = scores_of(q, k) - scores_of(q, k).detach()
        return mean_of(v, recorded[0] * (1 + change + (recorded[0] * change).sum(-1, keepdim=True)))

    def errors(seed):
        exact = results(formula, torch.Tensor.double, seed)
        rounded = results(formula, seed=seed)
        return exact, [(x - y).abs().max() for x, y in zip(exact, rounded, strict=True)]

    # The accuracy rule of docs/testing.md.
    ours = results(lambda q, k, v, f: rapt.attention(q, k, v, score_mod=f, **options))
    exact, plain_errors = errors(dout)
    sums = results(without_cancellation, lambda x: x.double().abs(), dout.abs())
    for i, (x, wanted, error) in enumerate(zip(ours, exact, plain_errors, strict=True)):
        if i > 3 and wanted.numel() < 64:
            error = max(
                error, *(errors(dout * torch.randn_like(dout).sign())[1][i] for _ in range(7))
            )
        allowed = (3 if i else 2) * error + torch.finfo(dtype).eps * wanted.abs().max()
        excess = ((x - wanted).abs() / (allowed + 16 * 2**-24 * sums[i])).max().item()
        assert excess <= 1, f"result {i}"
    return ours


def ids(*shape, high, dtype=torch.int64):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(1)).to(dtype)


def by_distance(table):
    return lambda x, b, h, i, j: x + table[h, (j - i).clamp(-32, 32) + 32]


def gated(table, of_key):
    return lambda x, b, h, i, j: 5 * torch.tanh(x * of_key[b, j] / 5) + table[h, (i - j) % 65]


def bucket(relative):
    distance = relative.abs()
    far = 8 + (torch.log(distance.clamp(min=8).float() / 8) / math.log(17.3) * 8).long()
    return (relative > 0).long() * 16 + torch.where(distance < 8, distance, far.clamp(max=15))


PATTERNS = dict(
    alibi=(lambda slope: lambda x, b, h, i, j: x + slope[h] * (j - i) / 64, [(4,)]),
    softcap=(lambda: lambda x, b, h, i, j: 3 * torch.tanh(x / 3), []),
    distance=(by_distance, [(4, 65)]),
    buckets=(lambda table: lambda x, b, h, i, j: x + table[bucket(j - i), h], [(32, 4)]),
    forgetting=(lambda f: lambda x, b, h, i, j: x * f[b, h, i] - f[b, h, j], [(2, 4, 200)]),
    graph=(
        lambda table, hops: lambda x, b, h, i, j: x + table[h, hops[b, i, j]],
        [(4, 32), ids(2, 150, 200, high=32, dtype=torch.int32)],
    ),
    documents=(
        lambda doc: lambda x, b, h, i, j: torch.where(doc[i] == doc[j], x, -math.inf),
        [ids(200, high=3) << 40],
    ),
    negative_index=(lambda table: lambda x, b, h, i, j: x + table[i - j], [(200,)]),
    temperature=(lambda t: lambda x, b, h, i, j: x * t, [()]),
    whole_bias=(lambda bias: lambda x, b, h, i, j: x + bias[b, h, i, j], [(2, 4, 150, 200)]),
    steps=(lambda: lambda x, b, h, i, j: x + (x * 0 - 1).detach().floor() * (j & 1), []),
    no_score=(lambda t: lambda x, b, h, i, j: x * 0 + t[j], [torch.randn(200).to(BF16)]),
)


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name, device):
    check(*PATTERNS[name], device)


OPTIONS = dict(
    float16=dict(dtype=FP16, causal=True),
    float32=dict(dtype=FP32),
    d128=dict(size=(2, 300, 300, 4, 4, 128), window=(70, None), causal=True),
    d256=dict(size=(2, 70, 130, 4, 1, 256)),
    d512=dict(size=(2, 70, 130, 4, 1, 512)),
    d520=dict(size=(2, 70, 130, 4, 1, 520)),
    short=dict(size=(2, 33, 33, 4, 4, 32)),
    decode=dict(size=(2, 3, 700, 4, 2, 128), train=False, causal=True),
    deterministic=dict(deterministic=True),
)


@pytest.mark.parametrize("name", OPTIONS)
def test_with_each_family(name, device):
    size = OPTIONS[name].get("size", (2, 150, 200))
    check(gated, [(4, 65), (2, size[2])], device, **OPTIONS[name])


def test_after_softcap_and_bias_and_before_the_mask(device):
    mask, bias = torch.rand(2, 1, 150, 200) < 0.7, torch.randn(1, 4, 150, 200).to(BF16)
    options = dict(mask=mask.to(device), bias=bias.to(device), softcap=2.0)
    check(gated, [(4, 65), (2, 200)], device, **options)


def test_it_equals_a_bias_under_every_other_option(device):
    offsets = torch.tensor([0, 70, 70, 200], dtype=torch.int32, device=device)
    q, k, v = (torch.randn(200, 4, 32, device=device, requires_grad=True) for _ in "qkv")
    table = torch.randn(3, 4, 130, 130, device=device, requires_grad=True)
    options = dict(
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        causal=True,
        dropout_p=0.2,
        dropout_key=torch.tensor([5], device=device),
        sinks=torch.randn(4, device=device),
        alibi_slopes=torch.rand(4, device=device, requires_grad=True),
        return_lse=True,
    )

    def results(**extra):
        out, lse = rapt.attention(q, k, v, **options, **extra)
        learned = (q, k, v, table, options["alibi_slopes"])
        return out, lse, *torch.autograd.grad(out.square().sum() + lse.sum(), learned)

    ours = results(score_mod=lambda x, b, h, i, j: x + table[b][h][i, j])
    torch.testing.assert_close(ours, results(bias=table), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("d", [64, 512])
def test_what_happens_at_masked_scores_does_not_count(d, device):
    def build(table):
        return lambda x, b, h, i, j: x * torch.sqrt((i - j) / 9) + table[i - j] + 7 // (i - j + 1)

    options = dict(size=(1, 150, 150, 2, 2, d), causal=True, window=(69, None))
    check(build, [(70,)], device, **options)


@pytest.mark.parametrize("sq", [1, 150])
@pytest.mark.parametrize("fault", ["index", "negative index", "division"])
def test_a_visible_fault_is_reported_as_bad_lengths_are(fault, sq, device):
    q, k = (torch.randn(2, s, 2, 64).to(device, BF16) for s in (sq, 300))
    table = torch.zeros(300, device=device)
    function = {
        "index": lambda x, b, h, i, j: x + table[j + b],
        "negative index": lambda x, b, h, i, j: x + table[-1 - j - b],
        "division": lambda x, b, h, i, j: x + j // (1 - b),
    }[fault]
    if device.type == "cpu":
        with pytest.raises(rapt.BadLengthsError, match="score_mod"):
            rapt.attention(q, k, k, score_mod=function)
        return
    out = rapt.attention(q, k, k, score_mod=function).cpu()
    assert out[0].isfinite().all()
    assert out[1].isnan().all()
    with pytest.raises(rapt.BadLengthsError, match="score_mod"):
        rapt.check_errors()


def test_a_function_may_divide_often_and_by_any_number():
    def function(divisor):
        return lambda x, b, h, i, j: x + sum((i - j) // (n * divisor) % n for n in range(2, 16)) / 9

    check(
        lambda: function(3), [], torch.device("cpu"), FP32, size=(1, 70, 70, 1, 1, 8), train=False
    )
    q = torch.randn(1, 9, 1, 8)
    rapt.attention(q, q, q, score_mod=lambda x, b, h, i, j: x + j // 1)
    with pytest.raises(rapt.BadLengthsError):
        rapt.attention(q, q, q, score_mod=lambda x, b, h, i, j: x + j // 0)


def test_new_numbers_lengths_and_strides_compile_nothing_and_are_never_stale(device):
    def once(length, factor, step):
        table = torch.randn(length * step).to(device)[::step]
        size = (1, length, length, 2, 2, 64)
        function = lambda x, b, h, i, j: x * factor + table[j] * (i % step)  # noqa: E731
        check(lambda: function, [], device, size=size, train=False)

    once(300, 0.5, 2)
    before = system.kernel_counts()
    for arguments in ((300, 0.25, 2), (310, -1.0, 3), (290, 0.0, 5)):
        once(*arguments)
    assert system.kernel_counts() == before


def test_deterministic_gradients_of_a_table_have_the_same_bits(device):
    def once():
        torch.manual_seed(0)
        return check(gated, [(4, 65), (2, 200)], device, deterministic=True)

    assert all(map(torch.equal, once(), once()))


def by_position(table, gate):
    """Sums along diagonals, rows and columns, each with a factor of its own."""
    return lambda x, b, h, i, j: (
        x + table[h, (j - i).clamp(-32, 32) + 32] / 2 + gate[b, h, i] - gate[b, h, j].tanh()
    )


def by_pairs(table, grid, hops):
    """Sums by slots: with a step between their elements, and over two axes with a factor."""
    return lambda x, b, h, i, j: x + table[hops[b, i, j], h] + grid[h, i % 8, j & 15] * (j & 3)


LEARNED = dict(
    by_position=(by_position, [(4, 65), (2, 4, 333)]),
    by_pairs=(by_pairs, [(20, 4), (4, 8, 16), ids(2, 201, 333, high=20, dtype=torch.int32)]),
)


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("name", LEARNED)
def test_several_lookups_in_one_function(name, d, device):
    check(*LEARNED[name], device, size=(2, 201, 333, 4, 2, d), causal=True)


@pytest.mark.parametrize("name", LEARNED)
def test_several_lookups_have_the_same_bits_if_deterministic(name, device):
    def once():
        torch.manual_seed(0)
        size = (2, 201, 333, 4, 2, 64)
        return check(*LEARNED[name], device, size=size, causal=True, deterministic=True)

    assert all(map(torch.equal, once(), once()))


@pytest.mark.parametrize("name", ["distance", "graph"])
def test_an_element_keeps_a_tiny_gradient_and_a_nan_stays_in_its_head(name, device):
    build, (shape, *others) = PATTERNS[name]
    others = [x.to(device) for x in others]
    q, k, v, dout = (
        torch.randn(2, s, h, 64).to(device, BF16)
        for s, h in ((150, 4), (200, 2), (200, 2), (150, 4))
    )
    table = torch.randn(shape, device=device)
    table[:, 20:28] = -30
    dout[1, 70, 3] = math.nan
    out = rapt.attention(q, k, v, score_mod=build(table.requires_grad_(), *others))
    (ours,) = torch.autograd.grad(out, table, dout)
    visible = band(150, 200).to(device)
    softmax = plain_softmax(q.double(), k.double(), build(table.double(), *others), visible)
    (wanted,) = torch.autograd.grad(mean_of(v.double(), softmax), table, dout.double())
    assert torch.equal(ours.isnan(), wanted.isnan())
    ours, wanted = ours[:3, 20:28], wanted[:3, 20:28]
    assert (ours - wanted).abs().max() <= torch.finfo(BF16).eps * wanted.abs().max()


def random_function(rng):
    """Its floats stay of moderate size, and it has no step where rounding could choose the side."""

    def integer(depth):
        if depth == 0:
            return rng.choice(["i", "j", "i", "j", "h", "b", "(j - i)", "ids[j]"])
        a, b, n = integer(depth - 1), integer(depth - 1), rng.choice([-7, -2, 3, 5, 16])
        return rng.choice([
            f"({a} + {b})", f"({a} - {b})", f"({a} * {n})", f"({a} // {n})", f"({a} % {n})",
            f"abs({a})", f"{a}.clamp(-9, 40)", f"({a} ^ {b})", f"({a} >> 2)", f"(~{a})",
            f"torch.fmod({a}, {n})", f"torch.div({a}, {n}, rounding_mode='trunc')",
            f"torch.where({truth(depth - 1)}, {a}, {b})", f"({a} / {n}).floor().long()",
            f"torch.minimum({a}, {b})", f"(({a} + 0.5) % {n}).int()",
        ])  # fmt: skip

    def truth(depth):
        test = f"({integer(depth)} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {integer(0)})"
        return rng.choice([test, f"(~{test})", f"({test} {rng.choice('&|^')} (j > h))"])

    def real(depth):
        if depth == 0:
            return rng.choice(["x", "x", f"t[{integer(2)} % 70]", f"({integer(1)} % 7 / 4)"])
        a, b = real(depth - 1), real(depth - 1)
        bounded = rng.choice(["tanh", "sin", "cos", "sigmoid", "erf", "atan"])
        growing = rng.choice(["exp", "exp2", "expm1"])
        positive = rng.choice(["log", "log2", "log1p", "sqrt", "rsqrt", "reciprocal"])
        return rng.choice([
            f"({a} + {b})", f"({a} - {b})", f"({a} * torch.{bounded}({b}))", f"(-{a} * 0.7)",
            f"({a} / (2 + {b}.sin()))", f"torch.{growing}({a}.tanh())", f"F.silu({a})",
            f"torch.{positive}(1 + {a} ** 2)", f"torch.where({truth(1)}, {a}, {b})",
            f"F.softplus({a})", f"F.logsigmoid({a})", f"(2 + {a}.cos()) ** {b}.tanh()",
        ])  # fmt: skip

    return f"lambda t, ids: lambda x, b, h, i, j: x / 2 + t[j] + {real(2)}"


@pytest.mark.parametrize("seed", [param(seed, stress=seed >= 2) for seed in range(40)])
def test_random_functions(seed, device):
    if device.type == "cuda" and seed >= 8:
        pytest.skip("each function costs a GPU several compilations")
    text = random_function(random.Random(seed))
    print(text)
    dtype = FP16 if device.type == "cuda" else FP32
    build = eval(text, dict(torch=torch, F=F))
    check(build, [(70,), ids(70, high=50)], device, dtype, size=(2, 37, 70, 4, 2, 16))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (3, TypeError, "score_mod must be a function"),
        (lambda x, b, h, i, j: None, TypeError, "must return a score"),
        (lambda x, b, h, i, j: torch.lgamma(x), NotImplementedError, "lgamma"),
        (lambda x, b, h, i, j: x.add_(1), NotImplementedError, "add_"),
        (lambda x, b, h, i, j: torch.add(x, 1, alpha=2), NotImplementedError, "alpha"),
        (lambda x, b, h, i, j: x if i > j else -x, NotImplementedError, "torch.where"),
        (lambda x, b, h, i, j: x + [1, 2][h], NotImplementedError, "index a tensor"),
        (lambda x, b, h, i, j: x + torch.ones(2, 2)[h], NotImplementedError, "row of numbers"),
        (lambda x, b, h, i, j: x + torch.ones(2, 2, 2)[h], NotImplementedError, r"\(2, 2, 2\)"),
        (lambda x, b, h, i, j: torch.ones(2, 64)[h].sum(), NotImplementedError, "row of 64"),
        (lambda x, b, h, i, j: torch.ones(2, 2)[h].max(0), NotImplementedError, "along a row"),
        (lambda x, b, h, i, j: StraightThrough.apply(x), NotImplementedError, "autograd.Function"),
        (lambda x, b, h, i, j: torch.ops.prims.tanh(x), NotImplementedError, "prims.tanh"),
        (lambda x, b, h, i, j: x + torch.ones(2, 2)[:, h], NotImplementedError, "slice"),
        (lambda x, b, h, i, j: x + torch.ones(2)[x], ValueError, "must be an integer"),
        (lambda x, b, h, i, j: x + torch.ones(0)[h], ValueError, "from 1 to"),
        (lambda x, b, h, i, j: x & 1, ValueError, "only integers"),
        (lambda x, b, h, i, j: sum(x.sin() * n for n in range(99)), ValueError, "too "),
        (lambda x, b, h, i, j: sum([x] * 100_000), ValueError, "too long"),
    ],
)
def test_what_cannot_be_run_is_named(function, error, message):
    q = torch.randn(1, 4, 2, 8)
    with pytest.raises(error, match=message):
        rapt.attention(q, q, q, score_mod=function)


def test_under_compile_export_and_vmap():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(4, 65))

        def forward(self, q):
            function = by_distance(self.table)
            return rapt.attention(
                q, q, q, score_mod=lambda x, b, *at: function(x, b, *at) * (b + 1)
            )

    model, q = Model(), torch.randn(2, 9, 4, 8)
    wanted = model(q)
    gradient = torch.autograd.grad(wanted.sum(), model.table)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)(q)
    torch.testing.assert_close(compiled, wanted)
    torch.testing.assert_close(torch.autograd.grad(compiled.sum(), model.table), gradient)
    torch.testing.assert_close(torch.export.export(model, (q,)).module()(q), wanted)
    torch.testing.assert_close(torch.vmap(model)(q.expand(3, *q.shape))[2], wanted)


def test_compiled_code_follows_what_the_function_captures():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def attend(q, table, start, period, factor):
        def function(x, b, h, i, j):
            return x * factor + table.exp()[h, (i - j) % period] + table[0, start] * j / q.shape[1]

        return rapt.attention(q, q, q, score_mod=function)

    compiled = torch.compile(attend, backend=backend, fullgraph=True)
    for step in range(5):
        q, table = torch.randn(1, 9 + step, 2, 8), torch.randn(2, 9, requires_grad=True)
        arguments = (q, table, torch.tensor(step), 3 + step, 0.5 + step)
        results = [
            (out := f(*arguments), *torch.autograd.grad(out.square().sum(), table))
            for f in (compiled, attend)
        ]
        torch.testing.assert_close(*results)
    # One for the first numbers, and one for any. The compiler makes the second again for floats.
    assert len(graphs) <= 3


def test_a_function_that_the_compiler_cannot_trace_breaks_the_graph():
    calls = []

    def function(x, b, h, i, j):
        calls.append(None)
        return x * len(calls)

    def attend(q, function):
        return rapt.attention(q, q, q, score_mod=function)

    q, compiled = torch.randn(1, 4, 2, 8), torch.compile(attend, backend="eager")
    for count in (1, 2):
        torch.testing.assert_close(compiled(q, function), attend(q, lambda x, *_, n=count: x * n))
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        compiled(q, lambda x, *_: StraightThrough.apply(x))


def test_operations_on_short_rows_are_unrolled():
    q, a, chosen = torch.randn(1, 9, 2, 8), torch.randn(9, 3, requires_grad=True), ids(9, 4, high=9)

    def results(**options):
        out = rapt.attention(q, q, q, **options)
        return out, *torch.autograd.grad(out.square().sum(), a)

    def function(x, b, h, i, j):
        return x + torch.dot(a[i], a[j]) + (chosen[i] == j.unsqueeze(-1)).any(dim=-1)

    bias = a @ a.T + (chosen[:, None] == torch.arange(9)[:, None]).any(-1)
    torch.testing.assert_close(results(score_mod=function), results(bias=bias[None, None]))


@pytest.mark.parametrize("seed", range(4))
def test_second_derivatives(seed):
    text = random_function(random.Random(seed))
    build, positions = eval(text, dict(torch=torch, F=F)), ids(70, high=50)
    inputs = [*torch.randn(3, 2, 9, 2, 8), torch.randn(70), torch.randn(9)]

    def results(attend, dtype):
        q, k, v, table, behind = leaves = [x.to(dtype).requires_grad_() for x in inputs]

        def function(x, b, h, i, j):  # At hidden scores it is NaN, and divides by 0.
            return (
                build(table, positions)(x, b, h, i, j) * (i - j + 1).sqrt()
                + behind[8 // (i - j + 1)]
            )

        out = attend(q, k, v, score_mod=function, causal=True, return_lse=True)[0]
        first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    exact = results(lambda *x, return_lse, **y: reference.attention(*x, **y), torch.float64)
    for x, wanted in zip(results(rapt.attention, FP32), exact, strict=True):
        assert (x - wanted).abs().max() <= 1e-4 * wanted.abs().max()
