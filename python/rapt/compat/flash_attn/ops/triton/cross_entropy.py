"""FlashAttention's cross-entropy, on `rapt.cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._call import check_tensors


def _check(logits: Tensor, labels: Tensor, lse: Tensor | None, process_group: Any) -> None:
    check_tensors((logits, labels, lse), ("logits", "labels", "precomputed_lse"), required=2)
    if logits.dim() != 2:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, but must be (rows, classes)")
    for name, x in (("labels", labels), ("precomputed_lse", lse)):
        if x is not None and x.shape != logits.shape[:1]:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be ({len(logits)},)")
    if process_group is not None and torch.distributed.get_world_size(process_group) > 1:
        raise NotImplementedError(
            "process_group divides the classes among several ranks, which Rapt's loss cannot do: "
            "use torch.distributed.tensor.parallel.loss_parallel"
        )


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the part of it that is lse_square_scale * LSE^2, which has no gradient.

    The logits are never overwritten, so `inplace_backward` saves no memory.
    """
    _check(logits, labels, precomputed_lse, process_group)
    if logit_scale != 1:
        logits = logits.float() * logit_scale
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": "none"}

    def at_labels() -> tuple[Tensor, Tensor]:
        counts = labels != ignore_index
        return logits.gather(1, labels.where(counts, 0).long()[:, None])[:, 0].float(), counts

    # The original too takes an LSE only for plain logits.
    if precomputed_lse is not None and logit_scale == 1 and not label_smoothing:
        given = precomputed_lse.detach().float()
        weights = (logits - given[:, None]).exp().sum(-1)
        lse = given + (weights - weights.detach())  # It has the gradient exp(logits - given).
        picked, counts = at_labels()
        z_losses = (lse_square_scale * lse.square()).where(counts, 0)
        return (lse - picked).where(counts, 0) + z_losses, z_losses.detach()

    losses = rapt.cross_entropy(
        logits, labels, label_smoothing=label_smoothing, z_loss=lse_square_scale, **options
    )
    if not lse_square_scale:
        return losses, torch.zeros_like(losses)
    with torch.no_grad():
        plain = rapt.cross_entropy(logits, labels, **options)
        picked, counts = at_labels()
        return losses, (lse_square_scale * (plain + picked).square()).where(counts, 0)
