"""The names of `apex.contrib.layer_norm`, and of its extension. Outputs have the weight's type."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rapt import _norm
from rapt._call import autocast
from rapt._operation import is_eager

_LEAST_WEIGHT = 1e-30  # Below this the kernels do not divide by a weight.
_MOST_BIAS = 8  # In multiples of the weight. The output then keeps all but 3 bits of the input.


def _promoted(x: Tensor, gamma: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, gamma.dtype))


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's mean and inverse deviation."""
    z, statistics = _norm.norm_with_statistics(_promoted(x, gamma), gamma, beta, True, epsilon)
    mean, rstd = statistics.view(torch.float32).view(-1, 2).unbind(1)
    return z.to(gamma.dtype), mean, rstd


def ln_bwd(
    dz: Tensor,
    x_or_z: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    memory_efficient: bool,
) -> tuple[Tensor, ...]:
    """dx, dgamma, dbeta, and the last two again as apex's partial sums, of which there is one."""
    if (beta if memory_efficient else mean) is None:
        missing = "beta" if memory_efficient else "mean"
        raise ValueError(f"{missing} is None, but memory_efficient={memory_efficient} needs it")
    statistics = torch.stack((rstd if mean is None else mean, rstd), -1).flatten().view(torch.uint8)
    values = _promoted(x_or_z, gamma)
    tensors = (values, gamma, gamma if beta is None else beta, statistics, dz.to(values.dtype))
    dx, dgamma, dbeta = _norm.norm_backward(tensors, True, memory_efficient, (True, True))
    if memory_efficient:  # The output holds no trace of such a column's input.
        dgamma.masked_fill_(gamma.abs() <= _LEAST_WEIGHT, torch.nan)
    return dx.to(x_or_z.dtype), dgamma, dbeta, dgamma[None], dbeta[None]


class _KeepsOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
        z, _, rstd = ln_fwd(x, gamma, beta, epsilon)
        ctx.save_for_backward(z, rstd, gamma, beta)
        ctx.input_type = x.dtype
        return z

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        z, rstd, gamma, beta = ctx.saved_tensors
        return (*ln_bwd(dz, z.to(ctx.input_type), None, rstd, gamma, beta, True)[:3], None)


def _can_keep_output(x: Tensor, gamma: Tensor, beta: Tensor) -> bool:
    """Whether every column's input can be found from the output. This waits for the GPU."""
    if not (torch.is_grad_enabled() and is_eager((x, gamma, beta))):
        return False
    if gamma.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    least = (beta.detach().abs() / _MOST_BIAS).clamp(min=_LEAST_WEIGHT)
    return bool((gamma.detach().abs() > least).all())


class FastLayerNormFN:
    @staticmethod
    def apply(
        x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        width = gamma.numel()
        rows = x if x.shape[-1] == width else x.reshape(-1, width)
        gamma, beta = gamma.flatten(), beta.flatten()
        if memory_efficient and _can_keep_output(x, gamma, beta):
            z = _KeepsOutput.apply(rows, gamma, beta, epsilon)
        else:
            z = _norm.layer_norm(_promoted(rows, gamma), width, gamma, beta, epsilon)
        return z.to(gamma.dtype).view(x.shape)


class FastLayerNorm(torch.nn.Module):
    """Layer norm of any width. With `memory_efficient` it keeps its output, not its input."""

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = torch.nn.Parameter(torch.empty(hidden_size))
        self.bias = torch.nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        x, weight, bias = (autocast(t) for t in (x, self.weight, self.bias))
        return FastLayerNormFN.apply(x, weight, bias, self.epsilon, self.memory_efficient)
