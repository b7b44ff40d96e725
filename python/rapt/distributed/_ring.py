"""The ring strategy: queries stay where they are, and meet each rank's keys in turn.

This is Ring Attention, except that keys come straight from their owner rather than being passed on,
so that a rank gets only those it can see. The next keys travel while the kernels work on these. In
backward, each block's dk and dv go to the keys' owner as the kernel wrote them and are summed
there, so no sum is ever rounded to 16 bits.

Tensors are (B, S, H, D) here, with B = 1 for packed documents. An LSE is its terms, (B, H, S, 3).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rapt import _lse, _ops
from rapt._attention import attention_backward, flatten
from rapt._merge import merge_into
from rapt.distributed._ranks import Ranks, Transfer
from rapt.distributed._schedule import Block, Geometry, Step, keys_of, schedule
from rapt.distributed._sharding import positions

_ROW_AXIS = -3  # Of q, k, v and the output.
_LSE_ROW_AXIS = -2


@dataclass(frozen=True)
class Ring:
    ranks: Ranks
    geometry: Geometry
    options: dict[str, Any]  # Those that do not depend on position, less the sinks.
    # The options that are (H) or (sequences, H) tensors and may have a gradient, in the order in
    # which `attention_backward` returns those.
    per_head: tuple[str, ...] = ()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, ...]:
        return _Attend.apply(q, k, v, sinks, self, *map(self.options.get, self.per_head))

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[Step, list[Tensor]]]:
        """Each step with the keys and values that it needs, once the next ones are on their way."""
        step, *later = schedule(self.geometry, self.ranks.rank)
        held = [_take(x, keys_of(step.blocks)) for x in (k, v)]
        for following in later:
            lent, borrowed = keys_of(following.target_blocks), keys_of(following.blocks)
            transfer = self.ranks.exchange(
                send=[_take(x, lent) for x in (k, v) if lent],
                target=following.target,
                receive=[_shape(x, borrowed) for x in (k, v) if borrowed],
                source=following.source,
                like=k,
            )
            yield step, held
            step, held = following, transfer.wait()
        yield step, held

    def initial_lse(self, q: Tensor, sinks: Tensor | None) -> Tensor:
        """The LSE, in one term, before any key is seen. A sink enters here, and so only once."""
        batch, rows, heads, _ = q.shape
        lse = q.new_full((batch, heads, rows), -torch.inf, dtype=torch.float32)
        if sinks is None:
            return lse
        if (used := self.geometry.q.used) is None:
            return lse.copy_(sinks[:, None])
        held = positions(self.geometry.q.length, group=self.ranks.group, device=q.device)
        in_use = held < _upload(list(used), q.device)[:, None, None]
        return torch.where(in_use, sinks.float()[:, None], lse)


def _take(x: Tensor, rows: range, axis: int = _ROW_AXIS) -> Tensor:
    return x.narrow(axis, rows.start, len(rows))


def _shape(x: Tensor, rows: range) -> tuple[int, ...]:
    return (x.shape[0], len(rows), *x.shape[2:])


def _upload(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64).to(device, non_blocking=True)


class _Call:
    """The attention call of one block, on keys and values out of those `held` for its step.

    `*_in` takes the call's part out of a shard, and `*_out` gives a result the shard's form.
    """

    def __init__(self, block: Block, step: Step, ring: Ring, held: list[Tensor]) -> None:
        self.block = block
        self.packed = "cu_seqlens_q" in block.options
        first_key = block.keys.start - keys_of(step.blocks).start
        keys = range(first_key, first_key + len(block.keys))
        self.k, self.v = (self._enter(x, keys, block.key_padding, _ROW_AXIS) for x in held)
        self.options: dict[str, Any] = ring.options | {
            name: _upload(x, self.k.device) if isinstance(x, list) else x
            for name, x in block.options.items()
        }
        for name in ring.per_head:
            # In float32, so that the block's part of its gradient is not rounded.
            own = self.per_head_in(ring.options[name].detach()).float()
            self.options[name] = own.requires_grad_(ring.options[name].requires_grad)
        if block.key_padding:
            columns = torch.arange(-block.key_padding, len(keys), device=self.k.device)
            self.options["mask"] = (columns >= 0).view(1, 1, 1, -1)

    def _enter(self, x: Tensor, rows: range, padding: int, axis: int) -> Tensor:
        x = _take(x[0] if self.packed else x, rows, axis)
        return F.pad(x, (0, 0) * (-1 - axis) + (padding, 0)) if padding else x

    def _leave(self, x: Tensor, padding: int, axis: int) -> Tensor:
        return _take(x[None] if self.packed else x, range(padding, x.shape[axis]), axis)

    def per_head_in(self, x: Tensor) -> Tensor:
        """The block's part of a per-head tensor, or of its gradient."""
        return _take(x, self.block.documents, 0) if self.block.documents and x.dim() > 1 else x

    def rows_in(self, x: Tensor, axis: int = _ROW_AXIS) -> Tensor:
        return self._enter(x, self.block.rows, self.block.row_padding, axis)

    def rows_out(self, x: Tensor, axis: int = _ROW_AXIS) -> Tensor:
        return self._leave(x, self.block.row_padding, axis)

    def keys_out(self, x: Tensor) -> Tensor:
        return self._leave(x, self.block.key_padding, _ROW_AXIS)


