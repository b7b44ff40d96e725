"""FlashAttention's older interface to the RMS norm."""

from typing import Any

import torch
from torch import Tensor

from rapt.compat.flash_attn.ops.triton.layer_norm import rms_norm_fn


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Any:
    return rms_norm_fn(x, weight, None, eps=epsilon)


def dropout_add_rms_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """The norm of dropout(x0 * rowscale * layerscale) + residual, then the sum and the mask."""
    found = rms_norm_fn(
        *(x0 if layerscale is None else x0.float() * layerscale, weight, bias, residual),
        eps=epsilon,
        dropout_p=dropout_p,
        rowscale=rowscale,
        prenorm=True,
        residual_in_fp32=residual_in_fp32,
        return_dropout_mask=True,
        out_dtype=x0.dtype,
    )
    results = [found[0]]
    if prenorm:
        results.append(
            found[1].to(x0.dtype) if residual is None and not residual_in_fp32 else found[1]
        )
    if return_dropout_mask:
        kept = torch.ones_like(x0, dtype=torch.bool) if found[2] is None else found[2]
        results.append(kept.to(torch.uint8))
    return results[0] if len(results) == 1 else tuple(results)


class RMSNorm(torch.nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.bias = eps, None
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Any:
        return rms_norm(x, self.weight, self.eps)


class DropoutAddRMSNorm(RMSNorm):
    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device, dtype)
        self.prenorm, self.p, self.residual_in_fp32 = prenorm, p, residual_in_fp32

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        return dropout_add_rms_norm(
            *(x0, residual, self.weight, None, self.p if self.training else 0.0, self.eps),
            prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
        )
