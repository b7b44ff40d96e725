"""`rapt.fuse` on models of transformers."""

import copy
import pickle

import pytest
import torch
import transformers
from small_models import DECODER, MODELS, ROUNDINGS, check_generation, padded_batch
from support import assert_near, dtype_for
from torch.utils.flop_counter import FlopCounterMode

import rapt

ALL = {"attention", "norm", "rotary", "cross_entropy"}
# With the operations that each must then run.
CASES = {
    "llama": (*MODELS["llama"], ALL),
    "gemma2": (MODELS["gemma2"][0], MODELS["gemma2"][1] | dict(final_logit_softcapping=1.0), ALL),
    "cohere": ("CohereForCausalLM", DECODER | dict(eos_token_id=1, logit_scale=3.0), ALL),
    "gpt_neox": ("GPTNeoXForCausalLM", DECODER, ALL - {"norm"}),
    "bert": (*MODELS["bert"], {"attention", "cross_entropy"}),
    "t5": (MODELS["t5"][0], MODELS["t5"][1] | dict(decoder_start_token_id=0), ALL - {"rotary"}),
}


def build(name, device="cpu"):
    kind = getattr(transformers, CASES[name][0])
    torch.manual_seed(0)
    model = kind._from_config(kind.config_class(**CASES[name][1]), attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    return model.to(device).eval()


def fused(model):
    model = copy.deepcopy(model)
    rapt.fuse(model)
    return model


def batch(device="cpu"):
    inputs = padded_batch("right", device)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, torch.cat([x.grad.flatten() for x in model.parameters()])


def operations(action, *arguments):
    before = rapt.report()
    result = action(*arguments)
    names = (name for name, _ in (rapt.report() - before).calls)
    return result, {x.removesuffix("_forward") for x in names if x.endswith("_forward")}


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_gradients_stay(name, device):
    model, inputs = build(name, device).to(dtype_for(device)), batch(device)
    (loss, gradients), ran = operations(step, fused(model), inputs)
    assert ran == CASES[name][2]
    assert_near((loss.to(gradients.dtype), gradients), step(model.float(), inputs), ROUNDINGS)


@pytest.mark.parametrize("name", ["llama", "cohere", "bert", "t5"])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_every_module_keeps_its_result_type(name, dtype, autocast, device):
    def types(model):
        found = {}
        for key, module in model.named_modules():
            if not key.endswith(("attention", "Attention", "attn", "self", "o_proj")):
                module.register_forward_hook(
                    lambda _, __, y, key=key: found.update({key: getattr(y, "dtype", None)})
                )
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast), torch.no_grad():
            output = model(**batch(device))
        cache = output.get("past_key_values") if name != "t5" else None
        return found, output.loss.dtype, cache and cache.layers[0].keys.dtype

    model = build(name, device).to(dtype)
    ours = fused(model)
    assert types(ours) == types(model)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(cache, device):
    model = build("llama", device).to(dtype_for(device))
    models = fused(model), model.float()
    assert "rotary" in operations(check_generation, models, cache, True)[1]


