"""The stand-in for PyTorch's `flex_attention`. As in `_routing`, PyTorch gets what Rapt cannot run.

Programs import that function by name, and often compile it, before they call `enable`. So the
function object stays, and gets the code of `_entry`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import flex_attention as pytorch

from rapt import _core, _flex, _private, _routing, _trace_compiled
from rapt._attempt import attempt, takes_new_code
from rapt._block_mask import BlockMask, deciding_lists
from rapt._call import Flat
from rapt._mask_build import request_of, try_prepare
from rapt._trace import Program, Trace, why_not

_REFUSED = "Rapt refuses its arguments; rapt.flex_attention says why"
_FILE = __file__


def _try_trace(function: Any, device: torch.device) -> Program | str:
    if is_dynamo_compiling():
        return _trace_compiled.try_trace(function, device, False)
    try:
        trace = Trace(function, device)
    except Exception as error:  # The function may raise anything when it meets stand-ins.
        return why_not(error)
    return _routing.tensor_refusal(trace.tensors) or Program(
        trace.code, trace.numbers, trace.tensors
    )


def _attempt(*arguments: Any) -> Any:
    """The results, or why PyTorch should have the call."""
    query, key, value, score_mod, mask, scale, gqa, return_lse, kernel_options, aux = arguments
    if reason := _routing.refusal(query, key, value, None, 0.0):
        return reason
    try:
        mask = _flex.checked_mask(query, key, value, mask, gqa)
        _flex.check_options(return_lse, kernel_options, aux)
        inputs = _flex.as_inputs(query, key, value)
        program = None if score_mod is None else _try_trace(score_mod, query.device)
        if isinstance(program, str):
            return program
        if mask is not None:
            request = request_of(mask, query.device, (query.shape[0],), query.shape[1])
            mask = try_prepare(request, deciding_lists(mask), mask)
    except (RuntimeError, TypeError, ValueError) as error:
        if not is_dynamo_compiling() and isinstance(
            error, _core.BadLengthsError | torch.OutOfMemoryError
        ):
            raise
        return _REFUSED
    if isinstance(mask, str):
        return mask
    options = {"score_mod": program, "mask": mask, "scale": scale}
    implied = {"layout": "bhsd", "return_max_scores": aux is not None and bool(aux.max_scores)}
    return attempt(
        lambda: _flex.attend(*inputs, return_lse, aux, options),
        inputs,
        {**options, **implied},
        _REFUSED,
    )


_attempt_eagerly = torch.compiler.disable(_attempt)


def route(*arguments: Any) -> Any:
    # `torch.compile(flex_attention)` has nothing else to compile, and eager calls keep their masks.
    is_alone = is_dynamo_compiling() and _private.may_break_in(_FILE)
    outcome = (_attempt_eagerly if is_alone else _attempt)(*arguments)
    if not isinstance(outcome, str):
        return outcome
    *first, mask, scale, gqa, return_lse, kernel_options, aux = arguments
    if isinstance(mask, BlockMask):
        mask = pytorch.BlockMask(*mask.as_tuple(flatten=False))
    results = _PYTORCH_FLEX(*first, mask, scale, gqa, return_lse, kernel_options, return_aux=aux)
    _routing.notice(outcome, "flex_attention")
    return results


def _entry(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    from rapt._flex_routing import route  # This code runs with the globals of PyTorch's module.

    options = (scale, enable_gqa, return_lse, kernel_options, return_aux)
    return route(query, key, value, score_mod, block_mask, *options)


def _has_known_form(function: Any) -> bool:
    """A later PyTorch may have more parameters."""
    if not takes_new_code(function, pytorch):
        return False
    theirs, ours = (inspect.getfullargspec(x)[:-1] for x in (function, _entry))
    return theirs == ours


REPLACEMENTS: Flat = ()
if _has_known_form(pytorch.flex_attention):
    _PYTORCH_FLEX = _routing.copy_of(pytorch.flex_attention)
    REPLACEMENTS = ((pytorch.flex_attention, "__code__", _entry.__code__),)
