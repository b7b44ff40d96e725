"""The attention function of continuous batching, which transformers looks up as "paged|rapt"."""

from typing import Any

from torch import Tensor, nn

import rapt
from rapt.integrations.transformers._attend import refuse_unknown

# What continuous batching passes for other implementations, and for sampling.
_UNUSED = ("max_seqlen_q", "max_seqlen_k", "logits_indices", "logits_processor_args")


def attend_paged(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    deterministic: bool | None = None,
    cache: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes the new tokens of all requests, packed into (1, H, T, D). Gives (1, T, H, Dv)."""
    if cache is None:
        raise ValueError(
            'cache is missing, but attn_implementation="paged|rapt" is only for continuous '
            'batching. Use attn_implementation="rapt"'
        )
    offsets_q, offsets_k = others.pop("cu_seq_lens_q"), others.pop("cu_seq_lens_k")
    indices = {name: others.pop(name) for name in ("read_index", "write_index")}
    unknown = {name: x for name, x in others.items() if name not in _UNUSED}
    refuse_unknown(module, unknown | {"attention_mask": attention_mask})

    # Not every model tells its layers of their window. For the cache, 1 means that there is none.
    kept = cache.sliding_windows[module.layer_idx]
    window = sliding_window if kept == 1 else kept
    if isinstance(offsets_k, dict):
        offsets_k = offsets_k["full_attention" if kept == 1 else "sliding_attention"]
    k, v = cache.update(key_states=key, value_states=value, layer_idx=module.layer_idx, **indices)
    out = rapt.attention(
        query[0].transpose(0, 1),
        k,
        v,
        cu_seqlens_q=offsets_q,
        cu_seqlens_k=offsets_k,
        causal=True,
        window=(window - 1, None) if window else None,
        scale=scaling,
        softcap=softcap or None,
        sinks=s_aux,
        dropout_p=dropout if module.training else 0.0,
        deterministic=deterministic or None,
    )
    return out[None], None
