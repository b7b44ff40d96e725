"""The attention function that the layers of a model call."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

import rapt
from rapt._call import draw_dropout_key
from rapt._sdpa import with_rank, without_repeats
from rapt.integrations.transformers._latent import Latents, latents_of
from rapt.integrations.transformers._lazy import Lazy, as_tensor
from rapt.integrations.transformers._mask import LazyMask
from rapt.integrations.transformers._packing import packed_options, within_sequences
from rapt.integrations.transformers._pattern import Pattern
from rapt.integrations.transformers._sparse import choices_of, counted_mask

# Models hand all their keyword arguments down to `attend`. These have no bearing on attention.
IGNORED_ARGUMENTS = {
    # The mask and the rotation have taken these into account.
    *("position_ids", "position_embeddings", "cache_position", "use_cache", "seq_idx"),
    # Hints for FlashAttention.
    *("max_length_q", "max_length_k"),
    # What the model returns, and its loss.
    *("return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index", "return_loss"),
    # What tokenizers return.
    *("token_type_ids", "mm_token_type_ids", "special_tokens_mask", "offset_mapping", "length"),
    # The `generate` of a CTC model is one forward pass.
    *("max_new_tokens", "max_length", "do_sample", "num_beams"),
}
_MEDIA = ("pixel_", "image_", "video_", "audio_")  # Processors return more than models declare.

# `_loading` fills the next three, since `torch.compile` could not trace an inspection of the code.
# The layer classes whose `is_causal` is read by no implementation that their model supports. It
# may well be wrong, so only a mask makes them causal.
IS_CAUSAL_UNUSED: set[type] = set()
# The layer classes whose rows of padding sway a later layer's choice of keys. As under "eager", a
# row that sees no key gives the mean of all the values there.
AVERAGES_EMPTY_ROWS: set[type] = set()
# For each layer class: the inputs that the models around it declare, and the names in its own
# code, which includes its eager function.
LAYER_NAMES: dict[type, tuple[frozenset[str], frozenset[str]]] = {}


class _Request(threading.local):
    model = 0  # Its `id`, since `torch.compile` cannot compare modules.


# The running model that was asked for attention weights. Some never tell their layers.
weights_request = _Request()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor | Lazy,
    value: Tensor | Lazy,
    attention_mask: Tensor | Lazy | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    rapt_window: LazyMask | None = None,
    rapt_counts: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B, H, S, D) tensors. Gives (B, Sq, H, Dv), and the weights if they are asked for.

    A mask holds the whole pattern, as under "eager". `is_causal` and `sliding_window` describe it
    for a caller that has none. `rapt_window` and `rapt_counts` come from the hooks of `_sparse`.
    """
    refuse_unknown(module, others)
    output_attentions = output_attentions or weights_request.model != 0
    if s_aux is not None and sinks is not None:
        raise ValueError("s_aux and sinks are two names for one argument, but both were given")
    offsets = _offsets(cu_seq_lens_q, cu_seq_lens_k)

    # Learned queries are shared by the batch.
    shape = (max(query.shape[0], key.shape[0]), query.shape[2], key.shape[2])
    heads, has_mask = query.shape[1], attention_mask is not None
    averages = type(module) in AVERAGES_EMPTY_ROWS
    mask: Any = as_tensor(attention_mask) if averages and output_attentions else attention_mask
    if mask is None and rapt_counts is not None:
        mask = counted_mask(rapt_counts, shape, query.dtype)
    mask, choices = choices_of(module, mask, rapt_window, indices, block_indices, shape, query)
    if mask is None:
        declared = type(module) not in IS_CAUSAL_UNUSED and getattr(module, "is_causal", False)
        causal = declared if is_causal is None else is_causal
        # A bidirectional layer that is given no mask sees every key under "eager" and "sdpa".
        window = sliding_window if causal or offsets is not None else None
        pattern, bias = _implied_pattern(shape, query.device, causal, window), None
    else:
        pattern, bias = _read_mask(mask, shape, query)

    latents, lists = latents_of(key, value), None
    key_heads = key.shape[1] if latents is None else 1
    needs_dense = output_attentions or (averages and bias is not None)
    if choices and not needs_dense and choices[0].suit(heads, key_heads, shape[2]):
        lists = choices.pop(0)
    elif latents is not None and not latents.saves_work(shape[1]):
        latents = None
    for choice in choices:
        pattern, bias = _masked(pattern, bias, choice.dense(heads, shape[2]))
    biases = [with_rank(x, 4) for x in (position_bias, bias) if x is not None]

    if lists is not None:
        pattern = pattern if offsets is None else within_sequences(pattern, offsets, has_mask)
        options = lists.options(pattern, key_heads)
    elif offsets is None:
        options = pattern.options()
    else:
        needs_mask = bool(biases or output_attentions)  # Both are indexed by the batch's rows.
        options = packed_options(pattern, offsets, needs_mask, has_mask)
    packed = "cu_seqlens_q" in options
    sinks = sinks if s_aux is None else s_aux
    row_sinks, sinks = (sinks, None) if sinks is not None and sinks.ndim == 4 else (None, sinks)
    options = options | {
        "scale": scaling,
        "softcap": softcap or None,
        "sinks": sinks,
        "bias": biases if len(biases) == 2 else biases[0] if biases else None,
        "dropout_p": dropout if getattr(module, "training", True) else 0.0,
        "deterministic": deterministic or None,
    }
    if output_attentions and options["dropout_p"]:
        options["dropout_key"] = draw_dropout_key(query)
    q, k, v = _operands(query, key, value, latents, shape[0])
    if latents is not None and scaling is None:
        options["scale"] = query.shape[3] ** -0.5

    averages = averages and not packed and not pattern.is_only_a_band()
    needs_lse = row_sinks is not None or averages
    inputs: list[Any] = [x.flatten(0, 1) if packed else x for x in (q, k, v)]
    # Where the values are channels of the keys, the two share one gradient.
    values: Any = {"v": inputs[2]} if latents is None else {"value_dim": latents.rank}
    out = rapt.attention(inputs[0], inputs[1], return_lse=needs_lse, **values, **options)
    if needs_lse:
        out, lse = out
    weights = _weights(module, q, k, options) if output_attentions else None
    if row_sinks is not None:
        share = _share_of_keys(lse, row_sinks, shape[:2])
        out = (out * share).to(out.dtype)
        weights = None if weights is None else (weights * share.transpose(1, 2)).to(weights.dtype)
    if averages:
        mean = v.mean(1, keepdim=True).repeat_interleave(heads // v.shape[2], 2)
        out = torch.where(lse.mT.isneginf()[..., None], mean.to(out.dtype), out)
    out = out.unflatten(0, shape[:2]) if packed else out
    return out if latents is None else latents.outputs(out), weights


def _offsets(of_queries: Tensor | None, of_keys: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if of_queries is not None and of_keys is not None:
        return of_queries, of_keys
    if of_queries is not None or of_keys is not None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together, but only one was given")
    return None


def _masked(pattern: Pattern, bias: Tensor | None, shown: Tensor) -> tuple[Pattern, Tensor | None]:
    if bias is None:
        return pattern.restricted(shown), None
    # As under "eager", a row that sees nothing then takes the mean of all the values.
    return pattern, torch.where(shown, bias, torch.finfo(bias.dtype).min)


def _operands(
    query: Tensor, key: Any, value: Any, latents: Latents | None, batch: int
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as (B, S, H, D)."""

    def by_token(x: Tensor) -> Tensor:
        return (
            x.transpose(1, 2)
            if x.shape[0] == batch
            else x.transpose(1, 2).expand(batch, -1, -1, -1)
        )

    if latents is None:
        k = by_token(as_tensor(key))
        return by_token(query), k, k if value is key else by_token(as_tensor(value))
    k = by_token(latents.keys())
    return latents.queries(by_token(query)), k, k[..., : latents.rank]


def _weights(module: nn.Module, q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    # Granite's eager function applies its sinks to the output, by an LSE, and not to the weights.
    if type(module) in LAYER_NAMES and "logsumexp" in LAYER_NAMES[type(module)][1]:
        options = options | {"sinks": None}
    return rapt.attention_weights(q, k, **options)


def refuse_unknown(module: nn.Module, others: dict[str, Any]) -> None:
    for name, argument in others.items():
        if argument is not None and not _is_irrelevant(module, name):
            raise ValueError(
                f'{type(module).__name__} passed {name} to attn_implementation="rapt", which '
                'cannot apply it. Use attn_implementation="eager". If it has no bearing on '
                "attention, leave it out or add its name to "
                "rapt.integrations.transformers.IGNORED_ARGUMENTS"
            )


def _is_irrelevant(module: nn.Module, name: str) -> bool:
    """Whether `name` is always ignored, or is a model's input that this layer never mentions."""
    if name in IGNORED_ARGUMENTS:
        return True
    if type(module) not in LAYER_NAMES:
        return False
    model_inputs, own_names = LAYER_NAMES[type(module)]
    return (name in model_inputs or name.startswith(_MEDIA)) and name not in own_names


def _share_of_keys(lse: Tensor, sinks: Tensor, rows: tuple[int, int]) -> Tensor:
    """The factor on the output if a (B, H, Sq, 1) sink is one more logit in each row's softmax."""
    sinks = sinks.squeeze(3).mT.expand(*rows, -1).reshape(*lse.mT.shape[:-1], -1)
    return (lse.mT - sinks).sigmoid().unsqueeze(-1)


def _implied_pattern(
    shape: tuple[int, int, int], device: torch.device, causal: bool, window: int | None
) -> Pattern:
    """As under "sdpa", one query follows all the keys, and several start at the first key."""
    if not isinstance(window, int | None):
        raise ValueError(f"sliding_window must be a number of keys, but is {window!r}")
    _, queries, keys = shape
    reach = None if window is None else window - 1  # The window counts the query's own position.
    return Pattern(shape, device, reach, 0 if causal else reach, keys - 1 if queries == 1 else 0)


def _read_mask(
    mask: Tensor | Lazy, shape: tuple[int, int, int], q: Tensor
) -> tuple[Pattern, Tensor | None]:
    """The pattern that `mask` stands for, and the bias that it adds."""
    if isinstance(mask, LazyMask):
        pattern = mask.pattern
        if not mask.is_edited():
            if pattern.shape == shape:
                return pattern, None
            return Pattern(shape, q.device, visible=pattern.dense()), None
    mask = as_tensor(mask)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, but is of type {type(mask).__name__}")
    mask = without_repeats(with_rank(mask, 4))
    if mask.dtype == torch.bool:
        return Pattern(shape, q.device, visible=mask), None
    return Pattern(shape, q.device), mask if mask.is_floating_point() else mask.float()
