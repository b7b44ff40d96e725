"""`F.layer_norm` and `F.rms_norm` after `rapt.enable()`."""

import contextlib
import re
import warnings
from unittest import mock

import pytest
import torch
from row_cases import randn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rapt
from rapt import _core

BRAIN, FULL = torch.bfloat16, torch.float32
NORMS = pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm], ids=["layer", "rms"])

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")


@contextlib.contextmanager
def enabled(least=0):
    """Yields a function that gives the report on the block so far."""
    before = rapt.report()
    with rapt.enable(), mock.patch("rapt._norm_routing.LEAST_ELEMENTS", least):
        yield lambda: rapt.report() - before


def forward_calls(report):
    return sum(count for (name, _), count in report.calls.items() if name == "norm_forward")


def check(run, calls):
    """`run` gives what it gives without Rapt, in the same types, and runs `calls` norms on Rapt."""
    expected = tree_leaves(run())
    with enabled() as report:
        actual = tree_leaves(run())
        assert forward_calls(report()) == calls
    for x, y in zip(actual, expected, strict=True):
        eps = max(torch.finfo(y.dtype).eps, 1e-5)
        torch.testing.assert_close(x, y, rtol=0, atol=4 * eps * float(y.detach().abs().max()))
    assert actual[0].stride() == expected[0].stride()


def inputs_of(norm, device, types=(FULL, FULL), shape=(4, 5, 96), axes=1):
    """x and the norm's parameters."""
    shapes = [shape] + [shape[-axes:]] * (0 if types[1] is None else 1 + (norm is F.layer_norm))
    made = (randn(*size, device=device, dtype=types[i > 0]) for i, size in enumerate(shapes))
    return [t.requires_grad_() for t in made]


def applied(norm, axes=1):
    return lambda x, *parameters: norm(x, x.shape[-axes:], *parameters)


def with_gradients(function, inputs, **options):
    y = function(*inputs)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    return y, *torch.autograd.grad(y, inputs, dy, **options)


@NORMS
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("types", [(BRAIN, FULL), (BRAIN, BRAIN), (FULL, BRAIN), (FULL, None)])
def test_types_are_those_of_pytorch_and_so_are_its_refusals(device, norm, autocast, types):
    inputs = inputs_of(norm, device, types)
    function = torch.autocast(device.type, BRAIN, enabled=autocast)(applied(norm))
    try:
        function(*inputs)
    except RuntimeError as error:
        with enabled(), pytest.raises(RuntimeError, match=re.escape(str(error))):
            function(*inputs)
        return
    # PyTorch's sums over rows are coarser than Rapt's if x has 16 bits and the parameters have 32.
    compared = 2 if types == (BRAIN, FULL) else None
    check(lambda: with_gradients(function, inputs)[:compared], 1)
    check(torch.no_grad()(lambda: function(*inputs)), 1)


def test_autocast_that_widens_reads_the_input_as_it_is(device):
    """A GPU's rule, here on any device."""
    inputs = inputs_of(F.layer_norm, device, (BRAIN, FULL))
    expected = with_gradients(lambda x, *rest: F.layer_norm(x.float(), (96,), *rest), inputs)
    function, saved = applied(F.layer_norm), []
    with (
        enabled(),
        mock.patch.multiple("rapt._norm_routing", _WIDENED=[(device.type,)] * 2, ways={}),
        torch.autocast(device.type, BRAIN),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        for twice in (False, True):
            results = with_gradients(function, inputs, create_graph=twice)
            torch.testing.assert_close(results, expected, rtol=2**-7, atol=1e-5)
    assert saved[0] is inputs[0]


@NORMS
def test_several_axes_and_a_result_that_is_changed_in_place(device, norm):
    inputs = inputs_of(norm, device, shape=(3, 8, 12), axes=2)
    check(lambda: with_gradients(lambda *given: applied(norm, 2)(*given).mul_(2), inputs), 1)


@NORMS
@pytest.mark.parametrize("view", [lambda x: x[:, ::2], lambda x: x.mT.contiguous().mT])
def test_strided_inputs_and_gradients(device, norm, view):
    x, *parameters = inputs = inputs_of(norm, device)

    def run():
        y = applied(norm)(view(x), *parameters)
        return y, *torch.autograd.grad(y, inputs, y.detach().sin().mT.contiguous().mT)

    check(run, int(norm is F.layer_norm or view(x).stride(-1) == 1))


@NORMS
def test_second_and_batched_derivatives(device, norm):
    inputs = inputs_of(norm, device)

    def second():
        gradients = with_gradients(applied(norm), inputs, create_graph=True)[1:]
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), inputs[:2])

    def batched():
        y = applied(norm)(*inputs)
        seeds = torch.stack((y.sin(), y.cos())).detach()
        return torch.autograd.grad(y, inputs, seeds, is_grads_batched=True)

    check(second, 1)
    check(batched, 1)


