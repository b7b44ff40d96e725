"""Autograd, and the choice of the shortest route from a call to the extension.

An operator costs several times as much as a small kernel launch, so plain eager calls go round the
dispatcher. Anything that has to see the call (a compiler, a mode, a tensor subclass, a function
transform) gets the operator.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_dispatch_mode, _TorchDispatchModeKey
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from rapt import _core, _lse, _ops
from rapt._call import (
    DIFFERENTIABLE,
    DIFFERENTIABLE_SLOTS,
    OPTION_COUNT,
    TENSOR_COUNT,
    Flat,
    Options,
    Tensors,
    check_tensors,
    is_forward_only,
    needed_gradients,
    required_gradients,
)
from rapt._second_order import differentiate_gradients

_DIFFERENTIABLE_COUNT = len(DIFFERENTIABLE)
_SLOPES = DIFFERENTIABLE.index("alibi_slopes")
_TRACING_MODES = (_TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.PROXY)

_differentiable = operator.itemgetter(*DIFFERENTIABLE_SLOTS)


def direct_route(tensors: Flat) -> bool | None:
    """Whether autograd must record a call on these tensors; None if the dispatcher must see it."""
    return None if is_dynamo_compiling() else _core.direct_route(tensors)


def is_direct(tensors: Flat) -> bool:
    """Whether nothing needs to see this call on its way to the extension."""
    return direct_route(tensors) is not None


def is_transformed() -> bool:
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager(tensors: Flat) -> bool:
    """Whether this call would be direct but for modes that only watch, such as a FLOP counter.

    What autograd saves may depend on this and not on `is_direct`: a checkpoint repeats a call
    outside the mode, and requires the same tensors.
    """
    if is_compiling() or is_transformed() or torch.jit.is_tracing():
        return False
    return not any(map(_get_dispatch_mode, _TRACING_MODES)) and _core.are_plain(tensors)


def needs_formula() -> bool:
    """Whether this backward pass is itself being differentiated or transformed."""
    return torch.is_grad_enabled() or is_transformed()


def forward(tensors: Flat, options: Flat, return_lse: bool) -> Flat:
    """A tuple that starts with the output, and then has the LSE's terms if it was asked for."""
    lse_terms = _lse.TERMS if return_lse else 0
    outcome = None if is_dynamo_compiling() else _core.try_forward(tensors, options, lse_terms)
    if outcome is True:
        call = (tensors, options, lse_terms)
        return _apply_eager(*_differentiable(tensors), call)
    if outcome is not None:
        return outcome
    check_tensors(tensors)
    # An fp8 call is faster without an LSE. Any other may yet be differentiated, which needs one.
    may_train = not is_forward_only(tensors)
    return_lse = bool(return_lse or may_train)
    if not is_compiling() and is_transformed():
        needs = needed_gradients(tensors)
        if may_train and torch.is_grad_enabled():
            # A batched tensor does not say whether it needs a gradient. Backward can add that of a
            # bias, but not that of the slopes.
            has_slopes = Tensors(*tensors).alibi_slopes is not None
            needs = (True, True, True, *required_gradients(tensors)[3:_SLOPES], has_slopes)
        return _Transformed.apply(*tensors, _Static(options, needs, return_lse))
    arguments = _ops.spread(tensors, options, needed_gradients(tensors))
    return _ops.forward(*arguments, return_lse=return_lse, lse_terms=True)


def backward(tensors: Flat, options: Flat, needs: tuple[bool, ...], *results: Any) -> Flat:
    """The gradients of the differentiable tensors. `results` are (out, lse, saved, dout, dlse)."""
    everything = tensors + results
    if direct_route(everything) is False:
        return _core.backward(tensors, options, needs, *results)
    if not is_compiling() and is_transformed():
        gradients = _TransformedBackward.apply(*everything, _Static(options, needs))
    else:
        gradients = _ops.backward(*_ops.spread(tensors, options, needs, results))
    optional = zip(gradients[3:], needs[3:], strict=True)
    return (*gradients[:3], *(gradient if needed else None for gradient, needed in optional))


def pack_mask(mask: Tensor) -> Tensor:
    return _core.pack_mask(mask) if is_direct((mask,)) else _ops.pack_mask(mask)


@dataclass(frozen=True)
class _Static:
    """Keeps a call's plain values out of sight of the function transforms, which unpack tuples."""

    options: Flat
    needs: tuple[bool, ...]
    return_lse: bool = True


def _remember(ctx: Any, tensors: Flat, options: Flat, results: Flat) -> None:
    ctx.save_for_backward(*tensors, *results)
    ctx.set_materialize_grads(False)
    ctx.options = options


def _first_derivatives(ctx: Any, needs: Flat, dout: Tensor | None, dlse: Tensor | None) -> Flat:
    """One item for each differentiable tensor."""
    remembered = ctx.saved_tensors
    out, lse, saved = remembered[TENSOR_COUNT:]
    if dout is None:
        dout = torch.zeros_like(out)
    if dlse is not None and dlse.dim() == out.dim():
        dlse = dlse[..., 0]  # The LSE's gradient flows through its first term.
    tensors = remembered[:TENSOR_COUNT]
    return backward(tensors, ctx.options, needs, out, lse, saved, dout, dlse)


