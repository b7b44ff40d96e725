"""The stand-ins for `torch.layer_norm` and `torch.rms_norm`. As in `_routing`, PyTorch gets
the calls that Rapt cannot run, or would not run faster.

`F.layer_norm` and `F.rms_norm` call these two, after they have announced the call to subclasses,
modes and tracers. So those find the functions that they know, and compilers keep PyTorch's norms,
which they fuse with their neighbours.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from rapt import _core, _norm, _private, _probe, _routing
from rapt._call import Flat
from rapt._operation import formula_gradients, is_eager, needs_formula
from rapt._private import is_autocasting
from rapt._report import count_fallback, fallback_count

# Where a call costs the host more than PyTorch's own does, the kernels make up for it from here on.
LEAST_ELEMENTS = 1 << 22

_PYTORCH_RMS_NORM, _PYTORCH_LAYER_NORM = torch.rms_norm, torch.layer_norm
_ORIGINALS = (_PYTORCH_RMS_NORM, _PYTORCH_LAYER_NORM)  # By `centred`, as the next two are.
_NAMES = ("rms_norm", "layer_norm")
# The devices on which autocast runs it in float32. That differs between versions of PyTorch.
_WIDENED = tuple(map(_private.devices_with_autocast_rule, _NAMES))
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_SMALL = "it is too small to gain"
_SMALL_COUNTS = tuple(fallback_count(x, _SMALL) for x in _NAMES)
_UNUSUAL = "it is traced or transformed, or its tensors are not ordinary ones"
_REFUSED = "Rapt does not take its types, shapes or device"
_PERMUTED = "its input is permuted, and PyTorch's result may be too"

# Whether autograd records a call; whether it is direct; the result's type if autocast sets it; and
# whether its input is contiguous and normalised over one axis.
Way = tuple[bool, bool, torch.dtype | None, bool]
# By `_core.kind_of_norm`, what `_choose` said. Asking it takes longer than the rest of a call.
ways: dict[int | None, Way | str] = {}
_small: set[int] = set()  # The kinds for which it said `_SMALL`.
# Why calls of one kind could not be compiled. Trying again would take seconds.
not_compiled: dict[Flat, str] = {}


def _on_pytorch(centred: bool, x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    original: Any = _ORIGINALS[centred]
    return original(x, shape, weight, bias, eps) if centred else original(x, shape, weight, eps)


class _Recorded(torch.autograd.Function):
    """Unlike `rapt.layer_norm`, it takes higher derivatives from PyTorch, which is faster."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, options: Flat, direct: bool) -> Tensor:
        if direct:
            y, statistics, _ = _core.norm_forward((x, weight, bias), options, True)
        else:
            y, statistics, _ = _norm.FUSED.call_operator((x, weight, bias, *(None,) * 3), options)
        ctx.options = options
        ctx.save_for_backward(x, weight, bias, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Flat:
        (centred, eps, out_dtype), needs = ctx.options, ctx.needs_input_grad
        tensors = (*ctx.saved_tensors, dy)
        if (
            not is_dynamo_compiling()
            and _core.direct_route(tensors) is False
            and dy.stride(-1) == 1
        ):
            # The last two of these five are None, as those of `options` and `direct` must be.
            return _core.norm_backward(tensors, (centred, False, needs[1], needs[2]))[:5]
        saved = tensors[:4]
        if not needs_formula() and (is_compiling() or _core.are_plain((dy,))):
            tensors = (*saved, _with_adjacent_columns(dy))
            return *_norm.norm_backward(tensors, centred, False, needs[1:3]), None, None

        def formula(*inputs: Any) -> Tensor:
            x, weight, bias = (
                t.to(out_dtype) if out_dtype and t is not None else t for t in inputs
            )
            with torch.autocast(x.device.type, enabled=False):
                return _on_pytorch(centred, x, x.shape[-1:], weight, bias, eps)

        return *formula_gradients(formula, saved[:3], needs[:3], dy), None, None


_record = _private.eager_apply(_Recorded)


def _with_adjacent_columns(x: Tensor) -> Tensor:
    """PyTorch's copy transposes faster than the kernels do."""
    return x if x.stride(-1) == 1 else x.contiguous()


def _is_permuted(x: Tensor) -> bool:
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return strides != sorted(strides, reverse=True)


def _has_pytorch_types(x: Tensor, weight: Any, bias: Any) -> bool:
    """Whether PyTorch's layer norm takes these outside autocast. If not, it has to raise."""
    first = bias if weight is None else weight
    if first is None:
        return True
    dtype = first.dtype
    if bias is not None and bias.dtype != dtype:
        return False
    return dtype == x.dtype or (dtype == torch.float32 and x.is_cpu)


def _kind_of(x: Tensor, centred: bool, recorded: bool) -> Flat:
    return x.device, x.dtype, x.shape[-1], centred, recorded


def _gains_at_any_size(x: Tensor, weight: Any, centred: bool, way: Way) -> bool:
    """Whether the call costs the host no more on Rapt than on PyTorch."""
    recorded, _, out_dtype, is_simple = way
    if not centred and (x.is_cpu or (weight is not None and weight.dtype != x.dtype)):
        return True  # PyTorch has no fused kernel for it, and runs one for each step.
    if not (x.is_cuda and is_simple):
        return False
    # Autograd takes longer over a function in Python than over its own, but less than over a cast.
    return not recorded or out_dtype not in (None, x.dtype)


def _choose(tensors: Flat, shape: Any, centred: bool) -> Way | str:
    """How to run a call, or why PyTorch should. All that it reads must be in `kind_of_norm`."""
    recorded = _core.direct_route(tensors)
    direct = recorded is not None
    if recorded is None:
        # A checkpoint repeats a call without the modes that observed it, and must take one route.
        if not is_eager(tensors):
            return _UNUSUAL
        recorded = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in tensors
        )
    x, weight, bias = tensors
    if not isinstance(shape, tuple | list) or not shape or x.shape[-len(shape) :] != tuple(shape):
        return _REFUSED

    out_dtype = None
    if is_autocasting() and (kind := x.device.type) in _WIDENED[centred]:
        out_dtype = torch.float32 if torch.is_autocast_enabled(kind) else None
    way = recorded, direct, out_dtype, len(shape) == 1 and x.is_contiguous()
    if x.numel() < LEAST_ELEMENTS and not _gains_at_any_size(x, weight, centred, way):
        return _SMALL
    if any(t is not None and t.dtype not in _FLOATS for t in tensors):
        return _REFUSED
    if centred and out_dtype is None and not _has_pytorch_types(x, weight, bias):
        return _REFUSED
    return way


