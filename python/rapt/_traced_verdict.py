"""Decides, while Dynamo traces an attention call, how the compiled code is to run it."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rapt import _probe
from rapt._memory_order import BHSD
from rapt._private import comptime
from rapt._pytorch_choice import Verdict, indirect_verdict

# Only a `comptime` callback gets the fake tensors, and it cannot return anything. A function under
# `assume_constant_result` can return one scalar, but gets no fake tensors. So the verdict passes
# from the first to the second through this list. Dynamo traces in one thread at a time.
_traced_items: list[Any] = []


def _judge_traced_call(context: Any) -> None:
    def local(name: str) -> Any:
        variable = context.get_local(name)
        return (
            variable.as_python_constant() if variable.is_python_constant() else variable.as_fake()
        )

    *tensors, dropout_p, is_causal, scale, enable_gqa, lower_right = (
        local(name) for name in inspect.signature(traced_verdict).parameters
    )
    try:
        arguments = (*tensors, float(dropout_p), bool(is_causal))
        verdict = indirect_verdict(arguments, bool(enable_gqa), bool(lower_right))
        if not verdict[0]:
            # Compiled code cannot fall back, so any reason to do so must be found here.
            _probe.plan_traced(
                tensors,
                enable_gqa,
                causal=bool(is_causal or lower_right),
                q_offset=None if lower_right else 0,
                scale=None if scale is None else float(scale),
                dropout_p=float(dropout_p),
            )
    except GuardOnDataDependentSymNode:
        verdict = ("its sizes depend on data", BHSD, 0)
    except (RuntimeError, TypeError, ValueError) as error:
        if _probe.is_real_fault(error):
            raise
        verdict = (_probe.reason_for(error), BHSD, 0)
    reason, order, unsaved = verdict
    _traced_items[:] = (reason, unsaved, *order)


@torch.compiler.assume_constant_result
def _traced_item(index: int) -> Any:
    return _traced_items[index]


def traced_verdict(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    lower_right: bool,
) -> Verdict:
    comptime(_judge_traced_call)
    order = (_traced_item(2), _traced_item(3), _traced_item(4), _traced_item(5))
    return _traced_item(0), order, _traced_item(1)
