"""Which models attn_implementation="rapt" accepts, when they are loaded or switched."""

import ast
import pickle
import re

import pytest
import torch
import transformers
from small_models import DECODER, ROUNDINGS, SMALL, pair
from support import assert_near, counting_calls
from transformers import AutoModel, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import eager_attention_forward

from rapt.integrations.transformers import _mask

CPU, TOKENS = torch.device("cpu"), torch.arange(3, 11)[None]
BLOOM = dict(model_type="bloom", hidden_size=128, n_head=2, n_layer=1, vocab_size=99)
VISION = SMALL | dict(model_type="clip_vision_model", image_size=16, patch_size=8)


def llava_with_bloom():
    return transformers.LlavaConfig(vision_config=dict(VISION), text_config=dict(BLOOM))


def implementations(model):
    return [x.config._attn_implementation for x in model.modules() if hasattr(x, "config")]


def test_a_checkpoint_is_refused_with_advice(tmp_path):
    AutoModel.from_config(transformers.AutoConfig.for_model(**BLOOM)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r'BloomModel cannot run.*Use attn_implementation="eager"'):
        AutoModel.from_pretrained(tmp_path, attn_implementation="rapt")


def test_the_advice_for_a_composite_model_works():
    with pytest.raises(ValueError, match="BloomModel, a part of LlavaModel") as refusal:
        AutoModel.from_config(llava_with_bloom(), attn_implementation="rapt")
    advice = ast.literal_eval(re.search(r"\{.*\}", str(refusal.value))[0])
    model = AutoModel.from_config(llava_with_bloom(), attn_implementation=advice)
    assert model.vision_tower.config._attn_implementation == "rapt"
    assert model.language_model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("config", "request_"),
    [
        (lambda: transformers.AutoConfig.for_model(**BLOOM), "rapt"),
        (lambda: transformers.MambaConfig(**SMALL, vocab_size=99), "rapt"),
        (llava_with_bloom, "rapt"),
        (llava_with_bloom, {"text_config": "rapt"}),
    ],
)
def test_a_refused_switch_changes_nothing(config, request_):
    model = AutoModel.from_config(config(), attn_implementation="eager")
    with pytest.raises(ValueError, match="Use attn_implementation="):
        model.set_attn_implementation(request_)
    assert set(implementations(model)) == {"eager"}


def test_a_switch_reaches_private_copies_of_the_config():
    model = pair("t5", CPU)[1]
    for name in ("rapt", "eager"):
        model.set_attn_implementation(name)
        with counting_calls() as calls:
            model(TOKENS, decoder_input_ids=TOKENS)
        assert len(calls) == (6 if name == "rapt" else 0)


class CustomConfig(transformers.LlamaConfig):
    model_type = "custom"


class OwnAttention(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, **options):
        return hidden_states, None


class EditingAttention(modeling_llama.LlamaAttention):
    """It hides the second key, but only if its mask is a tensor."""

    def forward(self, attention_mask, **options):
        if isinstance(attention_mask, torch.Tensor):
            attention_mask = attention_mask.index_fill(3, torch.tensor(1), -torch.inf)
        return super().forward(attention_mask=attention_mask, **options)


class PassingAttention(modeling_llama.LlamaAttention):
    """It gives the attention function one of the model's inputs."""

    def forward(self, hidden_states, **options):
        x = hidden_states.unflatten(2, (2, 64)).transpose(1, 2)
        function = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        return function(self, x, x, x, None, input_ids=TOKENS)[0].flatten(2), None


class MislabelledAttention(torch.nn.Module):
    """It calls itself causal, which its eager function never looks at."""

    is_causal, num_key_value_groups = True, 1

    def __init__(self, config, index):
        super().__init__()
        self.config = config

    def forward(self, hidden_states, **options):
        x, name = hidden_states[:, None], self.config._attn_implementation
        function = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
        return function(self, x, x, x, None, scaling=1.0)


class MaskDroppingAttention(MislabelledAttention):
    def forward(self, hidden_states, attention_mask, block_indices=None, **options):
        if block_indices is not None:
            attention_mask = None
        return super().forward(hidden_states, attention_mask=attention_mask)


class CustomModel(transformers.PreTrainedModel):
    config_class = CustomConfig

    def __init__(self, config, layer):
        super().__init__(config)
        self.embedding = torch.nn.Embedding(99, 128)
        self.attention = layer(config, 0)
        self.post_init()

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        mask = masking_utils.create_causal_mask(self.config, x, None, None)
        unrotated = (torch.ones(1, 1, 64), torch.zeros(1, 1, 64))
        options = dict(attention_mask=mask, position_embeddings=unrotated)
        return self.attention(hidden_states=x, **options)[0]


def custom(layer, implementation="rapt"):
    torch.manual_seed(0)
    return CustomModel(CustomConfig(**DECODER, attn_implementation=implementation), layer)


@pytest.mark.parametrize("layer", [OwnAttention, MaskDroppingAttention])
def test_a_custom_layer_is_judged_by_its_code_and_not_by_its_base(layer):
    with pytest.raises(ValueError, match="CustomModel cannot run"):
        custom(layer)


def test_is_causal_counts_for_nothing_in_a_model_that_supports_only_eager():
    assert_near(*(custom(MislabelledAttention, name)(TOKENS) for name in ("rapt", "eager")))


def test_a_custom_layer_that_wants_a_tensor_gets_one_in_any_process():
    saved = pickle.dumps(custom(EditingAttention))
    _mask.NEEDS_TENSORS.remove(CustomConfig)
    with counting_calls() as calls:
        actual = pickle.loads(saved)(TOKENS)
    assert calls
    assert_near(actual, custom(EditingAttention, "eager")(TOKENS), ROUNDINGS)


def test_an_input_that_a_custom_layer_passes_by_name_raises():
    with pytest.raises(ValueError, match="PassingAttention passed input_ids"):
        custom(PassingAttention)(TOKENS)
