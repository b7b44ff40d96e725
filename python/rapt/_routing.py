"""The stand-in for PyTorch's attention function, which runs a call on Rapt if it can, and
otherwise hands it to the original with a warning that says why."""

import functools
import operator
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import cudnn_sdp_enabled, flash_sdp_enabled, mem_efficient_sdp_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.bias import CausalBias, CausalVariant

from rapt import _core, _private, _probe, _pytorch_choice, _sdpa
from rapt._call import (
    Flat,
    Options,
    Tensors,
    autocast,
    autocast_dtype,
    draw_dropout_key,
    is_deterministic,
)
from rapt._dtensor import is_dtensor
from rapt._dtensor_attention import split_as_given
from rapt._memory_order import BHSD, BSHD, Order, order_like
from rapt._operation import direct_route
from rapt._ops import record_output
from rapt._private import PYTORCH_ATTENTION, has_function_modes, is_autocasting
from rapt._pytorch_choice import NO_BACKEND, Verdict, attend_with_copies, backend_for, verdict
from rapt._report import count_fallback
from rapt._sdpa import Arguments

# Fake and functional tensors stand for ordinary ones while a compiler traces.
_TRACED_TYPES = (_private.FakeTensor, _private.FunctionalTensor)
_KNOWN_TYPES = (Tensor, torch.nn.Parameter, _private.NestedTensor, *_TRACED_TYPES)

enabled = False  # `enable` and `disable` set it.
_noticed: set[str] = set()
# The classes of calls for which a kernel could not be compiled. Trying again would take seconds.
not_compiled: set[tuple[Any, ...]] = set()
# By `_core.kind_of_call`: the back end and its verdict, for recent calls that `refusal` passed.
# Finding them takes half as long as the rest of a small call, and a model's layers repeat theirs.
verdicts: dict[bytes, tuple[int, Verdict]] = {}
# For those of them that have run as one call of the extension, how to repeat that.
shortcuts: dict[bytes, "_Shortcut"] = {}
_MOST_VERDICTS = 256
_SCALE = Options._fields.index("scale")
_MASK_GAP = Tensors._fields.index("mask") - Tensors._fields.index("bias")
_shown: list[tuple[int, types.ModuleType, Callable[..., Any]]] = []  # (thread, module, original)
_shown_lock = threading.Lock()


class _Flag(threading.local):
    now = False


falling_back = _Flag()  # The call in PyTorch's dispatcher is one that Rapt has handed over.


# The compiler runs the functions marked like this while it traces, and keeps only their results.
@torch.compiler.assume_constant_result
def notice(reason: str, operation: str = "attention") -> bool:
    count_fallback(operation, reason)
    # A compiler that fails on one kernel is likely to fail on many.
    kind = _probe.NOT_COMPILED if reason.startswith(_probe.NOT_COMPILED) else reason
    if kind not in _noticed:
        _noticed.add(kind)
        warnings.warn(f"Rapt leaves this {operation} call to PyTorch: {reason}", stacklevel=4)
    return True