def test_a_checkpoint_takes_one_route_whatever_watches_forward(device):
    inputs = inputs_of(F.layer_norm, device)

    def watched(*given):
        with FlopCounterMode(display=False):
            return checkpoint(applied(F.layer_norm), *given, use_reentrant=False)

    check(lambda: with_gradients(watched, inputs), 2)


@NORMS
@pytest.mark.parametrize(
    "tracer",
    [
        lambda f, inputs: torch.vmap(f, (0, *[None] * (len(inputs) - 1))),
        lambda f, inputs: lambda *given: torch.func.jvp(f, given, given),
        lambda f, inputs: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
    ],
    ids=["vmap", "jvp", "compile"],
)
def test_tracers_and_transforms_keep_the_norms_of_pytorch(device, norm, tracer):
    inputs = inputs_of(norm, device)

    def function(x, *parameters):
        """On a GPU, PyTorch 2.11 garbles a symbolic `normalized_shape`."""
        return norm(x, (96,), *parameters)

    check(lambda: tracer(function, inputs)(*inputs), 0)


def test_modules_are_exported_scripted_and_traced_as_before(device):
    module = torch.nn.Sequential(torch.nn.LayerNorm(96), torch.nn.RMSNorm(96)).to(device)
    x = torch.randn(4, 96, device=device)
    rows = {"input": {0: torch.export.Dim("rows")}}
    check(lambda: torch.export.export(module, (x,), dynamic_shapes=rows).module()(x), 0)
    check(lambda: torch.fx.symbolic_trace(module)(x), 2)
    if hasattr(torch.jit, "script"):  # Later versions of PyTorch have no TorchScript.
        check(lambda: torch.jit.script(module)(x), 0)
        check(lambda: torch.jit.trace(module, x, check_trace=False)(x), 0)


