"""Attention's operations (forward, backward and `pack_mask`), and the route of a call to them.

Exported programs store calls of their operators. So a new parameter has a default, a new result
goes last, and a stored `needs` may be shorter than `DIFFERENTIABLE`. `needs` says which of those
tensors need a gradient, and is empty in inference.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.functional import pad

from rapt import _core, _dtensor_attention, _higher_derivatives, _lse
from rapt._call import DIFFERENTIABLE, OPERANDS, TENSOR_COUNT, Flat, Options, Tensors, check_tensors
from rapt._dtensor import has_dtensor
from rapt._operation import Operation, is_eager, keep
from rapt._private import eager_apply, is_in_forward_ad, is_transformed

_OPTION_COUNT = len(Options._fields)
GRADIENT_SLOTS = tuple(map(Tensors._fields.index, DIFFERENTIABLE))
_GRADIENTS = tuple(OPERANDS[slot] for slot in GRADIENT_SLOTS)
_FIRST_DEFAULT, _MASK = map(Tensors._fields.index, ("page_table", "mask"))
_MAXIMA, _RESIDUAL = map(Options._fields.index, ("return_max_scores", "keeps_residual"))
_VALUES_ARE_KEYS = Options._fields.index("values_are_keys")
_QKV = (True, True, True)
CALL_TABLE = (
    *(f"Tensor{'' if x.required else '?'} {x.name}" for x in OPERANDS[:_FIRST_DEFAULT]),
    *(f"Tensor? {x.name}=None" for x in OPERANDS[_FIRST_DEFAULT:]),
    *_core.OPTIONS,
)
_TABLE = (*CALL_TABLE, "bool[] needs")


def required_gradients(tensors: Flat) -> tuple[bool, ...]:
    """`requires_grad` of each differentiable tensor."""
    return tuple(tensors[i] is not None and tensors[i].requires_grad for i in GRADIENT_SLOTS)


def needed_gradients(tensors: Flat) -> tuple[bool, ...]:
    """Whether each differentiable tensor needs a gradient now. Empty if none does."""
    needs = required_gradients(tensors)
    return needs if torch.is_grad_enabled() and any(needs) else ()


def needs_when_transformed(tensors: Flat) -> tuple[bool, ...]:
    """A batched tensor does not say whether it needs a gradient. So this asks for every one that
    backward could not add later."""
    if not torch.is_grad_enabled():
        return ()
    return tuple(
        now or (tensors[slot] is not None and (x.required or x.request_in_forward))
        for slot, x, now in zip(
            GRADIENT_SLOTS, _GRADIENTS, required_gradients(tensors), strict=True
        )
    )


def named_call(tensors: Flat, options: Flat) -> tuple[Tensors, Options]:
    return Tensors(*tensors[:TENSOR_COUNT]), Options(*options[:_OPTION_COUNT])


def _lse_terms(needs: Flat, keywords: dict[str, bool]) -> int:
    """The floats in each row's LSE. The dispatcher leaves out keywords that have their defaults."""
    if not (needs or keywords.get("return_lse", True)):
        return 0
    return _lse.TERMS if keywords.get("lse_terms") else 1


def _empty_rows(like: Tensor, shape: Sequence[int], swap_strides: bool) -> Tensor:
    """An output or a gradient. `swap_strides` swaps its head and sequence axes in memory."""
    order = list(range(len(shape)))
    if swap_strides:
        order[-3], order[-2] = order[-2], order[-3]
    dtype = torch.bfloat16 if like.dtype == torch.float8_e4m3fn else like.dtype
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _as_one_call(mapped: Flat, stacks: Flat, options: Flat) -> Flat | None:
    """The tensors of one call whose first batch axis is vmap's. None if vmap has to loop."""
    tensors, named = named_call(stacks, options)
    if (
        not tensors.q.dim() == tensors.k.dim() == 5
        or named.dropout_p  # The pattern depends on the position in the batch.
        or named.score_mod is not None
        or named.packed_mask_shape is not None
        or any(x is not None for row, x in zip(OPERANDS, tensors, strict=True) if not row.batches)
    ):
        return None
    is_shared = tensors.mask is not None and not mapped[_MASK]
    return tensors._replace(mask=tensors.mask[:1]) if is_shared else tensors


def with_aligned_masks(mapped: Flat, stacks: Flat, options: Flat) -> Flat:
    """Pads a stack of packed masks, so that each starts at a multiple of 16 bytes."""
    if named_call(stacks, options)[1].packed_mask_shape is None or not mapped[_MASK]:
        return stacks
    bits = stacks[_MASK].contiguous()
    return (*stacks[:_MASK], pad(bits, (0, -bits.shape[1] % 16)), *stacks[_MASK + 1 :])


