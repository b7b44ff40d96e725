"""What the stand-ins for FlashAttention 2 and 3 share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

import rapt
from rapt._sdpa import as_number, may_train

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
    left, right = as_number("window_size", left), as_number("window_size", right)
    softcap = as_number("softcap", softcap)
    return {
        "scale": as_number("softmax_scale", softmax_scale),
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


class _WithoutBackward(torch.autograd.Function):
    """Ties a result to the inputs that need a gradient, so that asking for one raises."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor | None) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("attention with a page table or fp8 inputs has no backward pass")


def attention(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    """`rapt.attention`. As in the originals, a call that has no backward pass still runs forward
    on inputs that require a gradient."""
    if keywords.get("page_table") is not None or k.dtype == torch.float8_e4m3fn:
        inputs = (q, k, v, keywords.get("alibi_slopes"))
        if may_train(*inputs):
            with torch.no_grad():
                results = rapt.attention(q, k, v, **keywords)
            if isinstance(results, Tensor):
                return _WithoutBackward.apply(results, *inputs)
            return tuple(_WithoutBackward.apply(result, *inputs) for result in results)
    return rapt.attention(q, k, v, **keywords)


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
    for destination, gradient in zip(destinations, gradients[:3], strict=True):
        if destination is not None:
            destination.copy_(gradient)