def test_the_compiler_meets_a_stand_in_only_within_a_graph(device):
    x, graphs = torch.randn(4, 96, device=device), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def too_hard(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = F.layer_norm(x, (96,))
        return x

    with enabled():
        torch.compile(too_hard, backend=backend)(x)
        assert not any("_norm_routing" in str(n.meta) for g in graphs for n in g.graph.nodes)
        torch.compile(lambda x: torch.rms_norm(x, (96,)), backend=backend, fullgraph=True)(x)


def test_a_subclass_meets_the_functions_that_it_knows():
    seen = []

    class Watcher(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            seen.append((function is F.layer_norm, function is torch.layer_norm))
            return super().__torch_function__(function, types, arguments, options)

    x = torch.randn(4, 8).as_subclass(Watcher)
    with enabled():
        assert type(F.layer_norm(x, (8,))) is type(torch.layer_norm(x, (8,))) is Watcher
    assert seen == [(True, False), (False, True)]


@pytest.mark.parametrize(
    "run",
    [
        lambda: F.layer_norm(torch.ones(2, 3, dtype=torch.float64), (3,)),
        lambda: F.layer_norm(torch.ones(2, 3), (3,), eps=-1.0).nan_to_num(),
        lambda: F.rms_norm(torch.ones([2] * 9), (2,)),
        lambda: torch.ones(F.layer_norm(torch.ones(2, 3, device="meta"), (3,)).shape),
        lambda: F.layer_norm(
            torch.nested.nested_tensor([torch.ones(2, 3)]), (3,), *torch.ones(2, 3)
        ).unbind(),
    ],
    ids=["float64", "eps", "axes", "meta", "nested"],
)
def test_what_rapt_refuses_runs_on_pytorch(run):
    check(run, 0)


@pytest.mark.parametrize(
    "arguments",
    [(torch.ones(2, 3), (2,)), (torch.ones(2, 3), (3,), torch.ones(2)), (None, (3,)), (1, 3)],
)
def test_a_slip_raises_the_error_of_pytorch(arguments):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        F.layer_norm(*arguments)
    with enabled(), pytest.raises(expected.type) as raised:
        F.layer_norm(*arguments)
    assert str(raised.value) == str(expected.value)


def test_a_small_call_stays_and_the_report_says_so(device):
    with enabled(least=960) as report:
        for rows in (9, 10, 9):
            F.layer_norm(torch.ones(rows, 96, device=device, requires_grad=True), (96,))
        assert forward_calls(report()) == 1
        assert report().fallbacks == {("layer_norm", "it is too small to gain"): 2}


def test_a_small_call_is_routed_where_the_host_gains(gpu):
    def calls(types, *, training, autocast=False, view=lambda x: x):
        x, *parameters = inputs_of(F.layer_norm, gpu, types)
        with (
            enabled(least=1 << 22) as report,
            torch.set_grad_enabled(training),
            torch.autocast("cuda", BRAIN, enabled=autocast),
        ):
            F.layer_norm(view(x), (96,), *parameters)
            return forward_calls(report())

    assert calls((FULL, FULL), training=False) == 1
    assert calls((FULL, FULL), training=False, view=lambda x: x[:, ::2]) == 0
    assert calls((BRAIN, FULL), training=True, autocast=True) == 1
    assert calls((FULL, FULL), training=True, autocast=True) == 0


def test_a_remembered_route_serves_only_calls_like_its_own():
    x, weight, bias = inputs_of(F.layer_norm, "cpu", shape=(3, 8, 8))
    calls = [
        lambda: F.layer_norm(x, (8,), weight, bias),
        lambda: F.layer_norm(x, (8,), weight, bias, eps=0.5),
        lambda: F.layer_norm(x, (8,), None, bias),
        lambda: F.layer_norm(x.mT, (8,), weight, bias),
        lambda: F.layer_norm(x[1:], (8,), weight, bias),
        lambda: F.layer_norm(x, (8,)),
        lambda: F.layer_norm(x, (8, 8)),
        lambda: F.rms_norm(x, (8,)),
        lambda: F.layer_norm(x.detach(), (8,)),
    ]
    check(lambda: [call() for call in calls * 2], 2 * len(calls))
    with enabled():
        assert [call().requires_grad for call in calls] == [True] * 8 + [False]
        for shape in ((3,), (8, 3)):
            with pytest.raises(RuntimeError, match="normalized_shape"):
                F.layer_norm(x, shape)


def test_a_kernel_that_does_not_compile_is_tried_once():
    x = torch.randn(4, 8)
    with (
        enabled(),
        mock.patch("rapt._norm_routing.not_compiled", {}),
        mock.patch("rapt._routing._noticed", set()),
        mock.patch.object(_core, "norm_forward", side_effect=RuntimeError("NVRTC fails")) as tried,
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        results = [F.layer_norm(x, (8,)) for _ in range(2)]
    assert tried.call_count == len(seen) == 1
    assert torch.equal(results[1], F.layer_norm(x, (8,)))


def test_a_captured_graph_follows_new_values(gpu):
    inputs = inputs_of(F.layer_norm, gpu, (BRAIN, FULL))
    function, graph = torch.autocast("cuda", BRAIN)(applied(F.layer_norm)), torch.cuda.CUDAGraph()
    with enabled():
        with torch.cuda.graph(graph):
            captured = with_gradients(function, inputs)
        fresh = [t.detach().normal_().requires_grad_() for t in inputs]
        graph.replay()
        torch.testing.assert_close(captured, with_gradients(function, fresh), rtol=0, atol=0)
