"""Other attention kernels, each called in its fastest way on the same tensors.

What a model would prepare once for all its layers, such as a block mask, is not timed.
"""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

from rapt.bench.shape import AttentionShape
from rapt.bench.workload import Forward

Arguments = Mapping[str, Any]


def _refuse(shape: AttentionShape, *fields: str) -> None:
    for field in fields:
        if getattr(shape, field):
            raise NotImplementedError("packed" if field == "shortest" else field)


def _in_band(shape: AttentionShape, row: Tensor, column: Tensor) -> Tensor:
    behind = row + (shape.sk - shape.s) - column
    return (behind >= 0) & (behind < shape.window) if shape.window else behind >= 0


def _sdpa(backend: SDPBackend | None, shape: AttentionShape, arguments: Arguments) -> Forward:
    q, k, v = (arguments[name] for name in "qkv")
    _refuse(shape, "deterministic", "page", "least_keys", "fp8")
    mask, bias = arguments.get("mask"), arguments.get("bias")
    causal = shape.causal
    if causal and (shape.window or shape.s != shape.sk or shape.mask or shape.bias):
        _refuse(shape, "shortest")
        rows, columns = (torch.arange(n, device=q.device) for n in (shape.s, shape.sk))
        band = _in_band(shape, rows[:, None], columns)
        mask, causal = band if mask is None else mask & band, False

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        added = mask if bias is None else bias if mask is None else bias.where(mask, -torch.inf)
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q.transpose(1, 2),
                k.transpose(1, 2),
                v.transpose(1, 2),
                attn_mask=added,
                dropout_p=shape.dropout,
                is_causal=causal,
                enable_gqa=shape.hk != shape.h,
            ).transpose(1, 2)

    if not shape.shortest:
        return partial(attend, q, k, v)
    if backend == SDPBackend.FLASH_ATTENTION:
        offsets = arguments["cu_seqlens_q"]
        packed = (q, k, v, offsets, offsets, shape.s, shape.s, float(shape.dropout), causal, False)
        return lambda: torch.ops.aten._flash_attention_forward(*packed)[0]
    if backend is not None:
        _refuse(shape, "shortest")
    lengths = shape.lengths()
    return lambda: torch.cat([*map(attend, *(x[None].split(lengths, 1) for x in (q, k, v)))], 1)[0]


def _flex(shape: AttentionShape, arguments: Arguments) -> Forward:
    _refuse(shape, "shortest", "dropout", "page", "least_keys", "fp8")
    q, k, v = (arguments[name] for name in "qkv")
    options: dict[str, Any] = {"enable_gqa": shape.hk != shape.h}
    if shape.bias:
        bias = arguments["bias"]
        options["score_mod"] = lambda score, _b, h, row, column: score + bias[0, h, row, column]

    conditions: list[Callable[..., Tensor]] = []
    if shape.causal:
        conditions.append(lambda _b, _h, row, column: _in_band(shape, row, column))
    if shape.mask:
        mask = arguments["mask"][:, 0].expand(-1, shape.s, -1)
        conditions.append(lambda b, _h, row, column: mask[b, row, column])
    if conditions:
        visible = and_masks(*conditions) if len(conditions) > 1 else conditions[0]
        batch = shape.b if shape.mask else None
        options["block_mask"] = create_block_mask(visible, batch, None, shape.s, shape.sk, q.device)

    torch.compiler.reset()  # Past a few shapes, the compiler would give up and run eagerly.
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def _fa3(shape: AttentionShape, arguments: Arguments) -> Forward:
    _refuse(shape, "dropout", "bias", "mask")
    module = importlib.import_module("flash_attn_interface")
    tensors = [arguments[name] for name in "qkv"]
    options = {"causal": shape.causal, "window_size": arguments.get("window", (-1, -1))}
    if shape.fp8:
        options |= zip(("q_descale", "k_descale", "v_descale"), arguments["descale"], strict=True)
    if "seqlens_k" in arguments:
        cache = {"cache_seqlens": arguments["seqlens_k"], "page_table": arguments.get("page_table")}
        return partial(module.flash_attn_with_kvcache, *tensors, **cache, **options)
    options["deterministic"] = shape.deterministic
    if not shape.shortest:
        return partial(module.flash_attn_func, *tensors, **options)
    offsets = [arguments["cu_seqlens_q"]] * 2
    longest = [max(shape.lengths())] * 2
    return partial(module.flash_attn_varlen_func, *tensors, *offsets, *longest, **options)


PEERS: dict[str, Callable[[AttentionShape, Arguments], Forward]] = {
    "sdpa": partial(_sdpa, None),
    "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "fa2": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "flex": _flex,
    "fa3": _fa3,
}
