"""Tries a call that was meant for `flex_attention` or `varlen_attn`, or says why it cannot run."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _core, _ops, _probe, _routing
from rapt._attention import flatten
from rapt._call import Flat, Options, Tensors


def takes_new_code(function: Any, module: ModuleType) -> bool:
    """Whether it is the module's own. A user may have put a wrapper in its place."""
    is_plain = inspect.isfunction(function) and not function.__closure__
    return is_plain and function.__globals__ is vars(module)


def _plan(tensors: Flat, options: Flat) -> None:
    if (shape := Options(*options).packed_mask_shape) is not None:
        bits = tensors[0].new_empty(_core.block_mask_bytes(shape, 0), dtype=torch.uint8)
        tensors = tuple(Tensors(*tensors)._replace(mask=bits))
    _core.explain(tensors, options, _ops.needed_gradients(tensors))


def attempt(
    run: Callable[[], Any],
    inputs: tuple[Tensor, Tensor, Tensor],
    options: dict[str, Any],
    refused: str,
) -> Any:
    """The results of `run`, which calls `attention` with these arguments, or else a reason.

    That is `refused` if the arguments are at fault.
    """
    if is_dynamo_compiling():
        # Compiled code cannot fall back, so any reason to do so must be found now.
        return _probe.traced_refusal(_plan, flatten(*inputs, **options)) or run()

    def kind() -> Flat:
        program = options.get("score_mod")
        return *_routing.class_of((*inputs, None, 0.0, False)), program and program.code

    if _routing.not_compiled and kind() in _routing.not_compiled:
        return _probe.NOT_COMPILED
    try:
        return run()
    except (RuntimeError, TypeError, ValueError) as error:
        if _probe.is_real_fault(error):
            raise
        if (reason := _probe.reason_for(error)) == _probe.REFUSED:
            return refused
        _routing.not_compiled.add(kind())
        return reason
