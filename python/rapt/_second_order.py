"""Derivatives of attention's gradients, by the plain formula and so in quadratic memory."""

import math
from typing import Any

import torch
from torch import Tensor

from rapt import reference
from rapt._call import DIFFERENTIABLE, Options, Tensors


def _dropout_keep(tensors: Tensors, options: Options) -> Tensor | None:
    if not options.dropout_p or tensors.dropout_key is None:
        return None
    if options.origin is not None:
        raise NotImplementedError("a shard of attention with dropout has no second derivative")

    def extents(x: Tensor, offsets: Tensor | None) -> tuple[list[int], int, int]:
        *batch, rows, heads, _ = x.shape
        if offsets is not None:
            return [len(offsets) - 1], heads, max(offsets.diff().tolist(), default=0)
        return (batch, heads, rows) if options.layout == "bshd" else (batch, rows, heads)

    batch, heads, rows = extents(tensors.q, tensors.cu_seqlens_q)
    columns = extents(tensors.k, tensors.cu_seqlens_k)[2]
    axes = range(math.prod(batch)), range(heads), range(rows)
    keep = reference.dropout_keep(tensors.dropout_key, options.dropout_p, *axes, columns)
    return keep.unflatten(0, batch)


def _unpacked(bits: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The boolean mask that `pack_mask` was given. src/rules/bit_block.hpp has the layout."""
    *matrices, rows, columns = shape
    blocks = (*matrices, (rows + 15) // 16, (columns + 15) // 16, 32)
    row, column = (torch.arange(count, device=bits.device) for count in (rows, columns))
    row = row[:, None]
    byte = row % 8 * 4 + row // 8 % 2 * 2 + column % 2
    holders = bits[: math.prod(blocks)].view(blocks)[..., row // 16, column // 16, byte]
    return (holders >> (column % 16 // 2).byte()) & 1 != 0


def differentiate_gradients(
    tensors: Tensors,
    options: Options,
    dout: Tensor,
    dlse: Tensor | None,
    cotangents: tuple[Tensor | None, ...],
) -> dict[str, Tensor]:
    """Pulls `cotangents` of the first derivatives back to the call's tensors, dout and dlse."""
    if tensors.mask is not None and options.packed_mask_shape is not None:
        tensors = tensors._replace(mask=_unpacked(tensors.mask, options.packed_mask_shape))
    keep = _dropout_keep(tensors, options)

    def attend(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        out, lse = reference.attention(
            *(inputs[name].float() for name in "qkv"),
            layout=options.layout,
            causal=options.causal,
            window=(options.window_left, options.window_right),
            q_offset=options.q_offset if tensors.q_offsets is None else tensors.q_offsets,
            scale=options.scale,
            mask=tensors.mask,
            bias=tuple(inputs[name] for name in ("bias", "second_bias") if name in inputs),
            alibi_slopes=inputs.get("alibi_slopes"),
            softcap=options.softcap,
            sinks=inputs.get("sinks"),
            dropout_p=options.dropout_p,
            keep=keep,
            cu_seqlens_q=tensors.cu_seqlens_q,
            cu_seqlens_k=tensors.cu_seqlens_k,
            seqlens_q=tensors.seqlens_q,
            seqlens_k=tensors.seqlens_k,
        )
        return {"dout": out.to(dout.dtype)} | ({} if dlse is None else {"dlse": lse})

    def present(**values: Any) -> dict[str, Tensor]:
        return {name: value for name, value in values.items() if value is not None}

    inputs = present(**{name: getattr(tensors, name) for name in DIFFERENTIABLE})
    # The operator returns an empty tensor for a gradient that was not needed.
    wanted = {
        name: cotangent
        for name, cotangent in zip(DIFFERENTIABLE, cotangents, strict=True)
        if name in inputs and cotangent is not None and cotangent.numel() > 0
    }

    def first_derivatives(inputs: dict[str, Tensor], seeds: dict[str, Tensor]) -> dict[str, Tensor]:
        (gradients,) = torch.func.vjp(attend, inputs)[1](seeds)
        return {name: gradients[name] for name in wanted}

    if not wanted:
        return {}
    with torch.autocast(dout.device.type, enabled=False):
        pull_back = torch.func.vjp(first_derivatives, inputs, present(dout=dout, dlse=dlse))[1]
        of_inputs, of_seeds = pull_back(wanted)
    return of_inputs | of_seeds
