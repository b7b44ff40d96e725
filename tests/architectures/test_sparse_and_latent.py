"""The lists of sparse models and the shared head of latent ones reach `rapt.attention`.

The sweep compares their results with those of "eager" in many more uses.
"""

import contextlib
import copy
from unittest import mock

import pytest
import tiny_models
import torch
import transformers
import verdicts  # noqa: F401  It puts `support` on the path.
from support import assert_near

import rapt
import rapt.integrations.transformers

ROUNDINGS, LENGTH = 64, 20
LATENT = ["deepseek_v32", "glm_moe_dsa", "glm5_next_text", "hy_v4"]
SPARSE = [*LATENT, "deepseek_v4", "minimax_m3_vl_text"]


def pair(name, **settings):
    """A model without its head on Rapt, and the same under "eager"."""
    kind = tiny_models.model_classes(name)[0]
    config = tiny_models.tiny_config(name, kind)
    for setting, value in settings.items():
        setattr(config, setting, value)
    model = tiny_models.build(kind, config, "rapt").base_model
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    return model, eager


@contextlib.contextmanager
def recorded():
    """Yields a list of each call's keywords, with q and k among them."""
    calls, original = [], rapt.attention

    def attention(q, k, **options):
        calls.append(options | dict(q=q, k=k))
        return original(q, k, **options)

    with mock.patch.object(rapt, "attention", attention):
        yield calls


def padded():
    real = torch.arange(LENGTH) >= torch.tensor([[0], [7]])
    return torch.randint(3, 99, real.shape), real


def results(model, tokens, real, **options):
    out = model(tokens, real.long(), use_cache=False, **options).last_hidden_state[real]
    loss = (out * torch.arange(out.numel()).view(out.shape).sin()).sum()
    weights = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return out, torch.cat([x.flatten() for x in gradients])


@torch.no_grad()
def continued(model, tokens, real, first, second=LENGTH):
    """The results of the tokens from `first` to `second`, after a cache of those before."""
    past = model(tokens[:, :first], real[:, :first].long(), use_cache=True).past_key_values
    with recorded() as calls:
        out = model(tokens[:, first:second], real[:, :second].long(), past_key_values=past)
    return out.last_hidden_state, calls


def listed(calls):
    return [x for x in calls if "key_indices" in x]


@pytest.mark.parametrize("name", SPARSE)
def test_training_gives_rapt_the_lists_and_no_mask_of_the_scores(name):
    (model, eager), inputs = pair(name), padded()
    with recorded() as calls:
        actual = results(model, *inputs)
    assert_near(actual, results(eager, *inputs), ROUNDINGS)
    assert listed(calls)
    for call in calls:
        assert call["bias"] is None
        assert "mask" not in call or call["mask"].shape[-2] == 1
    for call in listed(calls):
        if name == "minimax_m3_vl_text":
            assert (call["key_indices"].shape[2:], call["index_block"]) == ((2, 2), 2)
        else:
            assert call["k"].shape[2] == 1
            assert "value_dim" in call or call["v"] is call["k"]


@pytest.mark.parametrize("name", SPARSE)
def test_so_does_decoding(name):
    (model, eager), inputs = pair(name), padded()
    out, calls = continued(model, *inputs, LENGTH - 1)
    assert_near(out, continued(eager, *inputs, LENGTH - 1)[0], ROUNDINGS)
    assert listed(calls)
    assert all(call["bias"] is None for call in calls)


def test_a_window_and_a_pool_share_one_list():
    kinds = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    model, eager = pair(
        "deepseek_v4",
        num_hidden_layers=3,
        layer_types=kinds,
        mlp_layer_types=["moe"] * 3,
        compress_rates=dict(zip(kinds[1:], (2, 6), strict=True)),
    )
    inputs = padded()
    with recorded() as calls:
        actual = results(model, *inputs)
    assert_near(actual, results(eager, *inputs), ROUNDINGS)
    assert calls[0]["window"] == (4, None)
    assert [x["key_indices"].shape[3] <= 5 + 4 for x in calls[1:]] == [True, True]
    assert all(x["sinks"] is not None for x in calls)
    for span in ((1, 2), (9, LENGTH), (LENGTH - 1, LENGTH)):
        real = inputs[1][:, slice(*span)]
        assert_near(*(continued(x, *inputs, *span)[0][real] for x in (model, eager)), ROUNDINGS)


@pytest.mark.parametrize("change", ["none", "a hook", "an adapter"])
def test_latent_decoding_reads_the_shared_head_unless_the_projection_must_run(change):
    models, inputs = pair("deepseek_v3"), padded()
    for layer in (x.self_attn for model in models for x in model.layers):
        if change == "a hook":
            layer.kv_b_proj.register_forward_hook(lambda module, args, out: 2 * out)
        elif change == "an adapter":
            layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj, torch.nn.Tanh())
    out, calls = continued(models[0], *inputs, LENGTH - 2)
    assert_near(out, continued(models[1], *inputs, LENGTH - 2)[0], ROUNDINGS)
    assert {("value_dim" in x, x["k"].shape[2]) for x in calls} == {
        (True, 1) if change == "none" else (False, 2)
    }
    with recorded() as calls:
        models[0](inputs[0])
    assert {x["k"].shape[2] for x in calls} == {2}  # For a whole prompt, narrow heads cost less.


def test_a_layer_that_expands_in_its_own_way_is_left_to_do_so():
    usual = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention

    class Unusual(usual):
        def expand_kv(self, latents, rotary):
            keys, values = super().expand_kv(latents, rotary)
            return keys, values.tanh()

    models, inputs = pair("deepseek_v3"), padded()
    for layer in (x.self_attn for model in models for x in model.layers):
        layer.__class__ = Unusual
    models[0].set_attn_implementation("rapt")
    assert_near(*(continued(x, *inputs, LENGTH - 1)[0] for x in models), ROUNDINGS)


@torch.no_grad()
def test_a_compiled_sparse_layer_has_no_graph_break():
    (model, eager), (tokens, real) = pair("deepseek_v32"), padded()
    torch.compiler.reset()
    model.layers[0].self_attn.compile(backend="eager", fullgraph=True)
    actual, expected = (x(tokens, real.long()).last_hidden_state[real] for x in (model, eager))
    assert_near(actual, expected, ROUNDINGS)
