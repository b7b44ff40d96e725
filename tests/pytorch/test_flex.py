"""`rapt.flex_attention`, and PyTorch's function under `rapt.enable()`."""

import pytest
import torch
from support import (
    assert_near,
    check_left_to_pytorch,
    counting_calls,
    enabled_afresh,
    memory_order,
    normal,
    widened,
    with_gradients,
)
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from torch.utils.checkpoint import checkpoint

import rapt
from rapt import _mask_build, reference

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def by_distance(table):
    return lambda x, b, h, i, j: x + table[h, (i - j).clamp(-4, 4)]


def near(reach):
    return lambda b, h, i, j: (j <= i + 3 * b) & (i - j < reach) & (i != 5)


def inputs(device, length=70, dtype=None):
    q, k, v = (normal(device, 2, length, heads, 16, dtype=dtype) for heads in (4, 2, 2))
    return *(x.transpose(1, 2) for x in (q, k, v)), normal(device, 4, 9, dtype=dtype)


def formula(q, k, v, table, mask, **options):
    options |= dict(layout="bhsd", score_mod=by_distance(table), mask=mask)
    return reference.attention(q, k, v, **options)


def attend(q, k, v, table, mask, function=flex_attention):
    return function(q, k, v, by_distance(table), mask, enable_gqa=True)


def check(run, arguments, mask):
    with counting_calls() as calls:
        actual = with_gradients(run, *arguments, mask)
    assert calls
    assert_near(actual, with_gradients(lambda *x: formula(*x)[0], *widened(arguments), mask))
    assert memory_order(actual[0]) == memory_order(arguments[0])


