"""The operators under torch.ops.rapt, through which compilers, modes and vmap see a call.

Their arguments are the two tuples of `_call`, spread out. `_dispatch` adds their derivatives.
Exported programs store calls of them, so a new argument goes last and has a default.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt import _core
from rapt._call import TENSOR_COUNT, Flat, Options, Tensors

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


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator that reads any strides, on every device."""
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rapt::{name}", fake, lib=library)
    return getattr(torch.ops.rapt, name).default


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


def _forward(*arguments: Any, return_lse: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    tensors, options, needs, _ = split(arguments)
    q, _, v = tensors[:3]
    if not needs:
        out, lse, _ = _core.forward(tensors, options, (), return_lse, 0)
        lse = lse if return_lse else q.new_empty(0, dtype=torch.float32)
        return out, lse, q.new_empty(0, dtype=torch.uint8)
    return _core.forward(tensors, options, tuple(needs), True, _saved_bytes(q, v))


def _empty_rows(like: Tensor, shape: Sequence[int], swap_strides: bool) -> Tensor:
    order = list(range(len(shape)))
    if swap_strides:
        order[-3], order[-2] = order[-2], order[-3]
    dtype = torch.bfloat16 if like.dtype == torch.float8_e4m3fn else like.dtype
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _fake_forward(*arguments: Any, return_lse: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    flat_tensors, flat_options, needs, _ = split(arguments)
    tensors, options = Tensors(*flat_tensors), Options(*flat_options)
    q, v = tensors.q, tensors.v
    *batch, rows, heads, _ = q.shape
    if options.layout == "bhsd" and tensors.cu_seqlens_q is None:
        rows, heads = heads, rows
    return (
        _empty_rows(q, (*q.shape[:-1], v.shape[-1]), options.swap_strides),
        q.new_empty((*batch, heads, rows) if needs or return_lse else 0, dtype=torch.float32),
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
            t.new_empty(t.shape) if needed else out.new_empty(0)
            for t, needed in zip(tensors[3:], needs[3:], strict=False)
        ),
    )


def _fake_pack_mask(mask: Tensor) -> Tensor:
    *matrices, rows, columns = mask.shape

    def squares(side: int) -> int:
        return ((rows + side - 1) // side) * ((columns + side - 1) // side)

    # As MaskBits::bytes: a bit for each score in blocks of 16 x 16, and a byte for each 64 x 64.
    return mask.new_empty(math.prod(matrices) * (32 * squares(16) + squares(64)), dtype=torch.uint8)


forward = define(
    "attention_forward",
    f"({_LEADING}, bool[] needs, {_TRAILING}, *, bool return_lse=True) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
backward = define(
    "attention_backward",
    f"({_LEADING}, bool[] needs, Tensor out, Tensor? lse, Tensor? saved, Tensor dout, Tensor? dlse,"
    f" {_TRAILING}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
pack_mask = define("pack_mask", "(Tensor mask) -> Tensor", _core.pack_mask, _fake_pack_mask)


def _vmap(
    operator: Any, info: Any, axes: Flat, *arguments: Any, **keywords: bool
) -> tuple[Flat, int]:
    """Makes the mapped axis a second batch axis where there is room for one, and else loops."""
    size = info.batch_size
    leading = list(arguments)
    for i, (x, axis) in enumerate(zip(arguments, axes, strict=True)):
        if isinstance(x, Tensor):
            leading[i] = x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
    flat_tensors, flat_options, *_ = split(tuple(leading), has_results=operator is backward)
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
        saved = leading[_SAVED]
        joins = joins and (saved is None or axes[_SAVED] is not None)
    if not joins:
        calls = [[x[i] if isinstance(x, Tensor) else x for x in leading] for i in range(size)]
        if options.packed_mask_shape is not None and axes[_MASK] is not None:
            for call in calls:
                call[_MASK] = call[_MASK].clone()  # A slice of the stack is not aligned.
        results = zip(*(operator(*call, **keywords) for call in calls), strict=True)
        return tuple(torch.stack(result) for result in results), 0

    if tensors.mask is not None and axes[_MASK] is None:
        leading[_MASK] = tensors.mask[:1]
    if operator is backward:
        leading[_SAVED] = None if saved is None else saved.flatten()
        gradients = backward(*leading)
        return tuple(x.expand(size, 0) if x.dim() == 1 else x for x in gradients), 0
    out, lse, saved = forward(*leading, **keywords)
    lse = lse.expand(size, 0) if lse.dim() == 1 else lse
    saved = torch.nn.functional.pad(saved, (0, -saved.shape[0] % size))
    return (out, lse, saved.view(size, saved.shape[0] // size)), 0


def _vmap_pack_mask(info: Any, axes: Flat, mask: Tensor) -> tuple[Tensor, int]:
    return torch.stack([pack_mask(one) for one in mask.unbind(axes[0])]), 0


for _operator in (forward, backward):
    torch.library.register_vmap(_operator, functools.partial(_vmap, _operator), lib=library)
torch.library.register_vmap(pack_mask, _vmap_pack_mask, lib=library)
