"""`F.multi_head_attention_forward` for the calls that return weights, as by default they do.

PyTorch's function then multiplies its weights by the values, and never calls an attention function.
Here the output is fused attention's, and the weights are a result of their own: backward does
nothing for them unless the loss uses them.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from rapt import _private, _probe, _routing, _sdpa
from rapt._attention import explain
from rapt._call import autocast, autocast_dtype
from rapt._operation import is_direct
from rapt._pytorch_choice import opaque_copy
from rapt._report import count_fallback
from rapt._weights import with_weights

_PARAMETERS = inspect.signature(F.multi_head_attention_forward).parameters
_NAMES = tuple(_PARAMETERS)
_DEFAULTS = {name: x.default for name, x in _PARAMETERS.items() if x.default is not x.empty}
_KNOWN = {"average_attn_weights", "is_causal", *_NAMES[: _NAMES.index("static_v") + 1]}
_INPUTS = ("query", "key", "value")
_MASKS = ("attn_mask", "key_padding_mask")
# With weights, a call costs the host more than PyTorch's. A GPU's kernels make up for that once the
# scores of all heads take this many bytes.
LEAST_BYTES = 176 << 20
TOO_SMALL = "it needs the weights, and is too small to gain"

Call = dict[str, Any]
# The output and the weights, or why PyTorch should run the call.
Outcome = tuple[Tensor, Tensor] | str


def _is_regular(call: Call) -> bool:
    """Whether PyTorch would accept the call. The projections check their own shapes."""
    query, key, value = (call[name] for name in _INPUTS)
    if not query.dim() == key.dim() == value.dim() or query.dim() not in (2, 3):
        return False
    (rows, *batch, width), columns, heads = query.shape, key.shape[0], call["num_heads"]
    matrices = heads * (batch[0] if batch else 1)
    shapes = ([(rows, columns), (matrices, rows, columns)], [(*batch, columns)])
    for name, allowed in zip(_MASKS, shapes, strict=True):
        if (mask := call[name]) is not None and not (
            any(mask.shape == shape for shape in allowed)
            and autocast_dtype(mask) in (torch.bool, autocast_dtype(query))
        ):
            return False
    if call["use_separate_proj_weight"]:
        weights = [call[f"{x}_proj_weight"] for x in "qkv"]
        projects = all(x is not None and x.shape[0] == width for x in weights)
    else:
        projects = call["in_proj_weight"] is not None and len(call["in_proj_weight"]) == 3 * width
    return (
        projects
        and query.numel() > 0
        and key.numel() > 0
        and heads > 0
        and width == call["embed_dim_to_check"]
        and width % heads == 0
        and key.shape[:-1] == value.shape[:-1] == (columns, *batch)
        and (call["bias_k"] is None) == (call["bias_v"] is None)
        and (call["attn_mask"] is not None or not call["is_causal"])
    )


def _is_too_small(query: Tensor, heads: int, keys: int) -> bool:
    if not query.is_cuda or is_compiling():
        return False
    return query.nbytes // query.shape[-1] * heads * keys < LEAST_BYTES


def note_fallback(reason: str) -> None:
    """Only a small call goes to PyTorch without a warning."""
    if reason == TOO_SMALL:
        count_fallback("attention", reason)
    else:
        _routing.notice(reason)


def _refusal(call: Call) -> str:
    if call["static_k"] is not None or call["static_v"] is not None:
        return "it needs the weights of static_k or static_v"
    if not is_compiling() and _private.is_transformed():
        return "it needs the weights inside a function transform"
    tensors = tuple([x for x in call.values() if isinstance(x, Tensor)])
    direct = is_direct(tensors)
    if not direct and (reason := _routing.tensor_refusal(tensors)):
        return reason
    is_dense = all(isinstance(call[name], Tensor) and not call[name].is_nested for name in _INPUTS)
    if not (is_dense and _is_regular(call)):
        return _probe.REFUSED
    if _is_too_small(call["query"], call["num_heads"], len(call["key"])):
        return TOO_SMALL
    head = call["query"].detach()[..., : call["embed_dim_to_check"] // call["num_heads"]]
    return _routing.refusal(head, head, head, None, call["dropout_p"], direct)


def _projected(
    x: Tensor, weight: Tensor, bias: Tensor | None, heads: tuple[int, int]
) -> list[Tensor]:
    """From (S, B, E) to one (B, S, H, D) for each E rows of `weight`, with no copy."""
    batch_first = x.transpose(0, 1).is_contiguous()
    y = F.linear(x.transpose(0, 1) if batch_first else x, weight, bias)
    y = y.unflatten(-1, (-1, *heads))
    parts = [y.squeeze(2)] if y.shape[2] == 1 else y.unbind(2)
    return [part if batch_first else part.transpose(0, 1) for part in parts]


def _in_projection(call: Call) -> list[Tensor]:
    """Inputs that are one tensor share a GEMM."""
    query, key, value = (call[name] for name in _INPUTS)
    width, bias = call["embed_dim_to_check"], call["in_proj_bias"]
    separate = call["use_separate_proj_weight"]
    inputs = [query, key, value]
    if key is value and not separate:
        inputs = [query] if query is key else [query, key]
    sizes = [width] * (len(inputs) - 1) + [width * (4 - len(inputs))]

    def split(x: Tensor | None) -> list[Any]:
        return [x] * len(sizes) if x is None or len(sizes) == 1 else list(x.split(sizes))

    weights = (
        [call[f"{x}_proj_weight"] for x in "qkv"] if separate else split(call["in_proj_weight"])
    )
    heads = (call["num_heads"], width // call["num_heads"])
    projected = []
    for x, weight, own_bias in zip(inputs, weights, split(bias), strict=True):
        projected += _projected(x if x.dim() == 3 else x[:, None], weight, own_bias, heads)
    return projected


def _with_added_keys(x: Tensor, learned: Tensor | None, adds_zero: bool) -> Tensor:
    if learned is not None:
        token = learned.to(x.dtype).reshape(1, 1, *x.shape[2:])
        x = torch.cat([x, token.expand(x.shape[0], -1, -1, -1)], 1)
    return F.pad(x, (0, 0, 0, 0, 0, 1)) if adds_zero else x


def _as_bias(mask: Tensor, keys: int, like: Tensor, training: bool) -> Tensor:
    """The added keys are visible. PyTorch saves no mask, so a program may edit its own."""
    if mask.dtype == torch.bool:
        mask = like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)
    elif training:
        mask = opaque_copy(mask)
    mask = autocast(mask)
    return mask if mask.shape[-1] == keys else F.pad(mask, (0, keys - mask.shape[-1]))


def _plan(q: Tensor, k: Tensor, v: Tensor, options: Call) -> None:
    explain(q, k, v, **options)


def _attend(q: Tensor, k: Tensor, v: Tensor, average: bool, options: Call) -> Outcome:
    """The output and the weights, unless the library refuses them or cannot compile a kernel."""
    # A GPU's autocast runs PyTorch's softmax in float32.
    dtype = torch.float32 if q.is_cuda and torch.is_autocast_enabled("cuda") else None

    def run() -> tuple[Tensor, Tensor]:
        return with_weights(q, k, v, bool(average), dtype, **options)

    if is_dynamo_compiling():  # Compiled code cannot fall back.
        return _probe.traced_refusal(_plan, (q, k, v, options)) or run()
    arguments = (q, k, v, options["mask"], options.get("dropout_p", 0.0), "weights")
    if reason := _routing.known_failure(arguments):
        return reason
    try:
        return run()
    except (RuntimeError, TypeError, ValueError) as error:
        if _probe.is_real_fault(error):
            raise
        return _routing.note_failure(error, arguments)


def self_attention(
    x: Tensor, heads: int, parameters: list[Tensor], visible: Tensor | None, average: bool
) -> Outcome:
    """The module's fast path for inference, on (B, S, E)."""
    if _is_too_small(x, heads, x.shape[1]):
        return TOO_SMALL
    q, k, v = F.linear(x, *parameters[:2]).unflatten(-1, (3, heads, -1)).unbind(2)
    mask = None if visible is None else _sdpa.with_rank(visible, 4)
    if isinstance(outcome := _attend(q, k, v, average, {"mask": mask}), str):
        return outcome
    return F.linear(outcome[0].flatten(-2), *parameters[2:]), outcome[1]


