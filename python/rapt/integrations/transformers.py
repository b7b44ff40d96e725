"""Importing this module makes `attn_implementation="rapt"` available in transformers 5.

Masks stay what they are under "sdpa": None, or boolean (B, 1, Sq, Sk) tensors, which some models
slice or combine with their own. Rapt packs each one once for all layers and skips its empty tiles.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

import rapt
from rapt._sdpa import without_repeats


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **options: Any,
) -> Tensor | None:
    """The mask of one forward pass, or None if each layer's `is_causal` says it all."""
    everywhere = mask_function is masking_utils.bidirectional_mask_function
    if attention_mask is None:
        # Transformers knows these two cases too, but not while it is being compiled.
        causal = mask_function is masking_utils.causal_mask_function and allow_is_causal_skip
        if (everywhere and allow_is_bidirectional_skip) or (causal and q_length == kv_length):
            return None

    # An inference tensor would not count the changes that `_prepared` looks for.
    compiling = torch.compiler.is_compiling()
    with contextlib.nullcontext() if compiling else torch.inference_mode(False):
        mask = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=1 if everywhere else q_length,  # Then all rows are the same.
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=allow_is_causal_skip and not everywhere,
            allow_is_bidirectional_skip=allow_is_bidirectional_skip,
            **options,
        )
        if mask is None:
            return None
        mask = mask.expand(-1, -1, q_length, -1)
    if not compiling:
        mask._rapt_packed = (mask._version, rapt.pack_mask(without_repeats(mask)))
    return mask


def _prepared(mask: Tensor) -> rapt.PackedMask:
    if not torch.compiler.is_compiling() and hasattr(mask, "_rapt_packed"):
        version, packed = mask._rapt_packed
        if version == mask._version:
            return packed
    # The compiler merges these identical calls, one from each layer.
    return rapt.pack_mask(without_repeats(mask))


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, S, D) tensors and gives (B, Sq, H, Dv), with no attention weights."""
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    batch, _, rows, _ = query.shape
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap or None,
        "sinks": s_aux,
        "dropout_p": dropout,
    }
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    if cu_seq_lens_q is not None and cu_seq_lens_k is not None and position_bias is None:
        # As for FlashAttention, the offsets and the window replace the mask. The window counts the
        # query's own position.
        out = rapt.attention(
            *(x.flatten(0, 1) for x in (q, k, v)),
            cu_seqlens_q=cu_seq_lens_q.to(q.device),
            cu_seqlens_k=cu_seq_lens_k.to(q.device),
            causal=causal,
            window=None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
            **options,
        )
        return out.unflatten(0, (batch, rows)), None

    biases = [] if position_bias is None else [position_bias]
    if attention_mask is None:
        # Without a mask, either one query follows all the keys or the cache was empty. A static
        # cache passes its whole buffer, so that second case aligns the first query and key.
        options |= {"causal": causal and bool(rows > 1), "q_offset": 0}
    elif attention_mask.dtype == torch.bool:
        options["mask"] = _prepared(attention_mask)
    else:
        biases.append(without_repeats(attention_mask))
    if biases:
        options["bias"] = biases[0] if len(biases) == 1 else biases
    return rapt.attention(q, k, v, **options), None


AttentionInterface.register("rapt", attend)
AttentionMaskInterface.register("rapt", make_mask)
