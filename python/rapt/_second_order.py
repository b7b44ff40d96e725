"""Derivatives of attention's gradients, by the composite formula and so in quadratic memory."""

import math
from typing import Any

import torch
from torch import Tensor

from rapt import _composite
from rapt._call import DIFFERENTIABLE, Options, Tensors

# The options that the formula does not take. Any other that it lacks raises a TypeError.
_FOR_KERNELS_ONLY = ("swap_strides", "deterministic", "packed_mask_shape", "origin")


def _unpacked(bits: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The boolean mask that `pack_mask` was given. src/rules/bit_block.hpp has the layout."""
    *matrices, rows, columns = shape
    blocks = (*matrices, (rows + 15) // 16, (columns + 15) // 16, 32)
    row, column = (torch.arange(count, device=bits.device) for count in (rows, columns))
    row = row[:, None]
    byte = row % 8 * 4 + row // 8 % 2 * 2 + column % 2
    holders = bits[: math.prod(blocks)].view(blocks)[..., row // 16, column // 16, byte]
    return (holders >> (column % 16 // 2).byte()) & 1 != 0


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def differentiate_gradients(
    tensors: Tensors,
    options: Options,
    dout: Tensor,
    dlse: Tensor | None,
    cotangents: tuple[Tensor | None, ...],
) -> dict[str, Tensor]:
    """Pulls `cotangents` of the first derivatives back to the call's tensors, dout and dlse."""
    if options.dropout_p and options.origin is not None:
        raise NotImplementedError("a shard of attention with dropout has no second derivative")
    arguments = _present(**tensors._asdict(), **options._asdict())
    arguments = {name: x for name, x in arguments.items() if name not in _FOR_KERNELS_ONLY}
    if options.packed_mask_shape is not None:
        arguments["mask"] = _unpacked(arguments["mask"], options.packed_mask_shape)

    def attend(inputs: dict[str, Any]) -> dict[str, Tensor]:
        out, lse = _composite.attention(**arguments | inputs)
        return {"dout": out.to(dout.dtype)} | ({} if dlse is None else {"dlse": lse})

    inputs = {name: arguments[name] for name in DIFFERENTIABLE if name in arguments}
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
        pull_back = torch.func.vjp(first_derivatives, inputs, _present(dout=dout, dlse=dlse))[1]
        of_inputs, of_seeds = pull_back(wanted)
    return of_inputs | of_seeds
