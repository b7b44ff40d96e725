"""FlashAttention's fused residual and norm, on `rapt.layer_norm` and `rapt.rms_norm`.

Dropout, `rowscale` and `x1` are PyTorch operations ahead of the kernel.
"""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._call import autocast_dtype, check_tensors


def _norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, is_rms: bool, **options: Any
) -> tuple[Tensor, Tensor]:
    """The result, and the sum that was normalised."""
    if is_rms:
        shift = None if bias is None else bias[(None,) * (x.dim() - 1)]
        found = rapt.rms_norm(x, x.shape[-1], weight, eps, shift=shift, **options)
    else:
        found = rapt.layer_norm(x, x.shape[-1], weight, bias, eps, **options)
    return (found, x) if options["residual"] is None else found


def _summed(
    x: Tensor, x1: Tensor | None, rowscale: Tensor | None, dropout_p: float
) -> tuple[Tensor, list[Tensor | None]]:
    """What is added to the residual, and what dropout kept of x and of x1."""
    masks: list[Tensor | None] = [None, None]
    if x1 is None and rowscale is None and not dropout_p:
        return x, masks
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be at least 0 and less than 1")
    terms = [x.float()]
    if x1 is not None:
        if x1.shape != x.shape:
            raise ValueError(f"x1 has shape {tuple(x1.shape)}, but must have x's, {tuple(x.shape)}")
        if rowscale is not None:
            raise ValueError("x1 and rowscale are both given, but only one of them may be")
        terms.append(x1.float())
    elif rowscale is not None:
        if rowscale.numel() != x.shape[:-1].numel():
            raise ValueError(
                f"rowscale has shape {tuple(rowscale.shape)}, but needs a value for each row of x: "
                f"{tuple(x.shape[:-1])}"
            )
        terms[0] = terms[0] * rowscale.reshape(*x.shape[:-1], 1)
    for index in range(len(terms) if dropout_p else 0):
        terms[index], masks[index] = torch.native_dropout(terms[index], dropout_p, True)
    return sum(terms[1:], terms[0]), masks


def _copy_into(name: str, destination: Tensor | None, result: Tensor) -> None:
    if destination is not None:
        if destination.numel() != result.numel():
            raise ValueError(
                f"{name} has shape {tuple(destination.shape)}, but must be {tuple(result.shape)}"
            )
        destination.detach().copy_(result.detach().reshape(destination.shape))


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """The norm of dropout(x * rowscale) + dropout(x1) + residual, over the last axis.

    Returns:
        That alone, or a tuple that goes on with: the norm under `weight1` and `bias1`, if there is
        a `weight1`; the sum, if `prenorm`; and the two masks of dropout, if they are asked for.
    """
    check_tensors((x, weight), ("x", "weight"))
    sum_dtype = torch.float32 if residual_in_fp32 else x.dtype
    sum_dtype = sum_dtype if residual is None else residual.dtype
    out_dtype = out_dtype or x.dtype if out is None else out.dtype
    x, masks = _summed(x, x1, rowscale, dropout_p)
    options = {"residual": residual, "out_dtype": None if out_dtype == x.dtype else out_dtype}

    def norm(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = weight.float() + 1 if zero_centered_weight else weight
        return _norm(x, weight, bias, eps, is_rms_norm, **options)

    y, total = norm(weight, bias)
    results: list[Tensor | None] = [y] if weight1 is None else [y, norm(weight1, bias1)[0]]
    _copy_into("out", out, y)
    _copy_into("residual_out", residual_out, total)
    if prenorm:
        results.append(total.to(sum_dtype))
    if return_dropout_mask:
        results += masks
    return y if len(results) == 1 else tuple(results)


def rms_norm_fn(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    """The arguments are those of `layer_norm_fn`, without `is_rms_norm`."""
    before = 10  # Of the positional options, as many come before that one.
    if len(args) > before:
        args = (*args[:before], True, *args[before:])
    else:
        kwargs["is_rms_norm"] = True
    return layer_norm_fn(x, weight, bias, *args, **kwargs)


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """`layer_norm_fn`, and then a linear layer in the type of x or that of autocast."""
    found = layer_norm_fn(
        *(x, norm_weight, norm_bias, residual),
        eps=eps,
        prenorm=prenorm,
        residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
        out_dtype=autocast_dtype(x),
    )
    y = found[0] if prenorm else found
    linear_bias = None if linear_bias is None else linear_bias.to(y.dtype)
    y = torch.nn.functional.linear(y, linear_weight.to(y.dtype), linear_bias)
    return (y, found[1]) if prenorm else y


class RMSNorm(torch.nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.bias: Tensor | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return rms_norm_fn(
            *(x, self.weight, self.bias, residual),
            eps=self.eps,
            dropout_p=self.drop.p if self.drop and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            zero_centered_weight=self.zero_centered_weight,
        )
