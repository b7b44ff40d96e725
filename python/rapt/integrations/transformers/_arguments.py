"""Tells the arguments that have no bearing on attention from those that Rapt cannot apply.

Models hand their keyword arguments down to the attention function, whatever they are for.
"""

from typing import Any

from torch import nn

from rapt.integrations.transformers._records import LAYER_NAMES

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


def _passes_through(module: nn.Module, name: str) -> bool:
    """Whether `name` is an input of the model that this layer never mentions."""
    if type(module) not in LAYER_NAMES:
        return False
    model_inputs, own_names = LAYER_NAMES[type(module)]
    return (name in model_inputs or name.startswith(_MEDIA)) and name not in own_names


def refuse_unknown(module: nn.Module, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if (
            value is not None
            and name not in IGNORED_ARGUMENTS
            and not _passes_through(module, name)
        ):
            raise ValueError(
                f'{type(module).__name__} passed {name} to attn_implementation="rapt", which '
                'cannot apply it. Use attn_implementation="eager". If it has no bearing on '
                "attention, leave it out or add its name to "
                "rapt.integrations.transformers.IGNORED_ARGUMENTS"
            )


def refuse_weights(module: nn.Module, requested: bool | None) -> None:
    if requested:
        raise ValueError(
            f"output_attentions=True asks {type(module).__name__} for attention weights, which "
            'attn_implementation="rapt" never forms. Use attn_implementation="eager"'
        )
