"""The names of `apex.contrib.fmha`, and of its extension.

The longest length is not needed, and rows that no sequence owns are always zero, so `max_s` and
`zero_tensors` change nothing.
"""

from typing import Any

import torch
from torch import Tensor

from rapt._attention import attention
from rapt._call import draw_dropout_key


def _attend(qkv: Tensor, cu_seqlens: Tensor, p: float, key: Tensor | None = None) -> Tensor:
    if qkv.dim() != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv has shape {tuple(qkv.shape)}, but must be (tokens, 3, heads, size)")
    q, k, v = qkv.unbind(1)
    with torch.autocast(qkv.device.type, enabled=False):
        return attention(
            q, k, v, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, dropout_p=p, dropout_key=key
        )


class FMHAFun:
    @staticmethod
    def apply(
        qkv: Tensor,
        cu_seqlens: Tensor,
        p_dropout: float,
        max_s: int,
        is_training: bool,
        zero_tensors: bool,
    ) -> Tensor:
        return _attend(qkv, cu_seqlens, p_dropout if is_training else 0.0)


class FMHA(torch.nn.Module):
    """Self-attention over packed sequences. `is_training`, not the module's mode, sets dropout."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.p_dropout = config.attention_probs_dropout_prob
        self.h = config.num_attention_heads
        self.hidden_size = config.hidden_size
        self.d, rest = divmod(self.hidden_size, self.h)
        if rest:
            raise ValueError(
                f"hidden_size is {self.hidden_size}, "
                f"but must be a multiple of num_attention_heads, {self.h}"
            )

    def forward(
        self,
        qkv: Tensor,
        cu_seqlens: Tensor,
        max_s: int,
        is_training: bool = True,
        zero_tensors: bool = False,
    ) -> Tensor:
        qkv = qkv.reshape(-1, 3, self.h, self.d)
        context = FMHAFun.apply(qkv, cu_seqlens, self.p_dropout, max_s, is_training, zero_tensors)
        return context.view(-1, self.hidden_size)


def fwd(
    qkv: Tensor,
    cu_seqlens: Tensor,
    p_dropout: float,
    max_seq_len: int,
    is_training: bool,
    is_nl: bool,
    zero_tensors: bool,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """The context, and in place of apex's probabilities the dropout key, or an empty tensor."""
    if not (is_training and p_dropout):
        return _attend(qkv.detach(), cu_seqlens, 0.0), qkv.new_empty(0, dtype=torch.int64)
    key = draw_dropout_key(qkv, generator)
    return _attend(qkv.detach(), cu_seqlens, p_dropout, key), key


def bwd(
    dout: Tensor,
    qkv: Tensor,
    saved: Tensor,
    cu_seqlens: Tensor,
    p_dropout: float,
    max_seq_len: int,
    zero_tensors: bool,
) -> tuple[Tensor, Tensor]:
    """Runs forward again. The second result, apex's gradient of the probabilities, is empty."""
    qkv = qkv.detach().requires_grad_()
    p, key = (p_dropout, saved) if saved.numel() else (0.0, None)
    with torch.enable_grad():
        context = _attend(qkv, cu_seqlens, p, key)
    (dqkv,) = torch.autograd.grad(context, qkv, dout.view_as(context))
    return dqkv, dqkv.new_empty(0)


def bwd_nl(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`bwd`, with an empty tensor in place of apex's partial gradients as well."""
    dqkv, empty = bwd(*arguments)
    return dqkv, empty, empty
