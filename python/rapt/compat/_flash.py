"""What the stand-ins for FlashAttention 2 and 3 share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rapt


def options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    deterministic: bool = False,
) -> dict[str, Any]:
    """FlashAttention's arguments as keywords of `rapt.attention`."""
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": tuple(None if side < 0 else side for side in window_size),
        "softcap": softcap if softcap > 0 else None,
        "deterministic": True if deterministic else None,
    }


def refuse(**arguments: Any) -> None:
    """Raises for the first of these arguments that is in use."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            shown = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise NotImplementedError(f"{name} is {shown}, but Rapt does not support this argument")


def unpack(name: str, packed: Tensor, count: int, rank: int) -> tuple[Tensor, ...]:
    if packed.dim() != rank or packed.shape[-3] != count:
        rows = "B, S" if rank == 5 else "T"
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}, but must be ({rows}, {count}, H, D)"
        )
    return packed.unbind(-3)


@torch.no_grad()
def backward_into(destinations: Sequence[Tensor | None], *tensors: Tensor, **keywords: Any) -> None:
    """`rapt.attention_backward`, with its results written to (dq, dk, dv)."""
    for name, destination, like in zip(("dq", "dk", "dv"), destinations, tensors[1:], strict=False):
        if destination is not None and destination.shape != like.shape:
            raise ValueError(
                f"{name} has shape {tuple(destination.shape)}, but must be {tuple(like.shape)}"
            )
    gradients = rapt.attention_backward(*tensors, **keywords)
    for destination, gradient in zip(destinations, gradients, strict=True):
        if destination is not None:
            destination.copy_(gradient)
