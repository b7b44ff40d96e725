"""Tiny models of every architecture in transformers, made by shrinking its default config."""

import copy
import dataclasses
import importlib
import inspect
import re

import torch
import transformers
from tiny_overrides import MODELS, OVERRIDES, PARTS
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import configuration_auto, modeling_auto

WIDTH, HEADS, HEAD_SIZE, VOCABULARY, IMAGE = 32, 2, 16, 128, 32
MOST_PARAMETERS = 12_000_000

# The first pattern that matches the name of a positive integer gives its tiny value. Windows,
# chunks and selections are shorter than the inputs, so that they hide something.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group|(n|num)_shared_experts": 1,
    r"(.*_)?(num|n)_(.*_)?layers?|(en|de)coder_layers|depth": 2,
    r"(full_attention|attn_layer)_interval": 2,
    r"(.*_)?(key_value|kv)_heads": HEADS,
    r"(.*_)?(attention|num|n)_heads?(_.*)?": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_SIZE // 2,
    r"(.*_)?head_(dim|size)|d_kv|kv_channels|d_head": HEAD_SIZE,
    r"(.*_)?(experts_per_tok(en)?|top_k(_experts)?)|moe_topk|moe_k": 2,
    r"(.*_)?(num|n)_(.*_)?experts": 4,
    r"(.*_)?sliding_window(_size)?|attention_(chunk|window)_size|local_attention": 5,
    r"index_topk|keep_window_size": 4,
    r"index_block_size|index_topk_blocks": 2,
    r"(mamba_)?(chunk_size|d_state)|state_size|ssm_state_size": 8,
    r"(.*_)?(intermediate|ffn|ff|mlp|feedforward|inner)(_.*)?_(size|dim)(_mlp)?|d_?ff": 2 * WIDTH,
    r"dim_feedforward": 2 * WIDTH,
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|lora_rank)(_.*)?": WIDTH,
    r"d_model|n_embd|dim|projection_(dim|size)|lru_width|output_channels": WIDTH,
    r"(vision|projector)_(input|output)_dim|base_channels|upsample_groups|latent_size": WIDTH,
    r".*_out_channel": WIDTH,
    r"adapter_(in_dim|out_dim|input_size)|condition_dim|codebook_dim": WIDTH,
    r"vector_quantization_hidden_dimension|pooler_output_size": WIDTH,
    r"num_pos_feats": WIDTH // 2,
    r"num_filters": 2,
    r"codebook_size|num_embeddings|encoder_hash_byte_group_vocab": VOCABULARY,
    r"image_size": IMAGE,
    r"patch_size": 8,
    r"num_queries": 6,
    r"max_source_positions": 24,
}
# Some defaults are None, and the model cannot be built until a checkpoint's config sets them.
REQUIRED = r"head_dim|num_key_value_heads|vocab_size|moe_intermediate_size|.*experts.*|.*_group"
CAPS = r".*softcap.*"  # These bite only when they are small.
CHANNELS = r"(stage_.*|(en|de)coder_in|post_process)_channels|neck_hidden_sizes|.*_dims"
DEPTH = r".*layers?|depth"
LISTS_PER_LAYER = r".*(layers?_types|layers_block_type|block_types|_per_layer|no_rope_layers)"

_WHOLE_MODELS = ("SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")


def architectures():
    """Every model type, those of the parts of composite models included."""
    return sorted(configuration_auto.CONFIG_MAPPING_NAMES)


def model_classes(name):
    """The whole model, and its decoder-only form if that is another. None for a config alone."""
    if name in MODELS:
        return [getattr(transformers, MODELS[name])]
    config_class = configuration_auto.CONFIG_MAPPING[name]

    def lookup(task):
        found = getattr(modeling_auto, f"MODEL{task}_MAPPING_NAMES").get(name)
        found = found[0] if isinstance(found, tuple) else found
        return getattr(transformers, found, None) if found else None

    whole = next(filter(None, (lookup(f"_FOR_{task}") for task in _WHOLE_MODELS)), None)
    decoder = lookup("_FOR_CAUSAL_LM")
    if whole is None and (decoder is None or hasattr(config_class, "is_decoder")):
        whole = lookup("") or _defined_beside(config_class)
    if decoder is not None and whole is not None and config_class.sub_configs:
        decoder = None  # It is the whole model's text part.
    return [kind for kind in dict.fromkeys((whole, decoder)) if kind is not None]


def _defined_beside(config_class):
    try:
        module = importlib.import_module(
            config_class.__module__.replace(".configuration_", ".modeling_")
        )
    except ModuleNotFoundError:
        return None
    kinds = [x for x in vars(module).values() if isinstance(x, type) and "forward" in vars(x)]
    kinds = [x for x in kinds if issubclass(x, PreTrainedModel) and x.config_class is config_class]
    return min(kinds, key=lambda x: not x.__name__.endswith("Model"), default=None)


