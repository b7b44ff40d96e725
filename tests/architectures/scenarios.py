"""Uses of a model. Each takes a model and inputs that it accepts, and returns tensors to compare.

A scenario that raises under the reference does not apply to that model.
"""

import inspect

import torch
from tiny_inputs import BATCH, LENGTH, padding

PACKED_LENGTHS = (7, 5)


class NotApplicableError(Exception):
    pass


def _tensors(output):
    """The floating-point tensors in a model's output, less its caches and attention weights."""
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, dict):
        output = [x for name, x in output.items() if "attentions" not in name]
    return [x for part in output for x in _tensors(part)] if type(output) in (list, tuple) else []


def _require(condition):
    if not condition:
        raise NotApplicableError


def _with_padding(model, inputs, side):
    _require("attention_mask" in inspect.signature(model.forward).parameters)
    first = next(iter(inputs.values()))
    masks = {"attention_mask": padding(side, first.shape[1]).to(first.device)}
    if hasattr(model.config, "canvas_length") and "decoder_input_ids" in inputs:
        # A diffusion decoder attends to the prompt and to its own tokens under one mask.
        own = torch.ones_like(inputs["decoder_input_ids"])
        masks["decoder_attention_mask"] = torch.cat([masks["attention_mask"], own], 1)
    return inputs | masks


def _padded(model, inputs, side):
    """The results less the rows of padding, which may have seen no key."""
    inputs = _with_padding(model, inputs, side)
    real = inputs["attention_mask"].bool()
    with_summary = torch.nn.functional.pad(real, (0, 1), value=True)  # Some models append a token.
    rows = {real.shape: real, with_summary.shape: with_summary}
    return [x[rows.get(x.shape[:2], ...)] for x in _tensors(model(**inputs))]


@torch.no_grad()
def outputs(model, inputs):
    return _tensors(model(**inputs))


@torch.no_grad()
def left_padding(model, inputs):
    _require("input_ids" in inputs)
    return _padded(model, inputs, "left")


@torch.no_grad()
def right_padding(model, inputs):
    return _padded(model, inputs, "right")


@torch.no_grad()
def causality(model, inputs):
    """Whether the last token reaches the results of the first."""
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    _require(name in inputs and inputs[name].ndim == 2)
    twice = {key: torch.cat([x[: len(x) // BATCH]] * BATCH) for key, x in inputs.items()}
    twice[name][1, -1] -= 1
    result = _tensors(model(**twice))[0]
    _require(result.shape[:2] == inputs[name].shape)
    change = (result[0, 0] - result[1, 0]).nan_to_num().abs().max()
    return [(1000 * change / result[0, 0].nan_to_num().abs().max()).clamp(max=1).round()]


def gradients(model, inputs):
    results = [x.flatten() for x in _tensors(model(**inputs)) if x.requires_grad]
    results = [x[x.abs() < 1e30] for x in results]  # Some logits are masked.
    loss = sum((x * torch.arange(len(x), device=x.device).sin()).sum() for x in results)
    weights = [x for x in model.parameters() if x.requires_grad]
    found = torch.autograd.grad(loss, weights, materialize_grads=True)
    # Some true gradients are 0, such as that of a bias on the keys, so all share one scale.
    return [torch.cat([x.flatten() for x in found])]


def loss(model, inputs):
    """That of a language model, with some labels ignored, and its gradient."""
    _require("input_ids" in inputs and "labels" in inspect.signature(model.forward).parameters)
    labels = inputs.get("decoder_input_ids", inputs["input_ids"]).clone()
    labels[0, 2:4] = -100
    value = model(**inputs, labels=labels).loss
    return [value, *torch.autograd.grad(value, model.get_input_embeddings().weight)]


@torch.no_grad()
def packing(model, inputs):
    """Positions that restart, with the offsets that say the same."""
    _require("input_ids" in inputs and model.can_generate())
    _require(not model.config.is_encoder_decoder)
    row = inputs["input_ids"][:1, -LENGTH:]
    positions = torch.cat([torch.arange(x) for x in PACKED_LENGTHS])[None].to(row.device)
    options = dict(position_ids=positions, use_cache=False)

    # Where a model's mask ignores positions, the offsets that agree with it hold one sequence.
    changed = torch.cat([row, row])
    changed[1, PACKED_LENGTHS[0] - 1] += 1
    by_positions = _tensors(model(changed, **options | {"position_ids": positions.repeat(2, 1)}))[0]
    separates = torch.allclose(*by_positions[:, PACKED_LENGTHS[0] :], atol=1e-5)
    offsets = [0, PACKED_LENGTHS[0], LENGTH] if separates else [0, LENGTH]
    offsets = torch.tensor(offsets, dtype=torch.int32, device=row.device)
    options |= dict(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    return [by_positions, _tensors(model(row, **options))[0]]


@torch.no_grad()
def _generation(model, inputs, **options):
    _require(model.can_generate() and not type(model).__name__.endswith("ForCTC"))
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    if "input_ids" in inputs:
        inputs = _with_padding(model, inputs, "left")
    options |= dict(max_new_tokens=3, do_sample=False, num_beams=1, disable_compile=True)
    options |= dict(output_logits=True, return_dict_in_generate=True, pad_token_id=0)
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 2
    # The tokens are fixed, so that a near tie cannot part two runs.
    options["prefix_allowed_tokens_fn"] = lambda row, so_far: [10 + row + len(so_far)]
    return list(model.generate(**inputs, **options).logits)


def generation(model, inputs):
    return _generation(model, inputs)


def static_generation(model, inputs):
    return _generation(model, inputs, cache_implementation="static")


@torch.no_grad()
def attention_weights(model, inputs):
    output = model(**inputs, output_attentions=True)
    _require(isinstance(output, dict))
    weights = _tensors([x for name, x in output.items() if "attentions" in name])
    _require(weights)
    # YOLOS has thousands of tokens, and comparing all their rows would take minutes.
    return [x[..., :: 1 + x.shape[-2] // 256, :] if x.dim() > 1 else x for x in weights]


# The scenarios in which a model may refuse a call, with the argument that the error must name.
REFUSABLE = {packing: "cu_seq_lens"}
SCENARIOS = (
    outputs,
    left_padding,
    right_padding,
    causality,
    gradients,
    loss,
    packing,
    generation,
    static_generation,
    attention_weights,
)
