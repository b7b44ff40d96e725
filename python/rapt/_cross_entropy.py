"""`rapt.cross_entropy`: the public function and its operations."""

import math
from typing import Any

import torch
from torch import Tensor

from rapt import _composite, _core
from rapt._call import Flat, check_tensors
from rapt._operation import Operation, formula_gradients, needs_formula

_REDUCTIONS = ("none", "sum", "mean")  # In the order of `rapt::Reduction`.
_SAVED_BYTES = 8  # For each row, and once more for the call.


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy` for class indices, but always a float32 loss.

    The logits are read as they are, once in each direction, and no copy of them is kept.

    Args:
        logits: (N, C), (C) or (N, C, d1, ...). float16, bfloat16 or float32, with any strides.
        target: int32 or int64, with the shape of `logits` less its C. One that is neither a class
            nor `ignore_index` raises `rapt.BadLengthsError`.
        weight: (C), of any of the three types: a weight for each class. It gets no gradient.
        ignore_index: A row with this target counts for nothing, whatever its logits hold.
        reduction: "mean", "sum" or "none".
        label_smoothing: From 0 to 1.
        softcap: A logit x counts as softcap * tanh(x / softcap).
        z_loss: Adds z_loss * logsumexp(row)^2, times the target's weight, to the loss of each row.
    """
    if weight is not None or not (isinstance(logits, Tensor) and isinstance(target, Tensor)):
        check_tensors((logits, target, weight), _FORWARD.tensor_names, required=2)
        if weight is not None and weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("weight requires a gradient, but gets none; pass weight.detach()")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if logits.dim() > 2:
        given, logits = logits.shape, logits.movedim(1, -1)
        if target.shape != logits.shape[:-1] and not target.is_floating_point():
            raise ValueError(
                f"target has shape {tuple(target.shape)}, but must be {tuple(logits.shape[:-1])}: "
                f"the classes of logits, {tuple(given)}, are on axis 1. If they are on the last, "
                "pass logits.flatten(0, -2) and target.flatten()"
            )
    options = (_REDUCTIONS.index(reduction), ignore_index, label_smoothing, softcap, z_loss)
    return _FORWARD.call((logits, target, weight), options)[0]


_TENSORS = ("Tensor logits", "Tensor target", "Tensor? weight")
_OPTIONS = (
    *("int reduction", "int ignore_index"),
    *("float label_smoothing", "float? softcap", "float z_loss"),
)


class _Forward(Operation):
    """The classes are on the last axis. Its results are the loss, and what backward needs."""

    name = "cross_entropy_forward"
    table = (*_TENSORS, *_OPTIONS)
    results = "(Tensor, Tensor)"
    differentiable = ("logits",)

    def run(self, tensors: Flat, options: Flat) -> Flat:
        return _core.cross_entropy_forward(tensors, options, False)

    def run_operator(self, tensors: Flat, options: Flat) -> Flat:
        return _core.cross_entropy_forward(tensors, options, True)

    def run_and_save(self, ctx: Any, tensors: Flat, options: Flat) -> Flat:
        loss, saved = _core.cross_entropy_forward(tensors, options, True)
        ctx.save_for_backward(*tensors, saved)
        return (loss,)

    def run_transformed(self, tensors: Flat, options: Flat, **keywords: bool) -> Flat:
        arguments: Flat = (*tensors, _REDUCTIONS[options[0]], *options[1:])
        return (_composite.cross_entropy(*arguments),)

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        logits = tensors[0]
        rows = logits.shape[:-1]
        loss = logits.new_empty(() if options[0] else rows, dtype=torch.float32)
        return loss, logits.new_empty(_SAVED_BYTES * (math.prod(rows) + 1), dtype=torch.uint8)

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Flat) -> None:
        ctx.save_for_backward(*tensors, results[1])

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        saved, dloss = ctx.saved_tensors, cotangents[0]
        if not needs_formula():
            return (_BACKWARD.call((*saved, dloss), ctx.options),)

        def formula(logits: Tensor) -> Tensor:
            return self.run_transformed((logits, *saved[1:3]), ctx.options)[0]

        return formula_gradients(formula, saved[:1], needs, dloss)


class _Backward(Operation):
    name = "cross_entropy_backward"
    table = (*_TENSORS, "Tensor saved", "Tensor dloss", *_OPTIONS)
    run = staticmethod(_core.cross_entropy_backward)


_FORWARD, _BACKWARD = _Forward(), _Backward()
