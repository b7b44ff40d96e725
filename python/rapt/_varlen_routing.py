"""The stand-ins for PyTorch's `varlen_attn` and `varlen_attn_out`.

Programs import them by name. So, as in `_flex_routing`, the function objects stay and get new code.
"""

import inspect
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen as pytorch

from rapt import _routing
from rapt._attempt import attempt, takes_new_code
from rapt._attention import attention
from rapt._operation import is_direct
from rapt._private import is_autocasting

_REFUSED = "Rapt refuses its arguments; rapt.attention says why"
# The optional parameters, each with what it means in a release of PyTorch that lacks it.
_OPTIONAL = {
    "is_causal": False,
    "return_aux": None,
    "scale": None,
    "window_size": (-1, -1),
    "enable_gqa": True,
    "seqused_k": None,
    "block_table": None,
    "num_splits": None,
    "out": None,
}
_KNOWN = {"query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k", *_OPTIONAL}


def _options(call: dict[str, Any]) -> dict[str, Any]:
    left, right = call["window_size"]
    return {
        "cu_seqlens_q": call["cu_seq_q"],
        "cu_seqlens_k": call["cu_seq_k"] if call["block_table"] is None else None,
        "seqlens_k": call["seqused_k"],
        "page_table": call["block_table"],
        "scale": call["scale"],
        "causal": call["is_causal"] or right == 0,
        "window": (None if left < 0 else left, None if right <= 0 else right),
        "deterministic": True if call["num_splits"] == 1 else None,
        "return_lse": call["return_aux"] is not None and bool(call["return_aux"].lse),
    }


def _attend(query: Tensor, call: dict[str, Any], options: dict[str, Any]) -> Any:
    results = attention(query, call["key"], call["value"], **options)
    out, *lse = results if options["return_lse"] else (results,)
    if call["out"] is not None:
        out = call["out"].copy_(out)
    elif query.stride(0) < query.stride(1):  # PyTorch's output has the query's memory order.
        out = out.transpose(0, 1).contiguous().transpose(0, 1)
    return (out, *lse) if lse else out


def _try(call: dict[str, Any]) -> Any:
    """The results, or why PyTorch should have the call."""
    query, key, value = inputs = call["query"], call["key"], call["value"]
    if reason := _routing.refusal(query, key, value, None, 0.0, is_direct(inputs)):
        return reason
    if is_autocasting() and torch.is_autocast_enabled(query.device.type):
        with torch.autocast(query.device.type, enabled=False):  # PyTorch's function ignores it.
            return _try(call)
    out = call["out"]
    if (
        query.dim() != 3
        or key.dim() < 3
        or len(call["window_size"] or ()) != 2
        or not (call["enable_gqa"] or query.shape[1] == key.shape[-2])
        or (out is not None and (out.shape, out.dtype) != (query.shape, query.dtype))
    ):
        return _REFUSED
    options = _options(call)
    return attempt(lambda: _attend(query, call, options), inputs, options, _REFUSED)


def route(name: str, given: dict[str, Any]) -> Any:
    unknown = [x for x in given if x not in _KNOWN and given[x] is not _DEFAULTS[name].get(x)]
    outcome = f"Rapt does not know {unknown[0]}" if unknown else _try({**_OPTIONAL, **given})
    if not isinstance(outcome, str):
        return outcome
    results = _ORIGINALS[name](**given)
    _routing.notice(outcome, "varlen_attn")
    return results


def _entry_for(function: Any) -> CodeType:
    """Code that calls `route`. It has the function's parameters, which each release has changed."""
    spec, name = inspect.getfullargspec(function), function.__name__
    parameters = [*spec.args, "*", *spec.kwonlyargs] if spec.kwonlyargs else spec.args
    given = ", ".join(f"{x!r}: {x}" for x in (*spec.args, *spec.kwonlyargs))
    source = (
        f"def {name}({', '.join(parameters)}):\n"
        f"    from {__name__} import route\n"
        f"    return route({name!r}, {{{given}}})\n"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, f"<Rapt's {name}>", "exec"), namespace)
    return namespace[name].__code__


_FUNCTIONS = {
    name: function
    for name in ("varlen_attn", "varlen_attn_out")
    if takes_new_code(function := vars(pytorch).get(name), pytorch)
}
_ORIGINALS = {name: _routing.copy_of(x) for name, x in _FUNCTIONS.items()}
_DEFAULTS = {
    name: {x.name: x.default for x in inspect.signature(function).parameters.values()}
    for name, function in _ORIGINALS.items()
}
REPLACEMENTS = tuple((x, "__code__", _entry_for(x)) for x in _FUNCTIONS.values())
