"""Forward-mode derivatives of attention.

PyTorch asks a function for its tangents only after it has run. So where a call's tangents can be
seen beforehand, `forward` takes them off its tensors, runs one fused pass, and puts the results'
tangents on. Behind a vmap or a grad they cannot, and that pass follows the ordinary one. With
`key_indices` the tangents come from the formula instead.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

from rapt import _core, _higher_derivatives, _lse, _ops, _private
from rapt._call import DIFFERENTIABLE, TENSOR_COUNT, Flat, Tensors

_COUNT = len(DIFFERENTIABLE)
_FIRST_TABLE = TENSOR_COUNT + DIFFERENTIABLE.index("score_tensor0")


class _WithTangents(_ops.Forward):
    """The tensors of forward are followed by a tangent or None for each of `DIFFERENTIABLE`, and
    its results by the tangents of the output and of the LSE."""

    name = "attention_tangent"
    table = (*_ops.Forward.table, *(f"Tensor? {name}_tangent=None" for name in DIFFERENTIABLE))
    keywords = ""
    results = f"({', '.join(7 * ['Tensor'])})"
    differentiable = (*DIFFERENTIABLE, *(f"{name}_tangent" for name in DIFFERENTIABLE))

    def run_operator(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        tables = (x if x is None else x.contiguous() for x in tensors[_FIRST_TABLE:])
        call = (*tensors[:_FIRST_TABLE], *tables), options, tuple(options[-1])
        results = _core.forward_with_tangents(*call, _lse.TERMS, True)
        return *_ops.without_nones(results[:-2]), *results[-2:]

    def fake(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        out, lse, *rest = super().fake(tensors, options, lse_terms=True)
        return out, lse, *rest, torch.empty_like(out), lse.new_empty(lse.shape[:-1])

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Flat) -> None:
        super().save(ctx, tensors, options, results[:-2])
        # It loses its tangent when this level of `forward_ad` ends.
        is_dual = _private.is_in_forward_ad() and not _private.is_in_func_transform()
        is_dual = is_dual and not torch.compiler.is_compiling()
        ctx.witness = forward_ad.make_dual(torch.empty(0), torch.empty(0)) if is_dual else None

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        saved = ctx.saved_tensors
        tensors, tangents = saved[:TENSOR_COUNT], saved[TENSOR_COUNT : TENSOR_COUNT + _COUNT]
        results = saved[TENSOR_COUNT + _COUNT :]

        def pulled_back(inputs: Flat, needed: Flat, seeds: Flat) -> Flat:
            if not any(needed) or all(x is None for x in seeds):
                return (None,) * _COUNT
            found = _ops.pull_back((*inputs, *results), ctx.options, needed, *seeds)
            return tuple(x if wanted else None for x, wanted in zip(found, needed, strict=True))

        duals = list(tensors)
        if ctx.witness is not None and forward_ad.unpack_dual(ctx.witness).tangent is not None:
            # The gradients have tangents too.
            for slot, tangent in zip(_ops.GRADIENT_SLOTS, tangents, strict=True):
                if tangent is not None:
                    duals[slot] = forward_ad.make_dual(tensors[slot], tangent)
        gradients = pulled_back(tuple(duals), needs[:_COUNT], cotangents[:2])
        # <seeds, J tangents> is <J^T seeds, tangents>, so its gradients are J^T seeds and a
        # second derivative.
        dout, dlse = seeds = cotangents[-2:]
        if dout is not None or dlse is not None:
            second = _higher_derivatives.second_derivatives(
                _ops.named_call(tensors, ctx.options),
                torch.zeros_like(results[0]) if dout is None else dout,
                dlse,
                itertools.compress(DIFFERENTIABLE, needs),
                tangents,
            )
            gradients = _ops.added(gradients, second)
        return *gradients, *pulled_back(tensors, needs[_COUNT:], seeds)


WITH_TANGENTS = _WithTangents()


def needs_formula(tensors: Flat) -> bool:
    """No fused pass takes lists of keys. Pages and fp8 are left for that pass to refuse."""
    named = Tensors(*tensors)
    has_tangents = named.page_table is None and named.k.dtype != torch.float8_e4m3fn
    return named.key_indices is not None and has_tangents


def run(tensors: Flat, tangents: Flat, options: Flat) -> Flat:
    """The results of forward, and then the tangents of the output and of the LSE."""
    tangents = tuple(
        tangent if tangent is None else tangent.to(tensors[slot].dtype)
        for slot, tangent in zip(_ops.GRADIENT_SLOTS, tangents, strict=True)
    )
    # Only a backward pass needs the slower route of `run_transformed`.
    route = WITH_TANGENTS.dispatch if options[-1] else WITH_TANGENTS.call_operator
    return route((*tensors, *tangents), options)


def as_terms(lse_tangent: Tensor) -> Tensor:
    """The tangent of the LSE's terms is that of the first alone."""
    return pad(lse_tangent.unsqueeze(-1), (0, _lse.TERMS - 1))


def forward(tensors: Flat, options: Flat, return_lse: bool) -> Flat | None:
    """The results of `_ops.forward`, with their tangents. None if they have to come later."""
    if not _private.shows_tangents() or needs_formula(tensors):
        return None
    primals, tangents = list(tensors), []
    for slot in _ops.GRADIENT_SLOTS:
        x, tangent = tensors[slot], None
        if x is not None and x.is_floating_point():
            primals[slot], tangent = forward_ad.unpack_dual(x)
        tangents.append(tangent)
    if all(x is None for x in tangents):
        return None

    needs = _ops.needs_when_transformed(tuple(primals))
    if needs and not _private.may_record((*primals, *tangents)):
        needs = ()
    out, lse, *rest, out_tangent, lse_tangent = run(
        tuple(primals), tuple(tangents), (*options, needs)
    )
    if return_lse:
        lse = forward_ad.make_dual(lse, as_terms(lse_tangent))
    return forward_ad.make_dual(out, out_tangent), lse, *rest
