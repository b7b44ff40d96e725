"""What the stand-ins for FlashAttention 2 and 3 share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

import rapt

_P = ParamSpec("_P")
_R = TypeVar("_R")


def options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    deterministic: bool = False,
) -> dict[str, Any]:
    """FlashAttention's arguments as keywords of `rapt.attention`."""
    left, right = window_size
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": (None if left < 0 else left, None if right < 0 else right),
        "softcap": softcap if softcap > 0 else None,
        "deterministic": True if deterministic else None,
    }


def is_local(options: dict[str, Any]) -> bool:
    """Whether a query's position limits its keys. Only then is each one rotated by its own."""
    return options["causal"] or options["window"] != (None, None)


def without_gradients(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """As `torch.no_grad()`, which costs half as much as a launch even where it changes nothing."""
    switching = torch.no_grad()(function)

    @functools.wraps(function)
    def wrapper(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        return (switching if torch.is_grad_enabled() else function)(*arguments, **keywords)

    return wrapper


def unpack(name: str, packed: Tensor, count: int, rank: int) -> tuple[Tensor, ...]:
    if packed.dim() != rank or packed.shape[-3] != count:
        rows = "B, S" if rank == 5 else "T"
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}, but must be ({rows}, {count}, H, D)"
        )
    return packed.unbind(-3)


@without_gradients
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