def without_nones(results: Flat) -> Flat:
    """The results of forward as an operator gives them, with an empty tensor for each None."""
    out, types = results[0], (None, torch.float32, torch.uint8, torch.uint8, torch.float32)
    return tuple(
        out.new_empty(0, dtype=dtype) if x is None else x
        for x, dtype in zip(results, types, strict=True)
    )


def pull_back(forward: Flat, options: Flat, needs: Flat, dout: Any, dlse: Any) -> Flat:
    """The backward pass, from what `Forward.save` has kept."""
    *saved, residual = forward
    out = saved[TENSOR_COUNT]
    if dout is None:
        dout = torch.zeros_like(out)
    if dlse is not None and dlse.dim() == out.dim():
        dlse = dlse[..., 0]  # The LSE's gradient flows through its first term.
    return BACKWARD.call((*saved, dout, dlse, residual), (*options[:_OPTION_COUNT], needs))


def added(gradients: Flat, more: dict[str, Tensor]) -> Flat:
    """An item for each of `DIFFERENTIABLE`, plus any that `more` has under its name."""
    pairs = zip(gradients, map(more.get, DIFFERENTIABLE), strict=True)
    return tuple(b if a is None else a if b is None else a + b for a, b in pairs)


def with_values_added(dk: Tensor, dv: Tensor) -> Tensor:
    """The gradient of keys whose first channels are the values."""
    return dk + pad(dv, (0, dk.shape[-1] - dv.shape[-1]))


