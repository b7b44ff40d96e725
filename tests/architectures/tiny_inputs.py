"""Inputs for a tiny model, guessed from the parameters of its `forward` and from its config."""

import contextlib
import inspect

import torch
from torch import ones, randn, tensor

BATCH, LENGTH, TARGET_LENGTH, WIDTH = 2, 12, 7, 32
GRID = 4  # An image is this many patches high and wide.


def _setting(config, *names, default=None):
    """The first of `names` that this config or one of its parts has."""
    configs = [config]
    for outer in configs:
        parts = (getattr(outer, name, None) for name in outer.sub_configs if "text" not in name)
        configs += filter(None, parts)
    found = (getattr(x, name, None) for name in names for x in configs)
    return next((x for x in found if x), default)


def _pair(size):
    return tuple(size)[-2:] if isinstance(size, list | tuple) else (size, size)


def tokens(*shape):
    return torch.randint(5, 60, shape)  # Special tokens lie below and above.


def _integers(*shape, value=1):
    return torch.full(shape, value)


def _states(length=LENGTH, width=WIDTH):
    return randn(BATCH, length, width)


def _images(config):
    size = _pair(_setting(config, "image_size", default=64))
    channels = _setting(config, "num_channels", "in_channels", default=3)
    frames = _setting(config, "num_frames", "frames_per_clip", default=2)
    for shape in ((channels,), (frames, channels), (1, channels)):
        yield randn(BATCH, *shape, *size)
    yield _states(GRID**2, 3 * _pair(_setting(config, "patch_size", default=8))[0] ** 2)


def _patches(config):
    """The patches of all images in one list."""
    size, count = _pair(_setting(config, "patch_size", default=8))[0], BATCH * GRID**2
    yield from (randn(count, 3 * frames * size * size) for frames in (2, 1))
    yield from (randn(count, 3, size, size), randn(1, count, 3, size, size))


def _spectrograms(config):
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    bins = _setting(config, *names, default=80)
    yield from (_states(48, bins), randn(BATCH, bins, 48), _states(48, 4 * bins))
    yield _states(48, _setting(config, "input_size", "input_dim", default=7 * bins))


def _waves(config):
    yield from (randn(BATCH, 4000), randn(BATCH, 1, 4000))


def _series(config):
    length = _setting(config, "context_length", default=64)
    yield from (
        _states(length, _setting(config, "num_input_channels", default=1)),
        randn(2, length),
    )


MEDIA = {
    "pixel_values": _images,
    "pixel_values_videos": _images,
    "input_features": _spectrograms,
    "input_values": _waves,
    "past_values": _series,
    "flattened_patches": lambda config: [_grid_and_states()],
}


def _grid_and_states():
    return torch.cat([_grid().float() + 1, _states(GRID**2, WIDTH)], 2)


def _grid():
    return torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID)).repeat(BATCH, 1, 1)


def _causal_mask():
    return torch.full((BATCH, 1, LENGTH, LENGTH), torch.finfo().min).triu(1)


# Inputs that a model needs if it takes them at all.
COMPANIONS = {
    "decoder_input_ids": lambda: tokens(BATCH, TARGET_LENGTH),
    "qformer_input_ids": lambda: tokens(BATCH, 3),
    "bbox": lambda: tokens(BATCH, LENGTH, 4).sort().values,
    "merge_sizes": lambda: _integers(BATCH),
    "pixel_position_ids": _grid,
    "image_position_ids": _grid,
    "spatial_shapes": lambda: _integers(BATCH, 2, value=GRID),
    "grid_thw": lambda: tensor([[1, GRID, GRID]] * BATCH),
    "image_grid_thw": lambda: tensor([[1, GRID, GRID]] * BATCH),
    "input_features_mask": lambda: _integers(BATCH, 48),
}


def _forecast(config):
    past = config.context_length + max(config.lags_sequence)
    return dict(
        past_values=randn(BATCH, past),
        past_time_features=_states(past, 0),
        past_observed_mask=ones(BATCH, past),
        future_values=randn(BATCH, 4),
        future_time_features=_states(4, 0),
    )


def _speech_by_lengths(config):
    frames = dict(input_features=randn(config.num_mel_bins, 96), feature_lens=tensor([48, 48]))
    return frames | dict(aftercnn_lens=tensor([24, 24]))


def _blt_part(config):
    positions = torch.arange(LENGTH)[None]
    inputs = dict(inputs_embeds=_states(), attention_mask=_causal_mask(), position_ids=positions)
    if config.model_type == "blt_global_transformer":
        return inputs
    return inputs | dict(patch_embeds=_states(3), num_patches=3, patch_ids=tokens(2, LENGTH) % 3)


