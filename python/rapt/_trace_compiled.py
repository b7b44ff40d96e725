"""Traces a score or mask function while torch.compile traces the caller.

Dynamo first makes a graph of the function, as it does for FlexAttention, and so guards all that the
function captures. That graph is then run on the stand-ins of `_trace`. What it does to captured
tensors alone moves to the caller's graph, so the compiled program holds only ordinary operations
and Rapt's operators. Importing this module imports the compiler.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from rapt import _mask_build
from rapt._private import Dynamo, comptime
from rapt._trace import APPROXIMATE_TANH, OWN_DERIVATIVE, Program, Trace, _refuse, is_traced


class _GraphTrace(Trace):
    """Its tensors are fake ones. Unless it `keeps_symbols`, it specialises on every number."""

    def __init__(
        self, dynamo: Dynamo, keeps_symbols: bool, function: Any, device: torch.device
    ) -> None:
        self.dynamo, self.keeps_symbols = dynamo, keeps_symbols
        super().__init__(function, device)

    def run(self, function: Any, *arguments: Any, **options: Any) -> Any:
        return self.dynamo.record(function, arguments, options)

    def lift_symbol(self, x: Any) -> Any:
        if self.keeps_symbols:
            return super().lift_symbol(x)
        return self.lift(int(x) if isinstance(x, torch.SymInt) else float(x))

    def replay(self, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        for node in graph.graph.nodes:
            arguments, options = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return arguments[0]
            if node.op == "placeholder":
                values[node] = inputs.pop(0)
            elif node.op == "get_attr":
                values[node] = graph.get_submodule(str(node.target))
            else:
                values[node] = self._apply(node, arguments, options)
        return None

    def _apply(self, node: fx.Node, arguments: Any, options: Any) -> Any:
        target: Any = node.target
        example = node.meta.get("example_value")
        if graphs := [x for x in arguments if isinstance(x, fx.GraphModule)]:
            calls = [str(x.target) for x in graphs[0].graph.nodes if x.op.startswith("call")]
            if calls != [APPROXIMATE_TANH]:
                _refuse(OWN_DERIVATIVE)
            result = arguments[-1].tanh()
            return (result,) * len(example) if isinstance(example, tuple) else result
        if example is None:  # It only has an effect, such as entering no_grad.
            _refuse(getattr(target, "__name__", target))
        if getattr(target, "__name__", "") == "getitem" and isinstance(arguments[0], Tensor):
            # PyTorch would read an index of no axes on the host.
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            lifted = (self.lift(x) if isinstance(x, Tensor) and not x.dim() else x for x in indices)
            arguments = (arguments[0], tuple(lifted))
        if not is_traced([*arguments, *options.values()]):
            return self.run(target, *arguments, **options)
        if node.op == "call_method":
            return getattr(arguments[0], target)(*arguments[1:], **options)
        return target(*arguments, **options)


def _trace_locals(context: Any) -> None:
    dynamo = Dynamo(context)
    device, is_mask = dynamo.value("score").device, dynamo.value("is_mask")
    graph, captured = dynamo.graph_of("function", "score", is_mask)

    def function(*arguments: Any) -> Any:
        return arguments[0].trace.replay(graph, [*arguments, *captured])

    def run(keeps_symbols: bool) -> Trace:
        tracer = functools.partial(_GraphTrace, dynamo, keeps_symbols)
        return _mask_build.trace(function, device, tracer) if is_mask else tracer(function, device)

    try:
        try:
            trace = run(True)
        except NotImplementedError:  # Perhaps the numbers took too many of the tensors' places.
            trace = run(False)
    except (AttributeError, NotImplementedError, TypeError) as error:
        dynamo.extend("found", [str(error)])
    else:
        dynamo.extend("found", [trace.code, tuple(trace.numbers), *trace.tensors])


def try_trace(function: Callable[..., Any], device: torch.device, is_mask: bool) -> Program | str:
    """Call it only under Dynamo. A string says why the function cannot be part of the graph."""
    if not callable(function):
        return "it is no function"
    # Only for a score that needs a gradient does Dynamo keep an autograd.Function visible.
    score = torch.empty(0, device=device).new_empty((), requires_grad=torch.is_grad_enabled())  # noqa: F841
    found: list[Any] = []
    comptime(_trace_locals)
    if len(found) < 2:
        return found[0] if found else "torch.compile cannot trace the function"
    return Program(found[0], list(found[1]), found[2:])


def outside_graph(reason: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Breaks the graph for a call. Under `fullgraph=True`, the error gives the reason."""
    comptime(lambda context: context.graph_break(Dynamo(context).value("reason")))
    return torch.compiler.disable(function)(*arguments)