def _forward(ring: Ring, q: Tensor, k: Tensor, v: Tensor, lse: Tensor) -> Tensor:
    """The output in float32. It also brings `lse` up to date."""
    out = q.new_zeros(*q.shape[:-1], v.shape[-1], dtype=torch.float32)
    for step, held in ring.visit(k, v):
        for block in step.blocks:
            call = _Call(block, step, ring, held)
            tensors, options = flatten(call.rows_in(q), call.k, call.v, **call.options)
            # Backward's dout . out needs more bits than a part that was rounded to 16 would leave.
            part, part_lse, *_ = _ops.FORWARD.call_operator(
                tensors, (*options, ()), lse_terms=True, float32_out=True
            )
            so_far = _take(out, block.rows), _take(lse, block.rows, _LSE_ROW_AXIS)
            merge_into(*so_far, call.rows_out(part), call.rows_out(part_lse, _LSE_ROW_AXIS))
    return out


def _backward(
    ring: Ring, inputs: list[Tensor], dper_head: list[Tensor], *results: Tensor
) -> list[Tensor]:
    """The gradients of q, k and v in float32. `results` are (out, lse, dout, dlse).

    It adds this rank's part to `dper_head`, the gradients of the per-head tensors that need one.
    """
    q, k, v = inputs
    out, lse, dout, dlse = results
    dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in inputs)

    def add(blocks: tuple[Block, ...], parts: list[Tensor]) -> None:
        sums = [_take(total, block.keys) for block in blocks for total in (dk, dv)]
        for total, part in zip(sums, parts, strict=True):
            total.add_(part)

    # The dk and dv of this rank's keys, on their way from the rank that used them a step ago.
    returning: tuple[tuple[Block, ...], Transfer] | None = None
    for step, held in ring.visit(k, v):
        parts: list[Tensor] = []
        for block in step.blocks:
            call = _Call(block, step, ring, held)
            of_queries, of_keys, of_values, *of_per_head = attention_backward(
                call.rows_in(dout),
                call.rows_in(q),
                call.k,
                call.v,
                call.rows_in(out),
                call.rows_in(lse, _LSE_ROW_AXIS),
                dlse=call.rows_in(dlse, -1),
                **call.options,
            )
            _take(dq, block.rows).add_(call.rows_out(of_queries))
            parts += map(call.keys_out, (of_keys, of_values))
            for total, part in zip(dper_head, of_per_head, strict=True):
                call.per_head_in(total).add_(part)
        if returning:
            add(returning[0], returning[1].wait())
        if step.source == ring.ranks.rank:
            add(step.blocks, parts)
            continue
        shapes = [_shape(x, block.keys) for block in step.target_blocks for x in (k, v)]
        transfer = ring.ranks.exchange(
            send=parts, target=step.source, receive=shapes, source=step.target, like=k
        )
        returning = step.target_blocks, transfer
    if returning:
        add(returning[0], returning[1].wait())
    return [dq, dk, dv]


def _row_products(a: Tensor, b: Tensor) -> Tensor:
    """(B, H, S)."""
    return a.to(torch.float32, copy=True).mul_(b).sum(-1).mT


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        q, k, v, sinks, ctx.ring, *per_head = arguments
        lse = _lse.with_other_terms(ctx.ring.initial_lse(q, sinks), 0)
        exact = _forward(ctx.ring, q, k, v, lse)
        out = exact.to(q.dtype)
        rounded_away = None
        if any(ctx.needs_input_grad) and out is not exact:
            rounded_away = exact.sub_(out).to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse, rounded_away, *per_head)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, rounded_away, *per_head = ctx.saved_tensors
        dlse = dlse[..., 0]
        if rounded_away is not None:
            # The kernels need each row's dlse - dout . out, so dlse can carry what `out` lacks.
            dlse = dlse - _row_products(dout, rounded_away)
        dper_head = [
            torch.zeros_like(x, dtype=torch.float32) if needed else None
            for x, needed in zip(per_head, ctx.needs_input_grad[5:], strict=True)
        ]
        wanted = [x for x in dper_head if x is not None]
        with torch.autocast(out.device.type, enabled=False):
            sums = _backward(ctx.ring, [q, k, v], wanted, out, lse, dout, dlse)
        dsinks = None
        if ctx.needs_input_grad[3]:
            rounded, to_maximum, log_sum = lse.unbind(-1)
            probability = (sinks[:, None] - rounded - to_maximum - log_sum).exp()
            each = probability * (dlse - _row_products(dout, out))
            dsinks = each.masked_fill(rounded == -torch.inf, 0).sum((0, 2)).to(sinks.dtype)
        return *(total.to(out.dtype) for total in sums), dsinks, None, *dper_head
