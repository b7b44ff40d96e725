"""Finds out whether the library can run a call, without running it, and why a call has failed."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt import _core, _private, _sdpa
from rapt._attention import explain

# A tensor's shape and type, and whether it needs a gradient.
TensorSpec = tuple[Sequence[int], torch.dtype, bool]

REFUSED = "Rapt refuses its arguments; rapt.scaled_dot_product_attention says why"
NOT_COMPILED = "a kernel could not be compiled"

# NVRTC is missing, too old or has failed, or the driver cannot use what it made (errors 2xx).
_COMPILER_FAULT = re.compile(r"nvrtc|^CUDA error 2\d\d \(.*\) while loading", re.IGNORECASE)
_UNKNOWN_SIZE = 128


def is_real_fault(error: Exception) -> bool:
    """Whether the caller must hear of this error, although PyTorch might get through the call."""
    if isinstance(error, _core.BadLengthsError | torch.OutOfMemoryError):
        return True
    refused = isinstance(error, NotImplementedError | TypeError | ValueError)
    return not (refused or _COMPILER_FAULT.search(str(error)))


def reason_for(error: Exception) -> str:
    """What to tell the user of an error that is no real fault."""
    if _COMPILER_FAULT.search(message := str(error)):
        return f"{NOT_COMPILED}: {message.splitlines()[0].rstrip(':')}"
    return REFUSED


def plan(device: torch.device, specs: dict[str, TensorSpec], **options: Any) -> None:
    """Plans a call of `attention`, which compiles both passes. Its tensors take no memory."""
    with _private.outside_modes_and_transforms(), torch.inference_mode(False):
        for name, (shape, dtype, learned) in specs.items():
            options[name] = torch.empty_strided(
                shape, [0] * len(shape), dtype=dtype, device=device, requires_grad=learned
            )
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            explain(layout="bhsd", **options)


def _example_size(size: Any) -> int:
    """Reading the hint adds no guard. A size that depends on data has none."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return _UNKNOWN_SIZE if hint is None else int(hint)


def plan_traced(tensors: Sequence[Any], enable_gqa: bool, **options: Any) -> None:
    """Raises now what the call on these fake tensors would raise in compiled code."""
    query, key, value, attn_mask = tensors
    translated, _ = _sdpa.translate(query, key, value, attn_mask, False, enable_gqa)
    training = torch.is_grad_enabled()
    specs: dict[str, TensorSpec] = {
        name: ([_example_size(size) for size in x.shape], x.dtype, training and x.requires_grad)
        for name, x in zip(("q", "k", "v", "mask", "bias"), translated, strict=False)
        if isinstance(x, Tensor)
    }
    plan(query.device, specs, **options)
