"""Moves tokens between padded (B, S, ...) batches and packed (T, ...) ones."""

import importlib
from typing import Any

import torch
from torch import Tensor


def __getattr__(name: str) -> Any:
    """Callers take these functions of einops from the original, which happens to import them."""
    if name in ("rearrange", "repeat"):
        return getattr(importlib.import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices)


def index_first_axis_residual(values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(values, indices), values


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    zeros = values.new_zeros(first_axis_dim, *values.shape[1:])
    return zeros.index_copy_(0, indices.long(), values)


def _pack(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != padded.shape[:2]:
        raise ValueError(
            f"the mask has shape {tuple(kept.shape)}, but must match the first two axes of "
            f"hidden_states, {tuple(padded.shape[:2])}"
        )
    indices = kept.flatten().nonzero()[:, 0]
    offsets = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=torch.int32)
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(padded.flatten(0, 1), indices), indices, offsets, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The packed tokens, their flat indices, `cu_seqlens`, the longest length and the used lengths.

    Tokens in `unused_mask` take up room in the packed batch, but do not count as used.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return (*_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, where each row of the mask lists the lengths of the samples in that row."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths > 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )
