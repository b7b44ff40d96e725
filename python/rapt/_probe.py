"""Finds out whether the library can run a call, without running it, and why a call has failed."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rapt import _core, _private, _sdpa
from rapt._attention import explain
from rapt._call import Flat
from rapt._memory_order import BHSD
from rapt._private import Dynamo, comptime
from rapt._pytorch_choice import Verdict, indirect_verdict

# A tensor's shape and type, and whether it needs a gradient.
TensorSpec = tuple[Sequence[int], torch.dtype, bool]

REFUSED = "Rapt refuses its arguments; rapt.scaled_dot_product_attention says why"
NOT_COMPILED = "a kernel could not be compiled"

# NVRTC is missing, too old or has failed, or the driver cannot use what it made (errors 2xx).
_COMPILER_FAULT = re.compile(r"nvrtc|^CUDA error 2\d\d \(.*\) while loading", re.IGNORECASE)
_NOT_TRACED = "torch.compile cannot trace the call"
_UNKNOWN_SIZE = 128


def is_real_fault(error: Exception) -> bool:
    """Whether the caller must hear of this error, although PyTorch might get through the call."""
    if isinstance(error, _core.BadLengthsError | torch.OutOfMemoryError):
        return True
    refused = isinstance(error, NotImplementedError | TypeError | ValueError)
    return not (refused or _COMPILER_FAULT.search(str(error)))


def reason_for(error: Exception) -> str:
    """What to tell the user of an error that is no real fault."""
    if _COMPILER_FAULT.search(message := str(error)):
        return f"{NOT_COMPILED}: {message.splitlines()[0].rstrip(':')}"
    return REFUSED


def _without_memory(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, learned: bool
) -> Tensor:
    strides = [0] * len(shape)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=learned)


def plan(device: torch.device, specs: dict[str, TensorSpec], **options: Any) -> None:
    """Plans a call of `attention`, which compiles both passes. Its tensors take no memory."""
    with _private.outside_modes_and_transforms(), torch.inference_mode(False):
        for name, (shape, dtype, learned) in specs.items():
            options[name] = _without_memory(shape, dtype, device, learned)
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            explain(layout="bhsd", **options)


def _example_size(size: Any) -> int:
    """Reading the hint adds no guard. A size that depends on data has none."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return _UNKNOWN_SIZE if hint is None else int(hint)


def _plan_traced(arguments: _sdpa.Arguments, scale: Any, gqa: bool, lower_right: bool) -> None:
    """Raises now what the call on these fake tensors would raise in compiled code."""
    (*tensors, dropout_p, is_causal, _), _ = _sdpa.translate(arguments, gqa)
    training = torch.is_grad_enabled()
    specs: dict[str, TensorSpec] = {
        name: ([_example_size(size) for size in x.shape], x.dtype, training and x.requires_grad)
        for name, x in zip(("q", "k", "v", "mask", "bias"), tensors, strict=True)
        if isinstance(x, Tensor)
    }
    options = {"causal": is_causal or lower_right, "q_offset": None if lower_right else 0}
    scale = None if scale is None else float(scale)
    plan(arguments[0].device, specs, scale=scale, dropout_p=dropout_p, **options)


def _judge_traced_call(context: Any) -> None:
    dynamo = Dynamo(context)
    *tensors, dropout_p, is_causal, scale, enable_gqa, lower_right = map(
        dynamo.value, inspect.signature(traced_verdict).parameters
    )
    try:
        arguments = (*tensors, float(dropout_p), bool(is_causal))
        verdict = indirect_verdict(arguments, bool(enable_gqa), bool(lower_right))
        if not verdict[0]:
            # Compiled code cannot fall back, so any reason to do so must be found here.
            _plan_traced(arguments, scale, enable_gqa, bool(lower_right))
    except GuardOnDataDependentSymNode:
        verdict = ("its sizes depend on data", BHSD, 0)
    except (RuntimeError, TypeError, ValueError) as error:
        if is_real_fault(error):
            raise
        verdict = (reason_for(error), BHSD, 0)
    dynamo.extend("found", list(verdict))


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
    """Decides, while Dynamo traces an attention call, how the compiled code is to run it."""
    found: list[Any] = []
    comptime(_judge_traced_call)
    return tuple(found) if found else (_NOT_TRACED, BHSD, 0)


def _run_check(context: Any) -> None:
    dynamo, training = Dynamo(context), torch.is_grad_enabled()

    def example(x: Any) -> Any:
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return _example_size(x) if isinstance(x, torch.SymInt) else float(x)
        if not isinstance(x, Tensor):
            return x
        if type(x) is not _private.FakeTensor:
            raise TypeError(f"Rapt does not know {type(x).__name__}")
        shape = [_example_size(size) for size in x.shape]
        return _without_memory(shape, x.dtype, x.device, training and x.requires_grad)

    check, call, reason = dynamo.value("check"), dynamo.value("call"), ""
    try:
        with _private.outside_modes_and_transforms(), torch.inference_mode(False):
            check(*torch.fx.node.map_aggregate(call, example))
    except (RuntimeError, TypeError, ValueError) as error:
        if is_real_fault(error):
            raise
        reason = str(error)
    dynamo.extend("found", [reason])


def traced_refusal(check: Callable[..., None], call: Flat) -> str:
    """While Dynamo traces: what `check(*call)` raises for tensors of the example's sizes, or ""."""
    found: list[str] = []
    comptime(_run_check)
    return found[0] if found else _NOT_TRACED