def _tiles(config):
    return dict(
        pixel_values=randn(BATCH, 1, 4, 3, 32, 32),
        aspect_ratio_ids=_integers(BATCH, 1),
        aspect_ratio_mask=tensor([[[1, 1, 1, 1]], [[1, 1, 0, 0]]]),
    )


def _codebooks(config):
    return dict(input_ids=tokens(BATCH * 4, LENGTH))


# The inputs that cannot be guessed, by class. Those that it does not take are left out.
INPUTS = {
    "ASTModel": lambda c: dict(input_values=_states(c.max_length, c.num_mel_bins)),
    "Blip2QFormerModel": lambda c: dict(query_embeds=_states(), encoder_hidden_states=_states(5)),
    "BltGlobalTransformer BltLocalDecoder BltLocalEncoder": _blt_part,
    "DecisionTransformerModel": lambda c: dict(
        states=_states(width=c.state_dim),
        actions=_states(width=c.act_dim),
        returns_to_go=_states(width=1),
        timesteps=tokens(BATCH, LENGTH),
    ),
    "DiaForConditionalGeneration": lambda c: dict(
        input_ids=tokens(BATCH, LENGTH), decoder_input_ids=tokens(BATCH, TARGET_LENGTH, 9)
    ),
    "EfficientLoFTRModel LightGlueForKeypointMatching": lambda c: dict(
        pixel_values=torch.rand(BATCH, 2, 3, 64, 64)
    ),
    "Idefics2PerceiverResampler": lambda c: dict(
        context=_states(), attention_mask=_integers(BATCH, LENGTH)
    ),
    "IdeficsForVisionText2Text": lambda c: dict(
        input_ids=tokens(BATCH, LENGTH),
        pixel_values=randn(BATCH, 1, 3, 32, 32),
        image_attention_mask=_integers(BATCH, LENGTH, 1),
    ),
    "InformerModel TimeSeriesTransformerModel": _forecast,
    "Kosmos2ForConditionalGeneration": lambda c: dict(
        input_ids=tokens(BATCH, LENGTH),
        image_embeds=_states(2),
        image_embeds_position_mask=(torch.arange(LENGTH) // 2 == 3).repeat(BATCH, 1),
    ),
    "MllamaForConditionalGeneration": lambda c: dict(
        input_ids=tokens(BATCH, LENGTH),
        cross_attention_mask=(torch.arange(LENGTH) > 1).view(1, -1, 1, 1).repeat(BATCH, 1, 1, 4)
        * 1,
        **_tiles(c),
    ),
    "MiniCPMV4_6VisionModel MiniCPMV4_7VisionModel MiniCPMOcrVisionModel": lambda c: dict(
        pixel_values=randn(1, 3, 8, 8 * GRID**2), target_sizes=tensor([[GRID, GRID]])
    ),
    "MllamaVisionModel": _tiles,
    "MuseGlimmerAssistantModel": lambda c: dict(
        noise_embeds=_states(),
        context_hidden_states=_states(5, WIDTH * len(c.target_layer_ids)),
        position_ids=torch.arange(5 + LENGTH)[None],
        attention_mask=_integers(BATCH, 5 + LENGTH),
    ),
    "MusicgenModel MusicgenMelodyModel MusicgenForCausalLM MusicgenMelodyForCausalLM": _codebooks,
    "MusicgenForConditionalGeneration MusicgenMelodyForConditionalGeneration": lambda c: dict(
        input_ids=tokens(BATCH, LENGTH), decoder_input_ids=tokens(BATCH * 4, TARGET_LENGTH)
    ),
    "NeuCodecModel Xcodec2Model": lambda c: dict(
        input_values=randn(BATCH, 1, 320 * LENGTH), input_features=_states(width=160)
    ),
    "PPOCRV5MobileRecForTextRecognition": lambda c: dict(pixel_values=randn(BATCH, 3, 128, 128)),
    "Phi4MultimodalAudioModel": lambda c: dict(hidden_states=_states(48, c.input_size), mask=None),
    "Qwen2_5OmniAudioEncoder Qwen3OmniMoeAudioEncoder": _speech_by_lengths,
    "Qwen3ASREncoder": lambda c: dict(
        input_features=randn(BATCH, c.num_mel_bins, 2 * c.n_window),
        input_features_mask=_integers(BATCH, 2 * c.n_window),
    ),
    "Siglip2VisionModel Siglip2Model": lambda c: dict(
        input_ids=tokens(BATCH, LENGTH),
        pixel_values=_states(GRID**2, 3 * 8 * 8),
        pixel_attention_mask=padding("right", GRID**2),
        spatial_shapes=tensor([[4, 4], [1, 11]]),
    ),
    "T5Gemma2Decoder": lambda c: dict(
        input_ids=tokens(BATCH, LENGTH), encoder_hidden_states=_states(5)
    ),
    "VoxtralRealtimeForConditionalGeneration": lambda c: dict(
        input_ids=tokens(BATCH, LENGTH), input_features=randn(BATCH, 128, 8 * LENGTH)
    ),
    "PI0ForConditionalGeneration": lambda c: dict(
        state=randn(BATCH, c.max_state_dim),
        noise=_states(c.chunk_size, c.max_action_dim),
        timestep=torch.rand(BATCH),
        input_ids=tokens(BATCH, LENGTH),
        pixel_values=randn(BATCH, 1, 3, 32, 32),
        pixel_attention_mask=_integers(BATCH, 1).bool(),
    ),
    "Qwen2_5OmniToken2WavDiTModel": lambda c: dict(
        hidden_states=_states(48, c.mel_dim),
        condition_vector=_states(48, c.mel_dim),
        speaker_embedding=_states(48, c.enc_emb_dim),
        quantized_code=tokens(BATCH, 48 // c.repeats),
        time_step=torch.rand(()),
    ),
    "TimesFmModel": lambda c: dict(
        past_values=randn(BATCH, 128),
        past_values_padding=_integers(BATCH, 128, value=0),
        freq=_integers(BATCH, 1, value=0),
    ),
}
INPUTS = {name: make for names, make in INPUTS.items() for name in names.split()}


@torch.no_grad()
def _features_per_image(model, inputs):
    takes = inspect.signature(model.get_image_features).parameters
    media = {name: x.to(model.device) for name, x in inputs.items() if name in takes}
    features = model.get_image_features(**media).pooler_output
    return sum(x.numel() for x in features) // (BATCH * model.config.get_text_config().hidden_size)


def _with_placeholders(model, inputs):
    """Puts as many image tokens into the text as the model makes features of its images."""
    parameters = inspect.signature(model.forward).parameters
    count = getattr(model.config, "num_query_tokens", None) or _features_per_image(model, inputs)
    image = _integers(BATCH, count, value=model.config.image_token_id)
    ids = torch.cat([tokens(BATCH, 1), image, inputs["input_ids"]], 1)
    kinds = {"token_type_ids", "mm_token_type_ids"} & parameters.keys()
    is_image = (ids == model.config.image_token_id).long()
    return inputs | {"input_ids": ids} | dict.fromkeys(kinds, is_image)


def candidates(model):
    """Sets of inputs, the fullest first. The caller takes the first that the model accepts."""
    torch.manual_seed(0)
    config, parameters = model.config, inspect.signature(model.forward).parameters
    if type(model).__name__ in INPUTS:
        inputs = INPUTS[type(model).__name__](config)
        yield {name: x for name, x in inputs.items() if name in parameters}
        return

    first = next(iter(parameters))
    text = {"input_ids": tokens(BATCH, LENGTH)} if "input_ids" in parameters else {}
    if text and not model.can_generate():
        # CLIP and its kin pool at the end-of-text token, or at the largest.
        end = getattr(config.get_text_config(), "eos_token_id", None)
        text["input_ids"][:, -1] = end if isinstance(end, int) and end > 60 else 60
    companions = {name: make() for name, make in COMPANIONS.items() if name in parameters}
    needed = {name: x for name, x in companions.items() if name in ("decoder_input_ids", "bbox")}

    media = {name: make for name, make in MEDIA.items() if name in parameters}
    if "grid_thw" in parameters or "image_grid_thw" in parameters:
        media = {"pixel_values" if text else first: _patches}
    for name, make in media.items():
        for values in make(config):
            inputs = text | {name: values} | companions
            if text and name == "pixel_values" and model.can_generate():
                with contextlib.suppress(Exception):
                    inputs = _with_placeholders(model, inputs)
            yield inputs
    if text:
        yield text | needed
    yield {"inputs_embeds" if "inputs_embeds" in parameters else first: _states()} | needed


def padding(side, length):
    """An attention mask that hides part of the second row."""
    mask = _integers(BATCH, length)
    mask[1, length - length // 3 :] = 0
    return mask.flip(1) if side == "left" else mask
