"""The operators under torch.ops.rapt, through which compilers, modes and vmap see a call.

Their arguments are the two tuples of `_call`, spread out. `_dispatch` adds their derivatives.
Exported programs store calls of them, so a new argument goes last and has a default, a new result
goes last, and `needs` may be short.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map

from rapt import _core, _lse
from rapt._call import DIFFERENTIABLE, DIFFERENTIABLE_SLOTS, TENSOR_COUNT, Flat, Options, Tensors

_LEADING_TENSORS = Tensors._fields.index("page_table")
_LEADING_OPTIONS = Options._fields.index("origin")
_LEADING = (
    "Tensor q, Tensor k, Tensor v, "
    + "".join(f"Tensor? {name}, " for name in Tensors._fields[3:_LEADING_TENSORS])
    + "str layout, bool swap_strides, bool causal, SymInt? window_left, SymInt? window_right, "
    "SymInt? q_offset, float? scale, float? softcap, float dropout_p, bool deterministic, "
    "SymInt[]? packed_mask_shape"
)
_TRAILING = (
    "".join(f"Tensor? {name}=None, " for name in Tensors._fields[_LEADING_TENSORS:])
    + "SymInt[]? origin=None"
)

_MASK = Tensors._fields.index("mask")
_SAVED = _LEADING_TENSORS + _LEADING_OPTIONS + 3  # After needs, out and lse.
# A second batch axis does not simply go in front of these, or their gradient sums over it.
_NOT_JOINED = ("sinks", "alibi_slopes", "page_table", "q_descale", "k_descale", "v_descale")

library = torch.library.Library("rapt", "FRAGMENT")


Function = Callable[..., Any]


def _loop(operator: Any, size: int, axes: Flat, stacks: list[Any], **keywords: bool) -> Any:
    calls = ([x[i] if isinstance(x, Tensor) else x for x in stacks] for i in range(size))
    return tree_map(lambda *each: torch.stack(each), *(operator(*x, **keywords) for x in calls))


def _no_results(fake: Function, stacks: list[Any], **keywords: bool) -> Any:
    """The results for an axis of size 0. They depend on the inputs, whose gradients are zero."""
    example = [x.new_empty(x.shape[1:]) if isinstance(x, Tensor) else x for x in stacks]
    zero = sum(x.sum() for x in stacks if isinstance(x, Tensor) and x.requires_grad)

    def empty(result: Tensor) -> Tensor:
        stack = result.new_empty(0, *result.shape)
        return stack + zero if stack.is_floating_point() else stack

    return tree_map(empty, fake(*example, **keywords))


def _vmap(
    operator: Any,
    fake: Function,
    batched: Function,
    info: Any,
    axes: Flat,
    *given: Any,
    **keywords: bool,
) -> tuple[Any, int]:
    """Gives every tensor the mapped axis as its first."""
    size = info.batch_size
    stacks = list(given)
    for i, (x, axis) in enumerate(zip(given, axes, strict=True)):
        if isinstance(x, Tensor):
            stacks[i] = x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
    if size == 0:
        return _no_results(fake, stacks, **keywords), 0
    return batched(operator, size, axes, stacks, **keywords), 0


def accept_negated_views(operator: Any) -> None:
    """Replaces PyTorch's rule for lazily negated tensors, which goes wrong in two ways.

    It takes the copy of a tensor that is written to for the result. And it leaves a `clone` in a
    traced graph, which Inductor 2.11 compiles to a copy of the memory.
    """

    def run(*arguments: Any, **keywords: Any) -> Any:
        for parameter, x in zip(operator._schema.arguments, arguments, strict=False):
            if parameter.is_write and x.is_neg():
                raise ValueError(
                    f"{parameter.name} is a lazily negated view, but its memory is written to; "
                    f"use {parameter.name}.resolve_neg() from the start"
                )
        if any(map(is_fake, arguments)):
            with _ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.Negative)):
                return operator(*arguments, **keywords)
        resolved = (x.resolve_neg() if isinstance(x, Tensor) else x for x in arguments)
        return operator(*resolved, **keywords)

    library.impl(operator, run, "Negative")


def define(
    name: str, schema: str, run: Function, fake: Function, batched: Function | None = _loop
) -> Any:
    """Registers an operator that reads any strides, on every device.

    `batched` runs it under vmap, which it does not support if that is None.
    """
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rapt::{name}", fake, lib=library)
    operator = getattr(torch.ops.rapt, name).default
    accept_negated_views(operator)
    if batched is not None:
        rule = functools.partial(_vmap, operator, fake, batched)
        torch.library.register_vmap(operator, rule, lib=library)
    return operator


def spread(tensors: Flat, options: Flat, needs: Any, results: Flat = ()) -> Flat:
    """An operator's arguments. Only backward has `results`: (out, lse, saved, dout, dlse)."""
    leading = (*tensors[:_LEADING_TENSORS], *options[:_LEADING_OPTIONS])
    return (*leading, needs, *results, *tensors[_LEADING_TENSORS:], *options[_LEADING_OPTIONS:])