def _options(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """Those of `attention`. As in PyTorch, `is_causal` only repeats what the mask says."""
    (batch, _, heads, _), keys = q.shape, k.shape[1]
    training = _sdpa.may_train(q, k, v, *(call[name] for name in _MASKS))
    biases, visible = [], None
    if (mask := call["attn_mask"]) is not None:
        mask = _as_bias(mask, keys, q, training)
        biases.append(mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (batch, heads)))
        visible = _sdpa.visible_in(biases[0], q.transpose(1, 2))
    if (mask := call["key_padding_mask"]) is not None:
        biases.append(_as_bias(mask, keys, q, training).reshape(batch, 1, 1, keys))
    bias = biases if len(biases) == 2 else biases[0] if biases else None
    return {"mask": visible, "bias": bias, "dropout_p": call["dropout_p"]}


def forward(arguments: tuple[Any, ...], options: Call) -> Outcome:
    """Runs a call of PyTorch's function."""
    call = _DEFAULTS | dict(zip(_NAMES, arguments, strict=False)) | options
    if len(call) != len(_NAMES) or any(name not in _KNOWN for name in call):
        return _probe.REFUSED
    if not call["training"]:
        call["dropout_p"] = 0.0
    if reason := _refusal(call):
        return reason

    q, k, v = _in_projection(call)
    k = _with_added_keys(k, call["bias_k"], call["add_zero_attn"])
    v = _with_added_keys(v, call["bias_v"], call["add_zero_attn"])
    outcome = _attend(q, k, v, call["average_attn_weights"], _options(call, q, k, v))
    if isinstance(outcome, str):
        return outcome
    (out, weights), (batch, rows) = outcome, q.shape[:2]
    out = out.transpose(0, 1).reshape(rows * batch, -1)
    out = F.linear(out, call["out_proj_weight"], call["out_proj_bias"]).view(rows, batch, -1)
    return (out, weights) if call["query"].dim() == 3 else (out.squeeze(1), weights.squeeze(0))