def _run_reshaped(tensors: Flat, shape: Any, centred: bool, eps: Any, way: Way) -> Tensor | str:
    x, weight, bias = tensors
    sizes = x.shape
    if not x.is_contiguous():
        if not centred and _is_permuted(x):
            return _PERMUTED
        x = _with_adjacent_columns(x)
    if len(shape) == 1:
        return _run((x, weight, bias), centred, eps, way)
    if any(t is not None and t.shape != tuple(shape) for t in (weight, bias)):
        return _REFUSED
    merged = tuple(t if t is None else t.flatten(-len(shape)) for t in (x, weight, bias))
    y = _run(merged, centred, eps, way)
    return y if isinstance(y, str) else _private.untracked_view(y, sizes)


def _run(tensors: Flat, centred: bool, eps: Any, way: Way) -> Tensor | str:
    """Runs a call, or returns why PyTorch should."""
    recorded, direct, out_dtype, _ = way
    if not_compiled and (reason := not_compiled.get(_kind_of(tensors[0], centred, recorded))):
        return reason
    options = (centred, _norm.RMS_EPS if eps is None and not centred else eps, out_dtype)
    try:
        if recorded or not direct:
            return _record(*tensors, options, direct)
        return _core.norm_forward(tensors, options, False)[0]
    except (RuntimeError, TypeError, ValueError) as error:
        if _probe.is_real_fault(error):
            raise
        # PyTorch either accepts these arguments or raises the error that callers expect.
        if (reason := _probe.reason_for(error)) == _probe.REFUSED:
            return _REFUSED
        not_compiled[_kind_of(tensors[0], centred, recorded)] = reason
        return reason


def _route(kind: int | None, centred: bool, tensors: Flat, shape: Any, eps: Any) -> Tensor:
    if (way := ways.get(kind)) is None:
        x, weight, bias = tensors
        call = functools.partial(_on_pytorch, centred, x, shape, weight, bias, eps)
        if not isinstance(x, Tensor):
            return call()
        if has_torch_function_variadic(x, weight, bias):
            return _routing.show_original(_ORIGINALS[centred], call, torch)
        way = _choose(tensors, shape, centred)
        if kind is not None:
            ways[kind] = way
            if way is _SMALL:
                _small.add(kind)
    if isinstance(way, str):
        outcome: Any = way
    elif way[3]:
        outcome = _run(tensors, centred, eps, way)
    else:
        outcome = _run_reshaped(tensors, shape, centred, eps, way)
    if type(outcome) is not str:
        return outcome
    y = _on_pytorch(centred, tensors[0], shape, tensors[1], tensors[2], eps)
    if outcome.startswith(_probe.NOT_COMPILED):
        _routing.notice(outcome, _NAMES[centred])
    elif not is_compiling():
        count_fallback(_NAMES[centred], outcome)
    return y


# Code that took a stand-in while Rapt was enabled may still hold it afterwards.


@_private.never_compiled_alone
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if not is_dynamo_compiling() and _routing.enabled:
        shape = normalized_shape
        kind = _core.kind_of_norm(True, input, shape, weight, bias, LEAST_ELEMENTS, _small)
        if kind is not False:
            return _route(kind, True, (input, weight, bias), shape, eps)
        _SMALL_COUNTS[True][0] += 1
    return _PYTORCH_LAYER_NORM(input, normalized_shape, weight, bias, eps, cudnn_enable)


@_private.never_compiled_alone
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    if not is_dynamo_compiling() and _routing.enabled:
        shape = normalized_shape
        kind = _core.kind_of_norm(False, input, shape, weight, None, LEAST_ELEMENTS, _small)
        if kind is not False:
            return _route(kind, False, (input, weight, None), shape, eps)
        _SMALL_COUNTS[False][0] += 1
    return _PYTORCH_RMS_NORM(input, normalized_shape, weight, eps)


REPLACEMENTS = ((torch, "layer_norm", layer_norm), (torch, "rms_norm", rms_norm))