@torch.compiler.assume_constant_result
def _tracer_refusal() -> str:
    """Why whatever traces or transforms calls just now should not meet Rapt, or ""."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "an exported program should run without Rapt"
    if _private.is_in_forward_ad() and torch.compiler.is_compiling():
        return "its forward-mode derivative is compiled"
    if _private.is_forward_ad_nested():
        return "Rapt has no forward-mode derivative of a forward-mode derivative"
    if _private.is_functionalizing():
        return "torch.func.functionalize has no rule for it"
    return ""


@torch.compiler.assume_constant_result
def _context_refusal() -> str:
    """Why no call should run on Rapt just now, or ""."""
    if not (flash_sdp_enabled() or mem_efficient_sdp_enabled() or cudnn_sdp_enabled()):
        return "sdpa_kernel asks for the math back end"
    if has_function_modes() and not torch.compiler.is_compiling():
        for mode in _private.function_modes():
            return f"{type(mode).__name__} may be waiting for it"
    return ""


@functools.cache
def _plan_refusal(
    device: torch.device,
    dtype: torch.dtype,
    head_sizes: tuple[int, int],
    mask_dtype: torch.dtype | None,
    learned: tuple[bool, bool],
    dropout_p: float,
    deterministic: bool,
) -> str:
    """Why the library refuses calls of this kind, or "". It plans an empty batch to find out."""
    if device.type not in ("cuda", "cpu") or dtype.itemsize not in (2, 4):
        return f"Rapt has no kernels for {dtype} on {device.type}"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "there is no GPU behind its fake tensors"
    q, v = (((0, 1, 1, size), dtype, learned[0]) for size in head_sizes)
    specs: dict[str, _probe.TensorSpec] = {"q": q, "k": q, "v": v}
    if mask_dtype is not None:
        name = "mask" if mask_dtype == torch.bool else "bias"
        specs[name] = ((0, 1, 1, 1), mask_dtype, learned[1])
    try:
        _probe.plan(device, specs, dropout_p=dropout_p, deterministic=deterministic)
    except (_core.BadLengthsError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return ""


@torch.compiler.assume_constant_result
def _library_refusal(*kind: Any) -> str:
    return _plan_refusal(*kind)


def tensor_refusal(tensors: Sequence[Any]) -> str:
    for x in tensors:
        if type(x) not in _KNOWN_TYPES:
            return f"Rapt does not know {type(x).__name__}"
        if x.is_nested and x.layout != torch.jagged:
            return "Rapt takes nested tensors only with layout=torch.jagged"
        if x.layout not in (torch.strided, torch.jagged):
            return f"Rapt has no kernels for {x.layout}"
    return ""


def _indirect_refusal(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> str:
    """The reasons that a plain eager call on ordinary tensors cannot have."""
    if reason := tensor_refusal((query, key, value) if mask is None else (query, key, value, mask)):
        return reason
    if torch.compiler.is_compiling() and _private.is_in_func_transform():
        return "it is compiled inside a function transform"
    return _tracer_refusal()


def refusal(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout_p: float, direct: bool = False
) -> str:
    """Why this call should not run on Rapt, or "". `direct` is what `is_direct` says of it."""
    if not direct or query is None or key is None or value is None:
        mask = None if type(mask) is CausalBias else mask
        if reason := _indirect_refusal(query, key, value, mask):
            return reason
    q_shape, v_shape = query.shape, value.shape
    if len(q_shape) < 2 or len(v_shape) < 2:
        return "query or value has fewer than 2 axes"
    if reason := _context_refusal():
        return reason

    head_sizes = q_shape[-1], v_shape[-1]
    if not direct:
        head_sizes = operator.index(head_sizes[0]), operator.index(head_sizes[1])  # Symbolic ones.
    training = torch.is_grad_enabled()
    return (_plan_refusal if direct else _library_refusal)(
        query.device,
        autocast_dtype(query),
        head_sizes,
        None if mask is None else autocast_dtype(mask),
        (
            training and (query.requires_grad or key.requires_grad or value.requires_grad),
            training and mask is not None and mask.requires_grad,
        ),
        0.5 if dropout_p > 0 else 0.0,
        is_deterministic(),
    )


def class_of(arguments: Arguments) -> tuple[Any, ...]:
    """Calls of one class are likely to need the same kernels."""
    tensors = [x for x in arguments[:4] if x is not None]
    sizes = [size.bit_length() for x in tensors for size in x.shape if isinstance(size, int)]
    kinds = [(x.device, x.dtype, x.shape[-1:]) for x in tensors[:3]]
    return (*sizes, *kinds, _sdpa.may_train(*tensors), bool(arguments[4]), arguments[5])


def note_failure(error: Exception, arguments: Arguments) -> str:
    """The reason to give for an error that is no real fault."""
    if (reason := _probe.reason_for(error)) != _probe.REFUSED:
        not_compiled.add(class_of(arguments))
        shortcuts.clear()
    return reason


def known_failure(arguments: Arguments) -> str:
    """The reason to give if a kernel for such calls could not be compiled, or ""."""
    if not (not_compiled and class_of(arguments) in not_compiled):
        return ""
    if arguments[4]:
        # As the call that failed did, which checkpointing may now be repeating.
        draw_dropout_key(arguments[0])
    return _probe.NOT_COMPILED


def _indirect_verdict(arguments: Arguments, scale: float | None, enable_gqa: bool) -> Verdict:
    query, key, value, mask, dropout_p, is_causal = arguments
    if query.is_nested or key.is_nested or value.is_nested:
        if is_causal and query.is_cuda and query.shape[-2] != key.shape[-2]:
            return "PyTorch's back ends align is_causal differently in jagged tensors", BHSD, 0
        return "", BHSD, 0
    lower_right = False  # Whether a causal bias object means something other than `is_causal`.
    if type(mask) is CausalBias:
        is_square = mask.seq_len_q == mask.seq_len_kv
        lower_right = mask.variant == CausalVariant.LOWER_RIGHT and not is_square
        mask, is_causal = None, not lower_right
    arguments = (query, key, value, mask, dropout_p, is_causal)
    if is_dynamo_compiling():
        return _probe.traced_verdict(*arguments, scale, enable_gqa, lower_right)
    return _pytorch_choice.indirect_verdict(arguments, enable_gqa, lower_right)


class _Shortcut(NamedTuple):
    cast: torch.dtype | None  # What autocast makes of q, k and v, if it changes any.
    gap: Flat  # The tensors between v and the caller's mask, all None.
    before: Flat  # The options before the scale.
    after: Flat
    recorded: bool


def _remember(kind: bytes, given: Arguments, call: _sdpa.Translated, order: Order) -> None:
    """Keeps a shortcut, unless `_sdpa.fused` needs tensors that the caller did not give."""
    query, key, value, mask, bias, dropout_p, _, _ = call
    recorded = _sdpa.may_train(query, key, value)
    if dropout_p or order not in (BHSD, BSHD) or _sdpa.may_train(bias):
        return
    if mask is None and bias is given[3]:
        gap = 0
    elif bias is None and mask is given[3] and not recorded:
        gap = _MASK_GAP
    else:
        return
    is_cast = query is not given[0] or key is not given[1] or value is not given[2]
    options = _sdpa.options_of(call, None, order, None)
    before, after = options[:_SCALE], options[_SCALE + 1 :]
    cast = query.dtype if is_cast else None
    shortcuts[kind] = _Shortcut(cast, (None,) * gap, before, after, recorded)


def _attend(
    arguments: Arguments, scale: float | None, gqa: bool, kind: bytes | None
) -> Tensor | str:
    """Runs a call, or returns why PyTorch should."""
    if kind is None and not is_dynamo_compiling() and (mode := _private.pop_default_device()):
        # As PyTorch's function does, it runs outside that mode, which slows every use of a tensor.
        try:
            return scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=gqa)
        finally:
            _private.push_function_mode(mode)
    known = None if kind is None else verdicts.get(kind)
    direct = kind is not None or direct_route(arguments[:4]) is not None
    if known is None:
        query, key, value, mask, dropout_p, _ = arguments
        if not direct and is_dtensor(query):
            return _attend_sharded(arguments, scale, gqa)
        if reason := refusal(query, key, value, mask, dropout_p, direct):
            return reason
    given = arguments
    if is_autocasting():
        arguments = tuple(x if type(x) is CausalBias else autocast(x) for x in arguments)
    try:
        if known is None and direct:
            backend = backend_for(arguments, gqa, True)
            known = backend, verdict(backend, arguments, True)
            if kind is not None:
                if len(verdicts) >= _MOST_VERDICTS:
                    verdicts.clear()
                    shortcuts.clear()
                verdicts[kind] = known
        elif known is None:
            known = NO_BACKEND, _indirect_verdict(arguments, scale, gqa)
        backend, (reason, order, unsaved) = known
        if reason:
            return reason
        is_eager = direct or not is_dynamo_compiling()
        if is_eager and not_compiled and (reason := known_failure(arguments)):
            return reason
        if unsaved:
            return attend_with_copies(arguments, scale, gqa, order, unsaved)
        query, key, value, mask, dropout_p, is_causal = arguments
        if backend == NO_BACKEND or (mask is not None and not (query.numel() and value.numel())):
            return _sdpa.attend(arguments, scale, gqa, order)
        # Of what one of PyTorch's fused kernels takes, only a mask needs translation.
        call: _sdpa.Translated = (query, key, value, None, None, dropout_p, is_causal, 0)
        call = call if mask is None else _sdpa.translate(arguments, gqa)[0]
        out = _sdpa.fused(call, scale, order)
        if kind is not None:
            _remember(kind, given, call, order)
        return out
    except (RuntimeError, TypeError, ValueError) as error:
        return _probe.REFUSED if is_dynamo_compiling() else _reason_for(error, arguments)


def _reason_for(error: Exception, arguments: Arguments) -> str:
    """Why PyTorch should run a call that failed. It raises the error again if that is no cure."""
    if _probe.is_real_fault(error):
        raise error
    # PyTorch either accepts these arguments or raises the error that callers expect.
    return note_failure(error, arguments)


def copy_of(function: Any) -> Any:
    """The same code as another function, of this module."""
    copy = types.FunctionType(
        function.__code__.replace(), function.__globals__, argdefs=function.__defaults__
    )
    functools.update_wrapper(copy, function)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, __name__
    del copy.__wrapped__  # type: ignore[attr-defined]
    return copy


class _ShowingOriginals(types.ModuleType):
    """The class of a module while `_shown` has items for it. Its dictionary is untouched."""

    def __getattribute__(self, name: str) -> Any:
        for thread, module, original in tuple(_shown):
            if original.__name__ == name and module is self and thread == threading.get_ident():
                return original
        return super().__getattribute__(name)


def show_original(
    original: Callable[..., Any], call: Callable[[], Any], module: types.ModuleType = F
) -> Any:
    """Makes the call, during which this thread finds `original` in `module`.

    Tensor subclasses and modes recognise a call by comparing it with what that module holds. Other
    threads must not find it: they are running on Rapt, and checkpointing needs them to stay there.
    """
    item = (threading.get_ident(), module, original)
    with _shown_lock:
        _shown.append(item)
        module.__class__ = _ShowingOriginals
    try:
        return call()
    finally:
        with _shown_lock:
            _shown.remove(item)
            if all(other is not module for _, other, _ in _shown):
                module.__class__ = types.ModuleType


def _pytorch_attention(*arguments: Any, **options: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return PYTORCH_ATTENTION(*arguments, **options)
    before, falling_back.now = falling_back.now, True
    try:
        is_replaced = F.scaled_dot_product_attention is scaled_dot_product_attention
        if not (is_replaced and torch.overrides.has_torch_function(arguments[:4])):
            return PYTORCH_ATTENTION(*arguments, **options)
        return show_original(PYTORCH_ATTENTION, lambda: PYTORCH_ATTENTION(*arguments, **options))
    finally:
        falling_back.now = before


def _attend_sharded(arguments: Arguments, scale: float | None, gqa: bool) -> Tensor | str:
    """Routes each rank's shards as a call of its own, as PyTorch does with DTensors."""
    if reason := _context_refusal() or _tracer_refusal():
        return reason
    if _private.is_in_forward_ad():
        return "Rapt has no forward-mode derivative for DTensors"
    if (split := split_as_given(arguments[:4], gqa)) is None:
        return "its DTensors are not all (B, H, S, D), and replicated or sharded by batch or head"
    local = (*split.local_tensors(), *arguments[4:])
    out = scaled_dot_product_attention(*local, scale=scale, enable_gqa=gqa)
    # A shard with one head has several orders at once. The whole then follows the query.
    order = order_like(arguments[0])
    order = order if out.permute(order).is_contiguous() else order_like(out)
    return split.whole(out, split.matches[0], order)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    # Code that took this function while Rapt was enabled may still hold it afterwards.
    if not enabled:
        return _pytorch_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    kind = None if is_dynamo_compiling() else _core.kind_of_call(arguments, enable_gqa)
    outcome: Tensor | str
    if kind is None or (shortcut := shortcuts.get(kind)) is None:
        outcome = _attend(arguments, scale, enable_gqa, kind)
    else:
        cast, gap, before, after, recorded = shortcut
        try:
            if cast is not None:
                query, key = query.to(dtype=cast), key.to(dtype=cast)  # Faster than by position.
                value = value.to(dtype=cast)
            tensors: Flat = (query, key, value)
            if attn_mask is not None:
                tensors = (*tensors, *gap, attn_mask)
            options = (*before, scale, *after)
            if recorded:
                return record_output(query, key, value, (tensors, options))
            return _core.forward(tensors, options, (), 0, False, False)[0]
        except (RuntimeError, TypeError, ValueError) as error:
            outcome = _reason_for(error, arguments)
    if not isinstance(outcome, str):
        return outcome
    out = _pytorch_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    notice(outcome)
    return out