@pytest.mark.parametrize("maker", [rapt, pytorch])
def test_either_kind_of_mask(maker, device):
    mask = maker.create_block_mask(near(20), 2, None, 70, 70, device)
    check(lambda *x: attend(*x, rapt.flex_attention), inputs(device), mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_form_of_result(dtype):
    q, k, v, table = inputs(CPU, dtype=dtype)
    mask = rapt.create_block_mask(near(20), 2, None, 70, 70, CPU)
    out, lse, maxima = formula(*widened((q, k, v, table)), mask, scale=0.3, return_max_scores=True)
    arguments = (q, k, v, by_distance(table), mask, 0.3, True)
    for wanted in ((True, True), (True, False), (False, True), (False, False)):
        actual, aux = rapt.flex_attention(*arguments, return_aux=AuxRequest(*wanted))
        assert (aux.lse is not None, aux.max_scores is not None) == wanted
        expected = [x for x, is_wanted in zip((lse, maxima), wanted, strict=True) if is_wanted]
        assert_near([actual, *(x for x in aux if x is not None)], [out, *expected])
        assert actual.dtype == dtype
    with pytest.warns(FutureWarning, match="return_lse"):
        assert_near(rapt.flex_attention(*arguments, return_lse=True), (out, lse))


@torch.no_grad()
def test_it_agrees_with_pytorch_on_shared_keys_and_odd_strides():
    q = torch.randn(3, 40, 2, 8).permute(2, 0, 1, 3)
    k, v = torch.randn(1, 3, 50, 8), torch.randn(1, 3, 50, 24)
    mask = pytorch.create_block_mask(near(9), 2, None, 40, 50, CPU)
    options = dict(block_mask=mask, kernel_options={"fwd_BLOCK_M": 64, "BACKEND": "TRITON"})
    actual, expected = (f(q, k, v, **options) for f in (rapt.flex_attention, flex_attention))
    assert_near(actual, expected)
    assert memory_order(actual) == memory_order(expected)


def test_float64_has_its_precision_in_the_function_too():
    arguments = inputs(CPU, 9, torch.float64)
    compiled = torch.compile(rapt.flex_attention, backend="eager")
    expected = with_gradients(lambda *x: formula(*x)[0], *arguments, None)
    for function in (rapt.flex_attention, compiled):
        torch.testing.assert_close(
            with_gradients(attend, *arguments, None, function), expected, rtol=0, atol=1e-12
        )


def test_a_function_that_changes_nothing_costs_nothing():
    q = torch.randn(1, 9, 2, 8)
    assert (
        rapt._attention.flatten(q, q, q, score_mod=lambda x, *_: x)[1]
        == rapt._attention.flatten(q, q, q)[1]
    )


def test_likely_slips_are_refused():
    q, mask = torch.randn(2, 4, 9, 8), rapt.create_block_mask(near(3), 1, 1, 9, 10, CPU)
    for error, message, options in (
        (ValueError, "enable_gqa", dict(key=q[:, :2], value=q[:, :2])),
        (ValueError, "key has a batch of 1", dict(key=q[:1], value=q[:1])),
        (NotImplementedError, "query has 3 axes", dict(query=q[0])),
        (TypeError, "key and value have the dtypes", dict(query=q.half())),
        (TypeError, "block_mask must be a BlockMask", dict(block_mask=q > 0)),
        (ValueError, r"lengths \(9, 10\)", dict(block_mask=mask)),
        (ValueError, "both given", dict(return_lse=True, return_aux=AuxRequest())),
        (ValueError, "SM_SCALE", dict(kernel_options={"SM_SCALE": 2.0})),
        (ValueError, "BACKEND 'RAPT'", dict(kernel_options={"BACKEND": "RAPT"})),
    ):
        with pytest.raises(error, match=message):
            rapt.flex_attention(**dict(query=q, key=q, value=q) | options)


def test_enable_reaches_a_function_that_was_imported_before(device):
    mask, code = (
        pytorch.create_block_mask(near(20), 2, None, 70, 70, device),
        flex_attention.__code__,
    )
    with enabled_afresh() as notices:
        check(attend, inputs(device), mask)
    assert not notices
    assert flex_attention.__code__ is code


def test_compiled_alone_it_needs_no_graph_and_keeps_its_mask(monkeypatch):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(flex_attention, backend=lambda graph, _: graphs.append(graph) or graph)
    with rapt.enable():
        for length in (70, 33):
            mask = pytorch.create_block_mask(near(20), 2, None, length, length, CPU)
            check(lambda *x: attend(*x, compiled), inputs(CPU, length), mask)
        monkeypatch.setattr(_mask_build.BUILD, "run", None)
        check(lambda *x: attend(*x, compiled), inputs(CPU, length), mask)
    assert not graphs


def test_inside_a_graph_it_follows_new_lengths_and_numbers(device):
    def run(*arguments):  # A graph break in a checkpoint would leave all of it uncompiled.
        return checkpoint(attend, *arguments, use_reentrant=False)

    def backend(graph, examples):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    graphs, compiled = [], torch.compile(run, backend=backend)
    with enabled_afresh() as notices:
        for length, reach in ((70, 20), (60, 9), (50, 30)):
            mask = pytorch.create_block_mask(near(reach), 2, None, length, length, device)
            check(compiled, inputs(device, length), mask)
    assert not notices
    assert len(graphs) == 2
    assert all("build_block_mask" in x and "attention_forward" in x for x in graphs)


@torch.no_grad()
def test_compiled_code_follows_the_switch():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: flex_attention(x, x, x) * 2, backend="eager", fullgraph=True)
    q = torch.randn(1, 2, 9, 8)
    with counting_calls() as calls:
        expected = compiled(q)
        with rapt.enable():
            assert_near(compiled(q), expected)
        compiled(q)
    assert len(calls) == 1


def only_tensors(b, h, i, j):
    assert isinstance(i, torch.Tensor)
    return j <= i


LEFT_TO_PYTORCH = {
    "erfinv": lambda: dict(score_mod=lambda x, b, h, i, j: x.tanh().erfinv()),
    "mask_mod uses gcd": lambda: dict(block_mask=masked(lambda b, h, i, j: i.gcd(j) == 1)),
    "raised ValueError": lambda: dict(block_mask=masked(near(3), heads=2)),
    "refuses its arguments": lambda: dict(kernel_options={"SM_SCALE": 2.0}),
    "raised AssertionError": lambda: dict(block_mask=masked(only_tensors)),
}


def masked(function, heads=None):
    return pytorch.create_block_mask(function, None, heads, 9, 9, CPU)


@pytest.mark.parametrize(
    ("reason", "compiled"),
    [*((x, False) for x in LEFT_TO_PYTORCH), ("erfinv", True), ("mask_mod uses gcd", True)],
)
@torch.no_grad()
def test_what_rapt_cannot_run_goes_to_pytorch(reason, compiled):
    torch.compiler.reset()
    function = (
        torch.compile(flex_attention, backend="eager", fullgraph=True)
        if compiled
        else flex_attention
    )
    q, k, options = torch.randn(1, 4, 9, 8), torch.randn(1, 4, 9, 8), LEFT_TO_PYTORCH[reason]()
    check_left_to_pytorch(lambda: function(q, k, k, **options), reason)