def split(arguments: Flat, *, has_results: bool = False) -> tuple[Flat, Flat, Any, Flat]:
    """Undoes `spread`. The dispatcher leaves out final arguments that have their defaults."""
    given = itertools.chain(arguments, itertools.repeat(None))

    def take(count: int) -> Flat:
        return tuple(itertools.islice(given, count))

    tensors, options = take(_LEADING_TENSORS), take(_LEADING_OPTIONS)
    needs, results = next(given), take(5 if has_results else 0)
    return tensors + take(TENSOR_COUNT - _LEADING_TENSORS), options + take(1), needs, results


def _saved_bytes(q: Tensor, v: Tensor) -> int:
    # A compiler needs this size as a formula of the shapes, so it is a bound on what any back end
    # saves: three floats for each row, and a byte for each element of a 16-bit output, in 16s.
    row_bytes = 12 + ((v.shape[-1] + 15) // 16 * 16 if q.dtype != torch.float32 else 0)
    # A multiple of 16 keeps the buffers aligned when vmap stacks them.
    return (math.prod(q.shape[:-1]) * row_bytes // 16 + 17) * 16


def _forward(
    *arguments: Any, return_lse: bool = True, lse_terms: bool = False, float32_out: bool = False
) -> Flat:
    tensors, options, needs, _ = split(arguments)
    q, _, v = tensors[:3]
    terms = _lse.TERMS if lse_terms else 1
    if not needs:
        out, lse, _ = _core.forward(
            tensors, options, (), terms if return_lse else 0, 0, float32_out
        )
        lse = lse if return_lse else q.new_empty(0, dtype=torch.float32)
        return out, lse, q.new_empty(0, dtype=torch.uint8)
    return _core.forward(tensors, options, tuple(needs), terms, _saved_bytes(q, v), float32_out)


def _empty_rows(like: Tensor, shape: Sequence[int], swap_strides: bool) -> Tensor:
    order = list(range(len(shape)))
    if swap_strides:
        order[-3], order[-2] = order[-2], order[-3]
    dtype = torch.bfloat16 if like.dtype == torch.float8_e4m3fn else like.dtype
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _fake_forward(
    *arguments: Any, return_lse: bool = True, lse_terms: bool = False, float32_out: bool = False
) -> Flat:
    flat_tensors, flat_options, needs, _ = split(arguments)
    tensors, options = Tensors(*flat_tensors), Options(*flat_options)
    q, v = tensors.q, tensors.v
    *batch, rows, heads, _ = q.shape
    if options.layout == "bhsd" and tensors.cu_seqlens_q is None:
        rows, heads = heads, rows
    lse = q.new_empty((*batch, heads, rows) if needs or return_lse else 0, dtype=torch.float32)
    if lse_terms and (needs or return_lse):
        order = (lse.dim(), *range(lse.dim()))
        shape = (*lse.shape, _lse.TERMS)
        lse = torch.empty_permuted(shape, order, dtype=lse.dtype, device=lse.device)
    out = _empty_rows(q, (*q.shape[:-1], v.shape[-1]), options.swap_strides)
    return (
        out.float() if float32_out else out,
        lse,
        q.new_empty(_saved_bytes(q, v) if needs else 0, dtype=torch.uint8),
    )


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, needs, (out, lse, saved, dout, dlse) = split(arguments, has_results=True)
    if saved is not None and saved.numel() == 0:
        saved = None
    gradients = _core.backward(tensors, options, tuple(needs), out, lse, saved, dout, dlse)
    return tuple(out.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, needs, (out, *_) = split(arguments, has_results=True)
    swap_strides = Options(*options).swap_strides
    return (
        *(_empty_rows(t, t.shape, swap_strides) for t in tensors[:3]),
        *(
            tensors[slot].new_empty(tensors[slot].shape) if needed else out.new_empty(0)
            for slot, needed in itertools.zip_longest(DIFFERENTIABLE_SLOTS[3:], needs[3:])
        ),
    )


def _fake_pack_mask(mask: Tensor) -> Tensor:
    *matrices, rows, columns = mask.shape

    def squares(side: int) -> int:
        return ((rows + side - 1) // side) * ((columns + side - 1) // side)

    # As MaskBits::bytes: a bit for each score in blocks of 16 x 16, and a byte for each 64 x 64.
    return mask.new_empty(math.prod(matrices) * (32 * squares(16) + squares(64)), dtype=torch.uint8)


def _with_aligned_mask(operator: Any, *arguments: Any, **keywords: bool) -> Flat:
    """A slice of a stack of packed masks is not aligned."""
    mask = arguments[_MASK].clone()
    return operator(*arguments[:_MASK], mask, *arguments[_MASK + 1 :], **keywords)


def _join(operator: Any, size: int, axes: Flat, stacks: list[Any], **keywords: bool) -> Flat:
    """Makes the mapped axis a second batch axis where there is room for one, and else loops."""
    flat_tensors, flat_options, *_ = split(tuple(stacks), has_results=operator is backward)
    tensors, options = Tensors(*flat_tensors), Options(*flat_options)
    # A dropout pattern depends on the position in the batch.
    joins = (
        tensors.q.dim() == tensors.k.dim() == 5
        and not options.dropout_p
        and options.packed_mask_shape is None
        and all(getattr(tensors, name) is None for name in _NOT_JOINED)
    )
    if operator is backward:
        # `saved` is laid out for the forward call, which was joined only if it was mapped too.
        saved = stacks[_SAVED]
        joins = joins and (saved is None or axes[_SAVED] is not None)
    if not joins:
        stacked_bits = options.packed_mask_shape is not None and axes[_MASK] is not None
        run = functools.partial(_with_aligned_mask, operator) if stacked_bits else operator
        return _loop(run, size, axes, stacks, **keywords)

    if tensors.mask is not None and axes[_MASK] is None:
        stacks[_MASK] = tensors.mask[:1]
    if operator is backward:
        stacks[_SAVED] = None if saved is None else saved.flatten()
        return tuple(x.expand(size, 0) if x.dim() == 1 else x for x in backward(*stacks))
    out, lse, saved = forward(*stacks, **keywords)
    lse = lse.expand(size, 0) if lse.dim() == 1 else lse
    saved = torch.nn.functional.pad(saved, (0, -saved.shape[0] % size))
    return out, lse, saved.view(size, saved.shape[0] // size)


forward = define(
    "attention_forward",
    f"({_LEADING}, bool[] needs, {_TRAILING}, *, bool return_lse=True, bool lse_terms=False,"
    " bool float32_out=False) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    _join,
)
backward = define(
    "attention_backward",
    f"({_LEADING}, bool[] needs, Tensor out, Tensor? lse, Tensor? saved, Tensor dout, Tensor? dlse,"
    f" {_TRAILING}) -> ({', '.join('Tensor' for _ in DIFFERENTIABLE)})",
    _backward,
    _fake_backward,
    _join,
)
pack_mask = define("pack_mask", "(Tensor mask) -> Tensor", _core.pack_mask, _fake_pack_mask)