def _tiny_value(name, value, grouped):
    if re.fullmatch(CAPS, name) and isinstance(value, float):
        return 2.0
    if value is None and re.fullmatch(REQUIRED, name):
        return _tiny_value(name, 2**20, grouped) % 2**20 or None
    if type(value) is not int or value <= 0:
        return value
    if re.search(r"token_(id|index)$|^pad_index$", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 23
    size = next((x for pattern, x in SIZES.items() if re.fullmatch(pattern, name)), value)
    return min(value, 1 if grouped and name == "num_key_value_heads" else size)


def _shortened(kinds, count):
    """`count` layers, with as many different kinds among them as fit."""
    distinct = [x for index, x in enumerate(kinds) if x not in kinds[:index]]
    return (distinct + distinct[-1:] * count)[:count]


def _arguments(config, overrides):
    """The arguments that make a tiny version of `config`."""
    names = {x.name for x in dataclasses.fields(config)}
    names |= set(inspect.signature(type(config).__init__).parameters)
    values = {name: value for name, value in vars(config).items() if name in names}
    defaults = {x.name: x.default for x in dataclasses.fields(config)}
    heads = [values.get(name) for name in ("num_key_value_heads", "num_attention_heads")]
    grouped = all(type(x) is int for x in heads) and heads[0] < heads[1]
    depths = {x for name, x in values.items() if re.fullmatch(DEPTH, name) and type(x) is int}
    depth = overrides.get("num_hidden_layers", 2)

    tiny = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            inner = overrides.get(name, {})
            tiny[name] = _part(inner) if "model_type" in inner else shrunk(value, inner)
        elif isinstance(value, list | tuple) and name.endswith("token_id"):
            tiny[name] = [_tiny_value(name, x, grouped) for x in value]
        elif isinstance(value, list | tuple) and name == "depths":
            tiny[name] = [min(x, 2) for x in value]
        elif isinstance(value, list | tuple) and re.fullmatch(CHANNELS, name):
            tiny[name] = [min(x, WIDTH) for x in value]
        elif isinstance(value, list | tuple) and re.fullmatch(LISTS_PER_LAYER, name):
            tiny[name] = _shortened(value, depth) if len(value) in depths else value
        elif defaults.get(name, 0) is None and not re.search(f"size$|dim$|_id$|{REQUIRED}", name):
            continue  # The config derives it from the others.
        else:
            tiny[name] = copy.deepcopy(_tiny_value(name, value, grouped))
    if getattr(config, "_out_indices", None) and "depths" in values:
        tiny["out_indices"] = config._out_indices
    if "initializer_range" in tiny:
        tiny["initializer_range"] = 0.2
    if values.get("rope_parameters"):
        tiny["rope_parameters"] = _tiny_rotation(values["rope_parameters"], config)
    parts = {name for name, x in tiny.items() if isinstance(x, PreTrainedConfig)}
    others = {name: x for name, x in overrides.items() if name not in parts}
    return tiny | {name: _part(x) if _names_a_type(x) else x for name, x in others.items()}


def _names_a_type(override):
    return isinstance(override, dict) and "model_type" in override


def _part(override):
    settings = dict(override)
    return shrunk(configuration_auto.CONFIG_MAPPING[settings.pop("model_type")](), settings)


def _tiny_rotation(parameters, config):
    """Multimodal rotation divides a head's frequencies among three axes."""
    parameters = copy.deepcopy(parameters)
    ignored = getattr(config, "ignore_keys_at_rope_validation", None) or ()
    if "mrope_section" in parameters or "mrope_section" in ignored:
        parameters |= {"mrope_section": [2, 2, 4], "partial_rotary_factor": 1.0}
    return parameters


def shrunk(config, overrides):
    arguments = _arguments(config, OVERRIDES.get(config.model_type, {}) | overrides)
    try:
        return type(config)(**arguments)
    except TypeError:  # Some configs take their parts only as dictionaries.
        return type(config)(**_as_dictionaries(arguments))


def _as_dictionaries(arguments):
    return {name: x.to_dict() if hasattr(x, "to_dict") else x for name, x in arguments.items()}


def tiny_config(name, kind):
    config_class = configuration_auto.CONFIG_MAPPING[name]
    if name in PARTS:
        return config_class(**_as_dictionaries({key: _part(x) for key, x in PARTS[name].items()}))
    decodes = re.search("CausalLM|LMHead", kind.__name__)
    extra = {"is_decoder": True} if decodes and hasattr(config_class, "is_decoder") else {}
    config = shrunk(config_class(), extra)
    text = config.get_text_config()
    return text if isinstance(text, kind.config_class) and config.sub_configs else config


def build(kind, config, implementation):
    """A float32 model, with weights large enough for attention to show in its results."""
    total = 0

    def limit(module, name, weight):  # It stops a config that is still large before it is filled.
        nonlocal total
        total += weight.numel()
        if total > MOST_PARAMETERS:
            raise MemoryError(f"{type(module).__name__}.{name} {tuple(weight.shape)} is too much")

    torch.manual_seed(0)
    options = dict(attn_implementation=implementation, experts_implementation="eager")
    with torch.nn.modules.module.register_module_parameter_registration_hook(limit):
        model = kind._from_config(copy.deepcopy(config), dtype=torch.float32, **options)
    with torch.no_grad():
        for weight in model.parameters():
            # Gates, biases and sinks start at zero, and some configs have no `initializer_range`.
            if weight.is_floating_point() and weight.numel() and weight.std(correction=0) < 0.05:
                inputs = weight[0].numel() if weight.ndim > 1 else 1
                weight += torch.randn_like(weight) * min(0.2, 2 * inputs**-0.5)
    return model.eval()


def build_without_storage(name, kind, implementation):
    """The model at its default size, which is enough to learn whether it is refused."""
    config = configuration_auto.CONFIG_MAPPING[name]()
    with torch.device("meta"):
        return kind._from_config(config, attn_implementation=implementation)