class Forward(Operation):
    """Its results are the output, the LSE, the saved bytes, the residual and the max scores."""

    name = "attention_forward"
    table = _TABLE
    keywords = "bool return_lse=True, bool lse_terms=False, bool float32_out=False"
    results = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
    differentiable = DIFFERENTIABLE

    def run_operator(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        needs, terms = tuple(options[-1]), _lse_terms(options[-1], keywords)
        float32_out = keywords.get("float32_out", False)
        return without_nones(_core.forward(tensors, options, needs, terms, True, float32_out))

    def fake(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        (q, _, v), named, needs = tensors[:3], Options(*options[:-1]), options[-1]
        shapes = _core.result_shapes(q, v, named.layout == "bhsd", q.dtype == torch.float32)
        (out_shape, lse_shape, saved_bytes), terms = shapes, _lse_terms(needs, keywords)
        out = _empty_rows(q, out_shape, named.swap_strides)
        lse = q.new_empty(lse_shape if terms else 0, dtype=torch.float32)
        lse = _lse.empty_terms(lse_shape, q.device) if terms > 1 else lse
        saved = q.new_empty(saved_bytes if needs else 0, dtype=torch.uint8)
        maxima = q.new_empty(lse_shape if named.return_max_scores else 0, dtype=torch.float32)
        has_residual = named.keeps_residual and q.dtype != torch.float32
        residual = q.new_empty(_core.residual_bytes(out) if has_residual else 0, dtype=torch.uint8)
        return out.float() if keywords.get("float32_out") else out, lse, saved, residual, maxima

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Flat) -> None:
        (out, lse, saved, residual, _), needs = results, tuple(options[-1])
        if not named_call(tensors, options)[1].keeps_residual or out.dtype == torch.float32:
            residual = None
        ctx.set_materialize_grads(False)
        # A traced call keeps the `needs` of its example. If forward then saved nothing, or too
        # little for a gradient that is now required, backward works from the LSE.
        rows = itertools.zip_longest(_GRADIENTS, required_gradients(tensors), needs)
        if not needs or any(x.request_in_forward and now and not then for x, now, then in rows):
            keep(ctx, *tensors, out, lse, saved[:0], residual)
            return
        if is_eager((*tensors, saved)):
            saved = saved[: _core.saved_bytes(tensors, options, needs)]  # As in `run_and_save`.
        keep(ctx, *tensors, out, None, saved, residual)

    def run_and_save(self, ctx: Any, tensors: Flat, options: Flat, lse_terms: int = 0) -> Flat:
        needs = ctx.needs_input_grad  # Its last item, for the call itself, is ignored.
        out, lse, saved, residual, maxima = _core.forward(
            tensors, options, needs, lse_terms, False, False
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, out, None, saved, residual)
        return out, lse, residual, maxima

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        return pull_back(ctx.saved_tensors, ctx.options, needs, cotangents[0], cotangents[1])

    def push_forward(self, ctx: Any, tangents: Flat) -> Flat:
        from rapt import _tangent  # It imports this module.

        tensors = ctx.saved_tensors[:TENSOR_COUNT]
        if _tangent.needs_formula(tensors):
            call, out = named_call(tensors, ctx.options), ctx.saved_tensors[TENSOR_COUNT]
            out_tangent, lse_tangent = _higher_derivatives.pushed_forward(call, out, tangents)
            maxima = lse_tangent if call[1].return_max_scores else lse_tangent.new_empty(0)
        else:
            options = (*ctx.options[:_OPTION_COUNT], needs_when_transformed(tensors))
            *_, maxima, out_tangent, lse_tangent = _tangent.run(tensors, tangents, options)
        return out_tangent, _tangent.as_terms(lse_tangent), None, None, torch.zeros_like(maxima)

    def run_mapped(self, mapped: Flat, stacks: Flat, options: Flat, **keywords: bool) -> Flat:
        if (tensors := _as_one_call(mapped, stacks, options)) is None:
            stacks = with_aligned_masks(mapped, stacks, options)
            return super().run_mapped(mapped, stacks, options, **keywords)
        tensors = (*tensors, *stacks[TENSOR_COUNT:])
        out, lse, saved, residual, maxima, *more = self.call_operator(tensors, options, **keywords)
        size = out.shape[0]
        saved = pad(saved, (0, -saved.shape[0] % size))
        lse, maxima = (x.expand(size, 0) if x.dim() == 1 else x for x in (lse, maxima))
        saved, residual = (x.view(size, x.shape[0] // size) for x in (saved, residual))
        return out, lse, saved, residual, maxima, *more


class _Backward(Operation):
    """Its results are the gradients of `DIFFERENTIABLE`. Those after dv are None unless needed.

    With `values_are_keys`, dv is None too, and dk includes it.
    """

    name = "attention_backward"
    table = (
        *_TABLE,
        "Tensor out",
        "Tensor? lse",
        "Tensor? saved",
        "Tensor dout",
        "Tensor? dlse",
        "Tensor? residual=None",
    )
    results = f"({', '.join('Tensor' for _ in DIFFERENTIABLE)})"
    differentiable = (*DIFFERENTIABLE, "out", "lse", "dout", "dlse")

    def run(self, tensors: Flat, options: Flat) -> Flat:
        return _core.backward(tensors, options, tuple(options[-1]), tensors[TENSOR_COUNT:])

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        named, named_options = named_call(tensors, options)
        gradients = [_empty_rows(x, x.shape, named_options.swap_strides) for x in tensors[:3]]
        if named_options.values_are_keys:
            gradients[2] = gradients[0].new_empty(0)
        for name, needed in itertools.zip_longest(DIFFERENTIABLE[3:], options[-1][3:]):
            x = getattr(named, name)
            gradients.append(x.new_empty(x.shape) if needed else gradients[0].new_empty(0))
        return tuple(gradients)

    def dispatch(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        gradients = super().dispatch(tensors, options)
        given = (True, True, not options[_VALUES_ARE_KEYS], *options[-1][3:])
        return tuple(x if is_given else None for x, is_given in zip(gradients, given, strict=True))

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Flat) -> None:
        ctx.set_materialize_grads(False)
        keep(ctx, *tensors)

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        needed = itertools.compress(self.differentiable, needs)
        if ctx.options[_VALUES_ARE_KEYS]:
            (dq, dk, _, *rest), value_dim = cotangents, ctx.saved_tensors[2].shape[-1]
            cotangents = (dq, dk, dk if dk is None else dk[..., :value_dim], *rest)
        return tuple(map(self._second(ctx, needed, cotangents).get, self.differentiable))

    def push_forward(self, ctx: Any, tangents: Flat) -> Flat:
        """The gradients are linear in dout and dlse, and their Hessian is symmetric."""
        tensors, needs = ctx.saved_tensors, ctx.options[-1]
        wanted = (True, True, True, *needs[3:])
        second = self._second(
            ctx, itertools.compress(DIFFERENTIABLE, wanted), tangents[: len(DIFFERENTIABLE)]
        )
        if ctx.options[_VALUES_ARE_KEYS] and second:
            second["k"] = with_values_added(second["k"], second.pop("v"))
        linear: Flat = (None,) * len(DIFFERENTIABLE)
        if any(x is not None for x in tangents[-2:]):
            linear = pull_back((*tensors[:-3], tensors[-1]), ctx.options, needs, *tangents[-2:])
        # PyTorch takes no None for a float result, not even for an empty one.
        return tuple(tensors[0].new_empty(0) if x is None else x for x in added(linear, second))

    def _second(self, ctx: Any, needed: Iterable[str], cotangents: Flat) -> dict[str, Tensor]:
        """The formula recomputes out and lse, so what flows through them is already counted."""
        *tensors, saved, dout, dlse, _ = ctx.saved_tensors
        if saved is None:
            raise NotImplementedError(
                "attention_backward has no derivative; differentiate attention"
            )
        named = named_call(tuple(tensors), ctx.options)
        return _higher_derivatives.second_derivatives(named, dout, dlse, needed, cotangents)

    def run_mapped(self, mapped: Flat, stacks: Flat, options: Flat, **keywords: bool) -> Flat:
        out, lse, saved, dout, dlse, residual = stacks[TENSOR_COUNT:]
        tensors = _as_one_call(mapped, stacks, options)
        # `saved` is laid out for the forward call, which was one call only if it was mapped too.
        if tensors is None or (saved is not None and not mapped[self.tensor_names.index("saved")]):
            return super().run_mapped(mapped, with_aligned_masks(mapped, stacks, options), options)
        saved, residual = (x if x is None else x.contiguous().flatten() for x in (saved, residual))
        gradients = self.call_operator((*tensors, out, lse, saved, dout, dlse, residual), options)
        return tuple(x.expand(out.shape[0], 0) if x.dim() == 1 else x for x in gradients)


class _PackMask(Operation):
    name = "pack_mask"
    table = ("Tensor mask",)
    run = staticmethod(_core.pack_mask)

    def fake(self, tensors: Flat, options: Flat) -> Tensor:
        return tensors[0].new_empty(_core.packed_mask_bytes(tensors[0]), dtype=torch.uint8)


FORWARD, BACKWARD, PACK_MASK = Forward(), _Backward(), _PackMask()


class _OutputOnly(torch.autograd.Function):
    """`FORWARD.record` for a call with one result, in which only q, k and v need gradients.

    Autograd takes time for each input, result and saved item, even one that is None.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: tuple[Flat, Flat]) -> Tensor:
        tensors, ctx.options = call
        out, _, saved, _, _ = _core.forward(tensors, call[1], _QKV, 0, False, False)
        ctx.save_for_backward(*tensors, out, saved)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Flat:
        kept = ctx.saved_tensors
        tensors, results = kept[:-2], (kept[-2], None, kept[-1], dout, None, None)
        # The fourth gradient is None, as that of `call` must be.
        if not is_dynamo_compiling() and _core.direct_route((*kept, dout)) is False:
            return _core.backward(tensors, ctx.options, _QKV, results)[:4]
        tensors += (None,) * (TENSOR_COUNT - len(tensors))
        needs = (*ctx.needs_input_grad[:3], *(False,) * (len(DIFFERENTIABLE) - 3))
        return BACKWARD.call((*tensors, *results), (*ctx.options[:_OPTION_COUNT], needs))[:4]


record_output = eager_apply(_OutputOnly)


def forward(tensors: Flat, options: Flat, return_lse: bool) -> Flat:
    """A tuple from the output and the LSE's terms at its start, to the residual and max scores.

    Only those that were asked for mean anything. `tensors` may leave out final ones that are None.
    """
    lse_terms = _lse.TERMS if return_lse else 0
    outcome = None if is_dynamo_compiling() else _core.try_forward(tensors, options, lse_terms)
    if isinstance(outcome, tuple):
        return outcome  # The extension has run the call.
    if type(outcome) is int and not (return_lse or options[_MAXIMA] or options[_RESIDUAL]):
        return (record_output(*tensors[:3], (tensors[:outcome], options)),)
    tensors += (None,) * (TENSOR_COUNT - len(tensors))
    if outcome:  # An eager call that autograd must record.
        return FORWARD.record(tensors, options, lse_terms)

    check_tensors(tensors)
    if has_dtensor(tensors):
        return _dtensor_attention.forward(forward, tensors, options, return_lse)
    if is_in_forward_ad():
        from rapt import _tangent  # It imports this module.

        if (results := _tangent.forward(tensors, options, return_lse)) is not None:
            return results
    named = Tensors(*tensors)
    # An fp8 call is faster without an LSE. Any other may yet be differentiated, which needs one.
    may_train = named.page_table is None and named.k.dtype != torch.float8_e4m3fn
    needs = needed_gradients(tensors)
    if may_train and not is_compiling() and is_transformed():
        needs = needs_when_transformed(tensors)
    return_lse = bool(return_lse or may_train)
    return FORWARD.dispatch(tensors, (*options, needs), return_lse=return_lse, lse_terms=True)
