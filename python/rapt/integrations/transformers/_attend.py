"""The attention function that the layers of a model call."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

import rapt
from rapt._call import draw_dropout_key
from rapt._sdpa import with_rank, without_repeats
from rapt.integrations.transformers._mask import LazyMask
from rapt.integrations.transformers._packing import packed_options
from rapt.integrations.transformers._pattern import Pattern, both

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

# `_loading` fills the next two, since `torch.compile` could not trace an inspection of the code.
# The layer classes whose `is_causal` is read by no implementation that their model supports. It
# may well be wrong, so only a mask makes them causal.
IS_CAUSAL_UNUSED: set[type] = set()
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
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None,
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
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B, H, S, D) tensors. Gives (B, Sq, H, Dv), and the weights if they are asked for.

    A mask holds the whole pattern, as under "eager". `is_causal` and `sliding_window` describe it
    for a caller that has none.
    """
    refuse_unknown(module, others)
    output_attentions = output_attentions or weights_request.model != 0
    if s_aux is not None and sinks is not None:
        raise ValueError("s_aux and sinks are two names for one argument, but both were given")
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together, but only one was given")

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:  # Learned queries are shared by the batch.
        batch = max(q.shape[0], k.shape[0])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    shape = (q.shape[0], q.shape[1], k.shape[1])

    selected = None if indices is None else _selection("indices", indices, 1, q, k)
    if block_indices is not None:
        blocks = _selection("block_indices", block_indices, _block_size(module), q, k)
        selected = both(selected, blocks)

    biases = [] if position_bias is None else [with_rank(position_bias, 4)]
    if attention_mask is None:
        declared = type(module) not in IS_CAUSAL_UNUSED and getattr(module, "is_causal", False)
        causal = declared if is_causal is None else is_causal
        # A bidirectional layer that is given no mask sees every key under "eager" and "sdpa".
        window = sliding_window if causal or cu_seq_lens_q is not None else None
        pattern = _implied_pattern(shape, q.device, causal, window)
    else:
        pattern, bias = _read_mask(attention_mask, shape, q)
        if bias is not None and selected is not None:
            # As under "eager", a row that sees nothing then takes the mean of all the values.
            bias, selected = torch.where(selected, bias, torch.finfo(bias.dtype).min), None
        biases += [] if bias is None else [bias]
    if selected is not None:
        pattern = pattern.restricted(selected)

    if cu_seq_lens_q is None or cu_seq_lens_k is None:
        options = pattern.options()
    else:
        offsets = (cu_seq_lens_q, cu_seq_lens_k)
        needs_mask = bool(biases or output_attentions)  # Both are indexed by the batch's rows.
        options = packed_options(pattern, offsets, needs_mask, attention_mask is not None)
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
        options["dropout_key"] = draw_dropout_key(q)
    inputs = (x.flatten(0, 1) if packed else x for x in (q, k, v))
    out = rapt.attention(*inputs, return_lse=row_sinks is not None, **options)
    weights = _weights(module, q, k, options) if output_attentions else None
    if row_sinks is not None:
        out, lse = out
        share = _share_of_keys(lse, row_sinks, shape[:2])
        out = (out * share).to(out.dtype)
        weights = None if weights is None else (weights * share.transpose(1, 2)).to(weights.dtype)
    return out.unflatten(0, shape[:2]) if packed else out, weights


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
    mask: Tensor | LazyMask, shape: tuple[int, int, int], q: Tensor
) -> tuple[Pattern, Tensor | None]:
    """The pattern that `mask` stands for, and the bias that it adds."""
    if isinstance(mask, LazyMask):
        pattern = mask.pattern
        if not mask.is_edited():
            if pattern.shape == shape:
                return pattern, None
            return Pattern(shape, q.device, visible=pattern.dense()), None
        mask = mask.tensor()
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, but is of type {type(mask).__name__}")
    mask = without_repeats(with_rank(mask, 4))
    if mask.dtype == torch.bool:
        return Pattern(shape, q.device, visible=mask), None
    return Pattern(shape, q.device), mask if mask.is_floating_point() else mask.float()


def _block_size(module: nn.Module) -> int:
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if not isinstance(size, int):
        raise ValueError(
            f"{type(module).__name__} passed block_indices, but has no indexer.block_size to say "
            'how many keys a block holds. Use attn_implementation="eager"'
        )
    return size


def _selection(name: str, indices: Tensor, block: int, q: Tensor, k: Tensor) -> Tensor:
    """The mask under which a query sees the blocks of keys in its list. Negative entries pad it."""
    (_, queries, heads, _), keys = q.shape, k.shape[1]
    lists = indices[:, None] if indices.ndim == 3 else indices
    if lists.ndim != 4 or lists.shape[2] != queries or heads % lists.shape[1]:
        raise ValueError(
            f"{name} has shape {tuple(indices.shape)}, but must be (batch, {queries} queries, n) "
            f"or (batch, a divisor of {heads} heads, {queries} queries, n)"
        )
    blocks = -(-keys // block)
    chosen = lists.new_zeros((*lists.shape[:3], blocks + 1), dtype=torch.bool)
    chosen = chosen.scatter(3, lists.long().masked_fill(lists < 0, blocks), True)
    chosen = (chosen if block == 1 else chosen.repeat_interleave(block, 3))[..., :keys]
    groups = lists.shape[1]
    return chosen if groups == 1 else chosen.repeat_interleave(heads // groups, 1)
