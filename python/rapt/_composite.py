"""The operations as compositions of PyTorch's, for what the fused kernels do not cover.

That is float64, derivatives of higher order, and softmax and the norms under torch.func. They
trust their arguments. They share no code with `rapt.reference`, against which they are tested.
"""

import torch
from torch import Tensor


def _softmax_or_zeros(scores: Tensor) -> Tensor:
    """A row that is all -inf gives zeros, and a gradient of zeros."""
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """`rapt.softmax`."""
    scores = x.float() * scale
    if mask is not None:
        scores = scores.where(mask, -torch.inf)
    if causal:
        rows, columns = (torch.arange(-size, 0, device=x.device) for size in x.shape[-2:])
        scores = scores.where(columns <= rows[:, None], -torch.inf)
    return _softmax_or_zeros(scores).to(x.dtype)


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, centred: bool, eps: float
) -> Tensor:
    """Layer norm over the last axis if `centred`, else RMS norm.

    `F.layer_norm` would not do: some of its higher derivatives are wrong in PyTorch 2.11, such as
    `jacrev(jacfwd(f))`.
    """
    y = x.double()  # It holds the square of any float32.
    if centred:
        y = y - y[..., :1].detach()  # So that a constant row has a mean of exactly 0.
        y = y - y.mean(-1, keepdim=True)
    y = (y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()).float()
    if weight is not None:
        y = y * weight
    return (y if bias is None else y + bias).to(x.dtype)