@pytest.mark.parametrize("shifted", [False, True])
def test_the_loss_takes_the_arguments_of_the_trainer(shifted):
    model, inputs = build("llama"), batch() | {"num_items_in_batch": torch.tensor(7)}
    inputs |= {"shift_labels": inputs["labels"].flip(1)} if shifted else {}
    actual, ran = operations(step, fused(model), inputs)
    assert "cross_entropy" in ran
    assert_near(actual, step(model, inputs), ROUNDINGS)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_loss_keeps_no_copy_of_the_logits(name):
    model, saved = fused(build(name).bfloat16()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        logits = model(**batch()).logits
    assert {x.data_ptr() for x in saved if x.numel() == logits.numel()} == {logits.data_ptr()}


def test_no_other_model_changes():
    model = build("llama")
    twin = type(model)(model.config)
    config, names = twin.config.to_dict(), list(model.state_dict())
    parameters = list(model.parameters())
    swaps = rapt.fuse(model)
    assert operations(step, twin, batch())[1] == set()
    assert twin.config.to_dict() == config
    assert list(model.state_dict()) == names
    assert all(x is y for x, y in zip(model.parameters(), parameters, strict=True))
    assert model.config is model.model.layers[0].self_attn.config
    assert rapt.fuse(model) == swaps
    assert operations(step, model, batch())[1] == ALL


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_fused_and_has_its_own_weights(name, clone):
    model, inputs = fused(build(name)), batch()
    twin, expected = clone(model), step(model, inputs)
    for weight in model.parameters():
        weight.detach().zero_()
    actual, ran = operations(step, twin, inputs)
    assert ran == CASES[name][2]
    assert all(map(torch.equal, actual, expected))


def test_a_saved_model_is_an_ordinary_one(tmp_path):
    model = build("t5")
    for folder, x in (("stock", model), ("fused", fused(model))):
        x.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_from_the_first_call(reentrant):
    model, inputs = build("llama").train(), batch()
    ours = fused(model)
    ours.model.layers[0].input_layernorm.variance_epsilon = 0.5 + reentrant / 4  # A new probe.
    model.model.layers[0].input_layernorm.variance_epsilon = 0.5 + reentrant / 4
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with FlopCounterMode(display=False):
        loss = ours(**inputs, use_cache=False).loss
    loss.backward()
    gradients = torch.cat([x.grad.flatten() for x in ours.parameters()])
    assert_near((loss, gradients), step(model, inputs), ROUNDINGS)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_compiler_gets_the_graph_that_it_gets_with_attention_alone(name):
    def graph(model):
        found = []

        def backend(module, _):
            found.append([str(x.target) for x in module.graph.nodes if x.op.startswith("call")])
            return module

        torch.compile(model, backend=backend, fullgraph=True)(**batch())
        torch.compiler.reset()
        return found

    model = build(name)
    ours = fused(model)
    model.set_attn_implementation("rapt")
    assert graph(ours) == graph(model)


def test_layers_that_were_on_rapt_still_ignore_the_inputs_of_their_model():
    class Attention(transformers.models.llama.modeling_llama.LlamaAttention):
        pass

    class Model(transformers.LlamaForCausalLM):
        def forward(self, topic=None, **inputs):
            return super().forward(**inputs, topic=topic)

    model = Model(build("llama").config)
    model.model.layers[0].self_attn.__class__ = Attention
    model.set_attn_implementation("rapt")
    parts = torch.nn.ModuleList([model.model.layers[0], model.model.rotary_emb])
    assert ("rotation", "0.self_attn") in rapt.fuse(parts).swapped
    model(**batch(), topic=1)


def test_it_says_what_it_left():
    model = build("llama")
    model.config.output_attentions = True
    model.loss_function = lambda logits, **_: logits.sum()
    norm = model.model.norm
    norm.forward = norm.forward  # As accelerate's hooks do.
    swaps = rapt.fuse(model)
    assert swaps.left.keys() == {("attention", ""), ("loss", ""), ("norm", "model.norm")}
    assert swaps.swapped["rotation", "model.layers.1.self_attn"] == "LlamaAttention"
    assert "4  norm       LlamaRMSNorm" in str(swaps)
    assert "asks for the attention weights" in str(swaps)
    assert operations(step, model, batch())[1] == {"norm", "rotary"}


def test_a_model_with_its_own_attention_keeps_it():
    config = transformers.BloomConfig(vocab_size=99, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.BloomForCausalLM(config)
    assert "attention code of its own" in rapt.fuse(model).left["attention", ""]
    assert model.config is config
    assert operations(step, model, batch())[1] == {"cross_entropy"}


def test_later_patches_of_the_library_take_effect(monkeypatch):
    model, inputs = build("llama"), batch()
    ours, library = fused(model), transformers.models.llama.modeling_llama
    monkeypatch.setattr(library, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    monkeypatch.setattr(library.LlamaRMSNorm, "forward", lambda self, x: x * self.weight)
    assert_near(step(ours, inputs), step(model, inputs), ROUNDINGS)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
@torch.inference_mode()
def test_pretrained_models_keep_their_loss(name):
    generates = name.endswith("gpt2")
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForMaskedLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    labels = tokenizer("The capital of France is Paris.", return_tensors="pt").input_ids
    tokens = labels if generates else labels.index_fill(1, torch.tensor(2), tokenizer.mask_token_id)
    model = kind.from_pretrained(name)
    expected = model(tokens, labels=labels).loss
    rapt.fuse(model)
    loss, ran = operations(lambda: model(tokens, labels=labels).loss)
    assert ran == {"attention", "cross_entropy"}
    assert_near(loss, expected, ROUNDINGS)


def test_it_takes_only_modules():
    with pytest.raises(TypeError, match="model is a str"):
        rapt.fuse("gpt2")
