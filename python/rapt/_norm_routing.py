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

# A call through Python costs the host more than PyTorch's own does, above all in backward. With
# fewer elements than this, the kernels cannot make up for it.
LEAST_ELEMENTS = 1 << 22

_PYTORCH_RMS_NORM, _PYTORCH_LAYER_NORM = torch.rms_norm, torch.layer_norm
_ORIGINALS = (_PYTORCH_RMS_NORM, _PYTORCH_LAYER_NORM)  # By `centred`, as the next two are.
_NAMES = ("rms_norm", "layer_norm")
# The devices on which autocast runs it in float32. That differs between versions of PyTorch.
_WIDENED = tuple(map(_private.devices_with_autocast_rule, _NAMES))
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_SMALL_RMS_NORMS, _SMALL_LAYER_NORMS = (
    fallback_count(x, "it is too small to gain") for x in _NAMES
)
_UNUSUAL = "it is traced or transformed, or its tensors are not ordinary ones"
_REFUSED = "Rapt does not take its types, shapes or device"
_PERMUTED = "its input is permuted, and PyTorch's result may be too"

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
        saved = ctx.saved_tensors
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


def _run(tensors: Flat, shape: Any, centred: bool, eps: Any) -> Tensor | str:
    """Runs a call, or returns why PyTorch should."""
    recorded = _core.direct_route(tensors)
    direct = recorded is not None
    if not direct:
        # A checkpoint repeats a call without the modes that observed it, and must take one route.
        if not is_eager(tensors):
            return _UNUSUAL
        recorded = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in tensors
        )
    x, weight, bias = tensors
    sizes = x.shape
    if not isinstance(shape, tuple | list) or not shape or sizes[-len(shape) :] != tuple(shape):
        return _REFUSED

    out_dtype = None
    if is_autocasting() and (kind := x.device.type) in _WIDENED[centred]:
        out_dtype = torch.float32 if torch.is_autocast_enabled(kind) else None
    if centred and out_dtype is None and not _has_pytorch_types(x, weight, bias):
        return _REFUSED
    if not x.is_contiguous():
        if not centred and _is_permuted(x):
            return _PERMUTED
        x = _with_adjacent_columns(x)
    if len(shape) > 1:
        if any(t is not None and t.shape != tuple(shape) for t in (weight, bias)):
            return _REFUSED
        x, weight, bias = (t if t is None else t.flatten(-len(shape)) for t in (x, weight, bias))
    if not_compiled and (reason := not_compiled.get(_kind_of(x, centred, bool(recorded)))):
        return reason

    options = (centred, _norm.RMS_EPS if eps is None and not centred else eps, out_dtype)
    try:
        if recorded or not direct:
            y = _record(x, weight, bias, options, direct)
        else:
            y = _core.norm_forward((x, weight, bias), options, False)[0]
    except (RuntimeError, TypeError, ValueError) as error:
        if _probe.is_real_fault(error):
            raise
        # PyTorch either accepts these arguments or raises the error that callers expect.
        if (reason := _probe.reason_for(error)) == _probe.REFUSED:
            return _REFUSED
        not_compiled[_kind_of(x, centred, bool(recorded))] = reason
        return reason
    return y if len(shape) == 1 else _private.untracked_view(y, sizes)


def _route(centred: bool, x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    call = functools.partial(_on_pytorch, centred, x, shape, weight, bias, eps)
    # Code that took a stand-in while Rapt was enabled may still hold it afterwards.
    if not _routing.enabled or not isinstance(x, Tensor):
        return call()
    if has_torch_function_variadic(x, weight, bias):
        return _routing.show_original(_ORIGINALS[centred], call, torch)
    outcome = _run((x, weight, bias), shape, centred, eps)
    if not isinstance(outcome, str):
        return outcome
    y = call()
    if outcome.startswith(_probe.NOT_COMPILED):
        _routing.notice(outcome, _NAMES[centred])
    elif not is_compiling():
        count_fallback(_NAMES[centred], outcome)
    return y


def _is_small(x: Tensor, weight: Any, bias: Any) -> bool:
    """Asked first, since these are the calls whose time on the host matters."""
    if type(x) not in _PLAIN_TYPES or has_torch_function_variadic(x, weight, bias):
        return False
    count = x.numel()
    return type(count) is int and count < LEAST_ELEMENTS  # A tracer would record the comparison.


def _pytorch_fuses(x: Tensor, weight: Any) -> bool:
    """Without a fused kernel, its RMS norm runs one for each step, and loses at any size."""
    return not x.is_cpu and (not isinstance(weight, Tensor) or weight.dtype == x.dtype)


@_private.never_compiled_alone
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if not is_dynamo_compiling():
        if not _is_small(input, weight, bias):
            return _route(True, input, normalized_shape, weight, bias, eps)
        _SMALL_LAYER_NORMS[0] += 1
    return _PYTORCH_LAYER_NORM(input, normalized_shape, weight, bias, eps, cudnn_enable)


@_private.never_compiled_alone
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    if not is_dynamo_compiling():
        if not _is_small(input, weight, None) or not _pytorch_fuses(input, weight):
            return _route(False, input, normalized_shape, weight, None, eps)
        _SMALL_RMS_NORMS[0] += 1
    return _PYTORCH_RMS_NORM(input, normalized_shape, weight, eps)


REPLACEMENTS = ((torch, "layer_norm", layer_norm), (torch, "rms_norm", rms_norm))
