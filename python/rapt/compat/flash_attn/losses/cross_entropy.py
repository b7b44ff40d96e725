"""FlashAttention's loss as a module."""

from typing import Any

import torch
from torch import Tensor

from rapt.compat.flash_attn.ops.triton.cross_entropy import cross_entropy_loss


class CrossEntropyLoss(torch.nn.Module):
    """With `return_z_loss` it gives both results of `cross_entropy_loss`, each reduced."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.lse_square_scale, self.return_z_loss = lse_square_scale, return_z_loss
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        results = cross_entropy_loss(
            *(input, target, precomputed_lse, self.label_smoothing, self.logit_scale),
            *(self.lse_square_scale, self.ignore_index, self.inplace_backward, self.process_group),
        )

        def reduced(losses: Tensor) -> Tensor:
            if self.reduction == "mean":
                return losses.sum() / (target != self.ignore_index).sum()
            return losses.sum() if self.reduction == "sum" else losses

        return tuple(map(reduced, results)) if self.return_z_loss else reduced(results[0])