def _derivatives_by_slot(ctx: Any, cotangents: Flat) -> Flat:
    """One item for each of the call's tensors, for a node whose inputs start as those do."""
    gradients = _first_derivatives(ctx, _differentiable(ctx.needs_input_grad), *cotangents[:2])
    found = dict(zip(DIFFERENTIABLE, gradients, strict=True))
    return tuple(map(found.get, Tensors._fields))


def _second_derivatives(ctx: Any, cotangents: Flat) -> tuple[Flat, Flat]:
    """One item for each of the call's tensors, and for each of (out, lse, saved, dout, dlse)."""
    remembered = ctx.saved_tensors
    saved, dout, dlse = remembered[-3:]
    if saved is None:
        raise NotImplementedError("attention_backward has no derivative; differentiate attention")
    tensors = Tensors(*remembered[:TENSOR_COUNT])
    found = differentiate_gradients(tensors, Options(*ctx.options), dout, dlse, cotangents)
    # The formula recomputes out and lse, so what flows through them is already counted.
    of_results = (None, None, None, found.get("dout"), found.get("dlse"))
    return tuple(found.get(name) for name in Tensors._fields), of_results


class _Eager(torch.autograd.Function):
    # A separate setup_context would make every call inspect the signature of forward.
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Flat:
        tensors, options, lse_terms = arguments[-1]
        needs = ctx.needs_input_grad[:_DIFFERENTIABLE_COUNT]
        out, lse, saved = _core.forward(tensors, options, needs, lse_terms, 0, False)
        _remember(ctx, tensors, options, (out, None, saved))
        return out, lse

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Flat:
        needs = ctx.needs_input_grad[:_DIFFERENTIABLE_COUNT]
        return (*_first_derivatives(ctx, needs, *cotangents), None)


# Function.apply only adds support for the function transforms, at twice the cost of the rest.
_apply_eager = super(torch.autograd.Function, _Eager).apply


# The derivatives that are registered with an operator do not work under torch.func, hence the next
# two classes. Neither has a jvp, so forward-mode differentiation raises.


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Flat:
        tensors, static = arguments[:-1], arguments[-1]
        spread = _ops.spread(tensors, static.options, static.needs)
        return _ops.forward(*spread, return_lse=static.return_lse, lse_terms=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Flat, output: Flat) -> None:
        _remember(ctx, inputs[:-1], inputs[-1].options, output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Flat:
        return (*_derivatives_by_slot(ctx, cotangents), None)


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Flat:
        tensors, results = arguments[:TENSOR_COUNT], arguments[TENSOR_COUNT:-1]
        static = arguments[-1]
        return _ops.backward(*_ops.spread(tensors, static.options, static.needs, results))

    @staticmethod
    def setup_context(ctx: Any, inputs: Flat, output: Flat) -> None:
        _remember(ctx, inputs[:-1], inputs[-1].options, ())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Flat:
        of_tensors, of_results = _second_derivatives(ctx, cotangents)
        return (*of_tensors, *of_results, None)


def _setup_forward_op(ctx: Any, inputs: Flat, keyword_only_inputs: Any, output: Flat) -> None:
    tensors, options, needs, _ = _ops.split(inputs)
    out, lse, saved = output
    # A traced call keeps the `needs` of its example. Backward works from the LSE if that was of
    # inference, or of fixed slopes, for which a short kernel may have saved nothing.
    if not needs or (required_gradients(tensors)[_SLOPES] and not any(needs[_SLOPES:])):
        _remember(ctx, tensors, options, (out, lse, saved[:0]))
        return
    if is_eager((*tensors, saved)):
        saved = saved[: _core.saved_bytes(tensors, options, tuple(needs))]  # As `_Eager` has it.
    _remember(ctx, tensors, options, (out, None, saved))


def _differentiate_forward_op(ctx: Any, *cotangents: Any) -> Flat:
    return _ops.spread(_derivatives_by_slot(ctx, cotangents), (None,) * OPTION_COUNT, None)


def _setup_backward_op(ctx: Any, inputs: Flat, output: Flat) -> None:
    tensors, options, _, results = _ops.split(inputs, has_results=True)
    _remember(ctx, tensors, options, results)


def _differentiate_backward_op(ctx: Any, *cotangents: Any) -> Flat:
    of_tensors, of_results = _second_derivatives(ctx, cotangents)
    return _ops.spread(of_tensors, (None,) * OPTION_COUNT, None, of_results)


torch.library.register_autograd(
    _ops.forward, _differentiate_forward_op, setup_context=_setup_forward_op, lib=_ops.library
)
torch.library.register_autograd(
    _ops.backward, _differentiate_backward_op, setup_context=_setup_backward_op, lib=_ops.library
)
