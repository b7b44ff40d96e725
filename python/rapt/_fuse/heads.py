"""Pads a wide linear layer, such as GPT-2's 50,257 logits, to a multiple of 64 while it runs.

cuBLAS takes several times as long over 16-bit rows that are not aligned to 16 bytes. The result is
copied out of the padded rows, since callers may `view` it in any way.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rapt._fuse import classes, probing

DEVICES = ("cuda",)
# With less, the copies cost more than the products gain.
LEAST_INPUTS, LEAST_OUTPUTS, LEAST_ROWS = 512, 4096, 1024


def _gains(weight: Any) -> bool:
    if type(weight) not in (Tensor, nn.Parameter) or weight.dim() != 2:
        return False
    outputs, inputs = weight.shape
    is_wide = outputs >= LEAST_OUTPUTS and inputs >= LEAST_INPUTS
    return is_wide and outputs % 8 != 0 and inputs % 8 == 0


def _forward_of(kind: Any) -> Callable[..., Any]:
    original = kind.forward

    def forward(self: Any, input: Any) -> Any:
        x, weight, bias = input, self.weight, self.bias
        # Inference would need twice the memory for its logits. Training has their gradient anyway.
        if not (
            torch.is_grad_enabled()
            and type(x) is Tensor
            and x.requires_grad
            and probing.is_ordinary((x, weight, bias))
            and x.device.type in DEVICES
            and probing.is_supported(x, weight, bias)
            and _gains(weight)
            and x.numel() >= LEAST_ROWS * weight.shape[1]
            and (dtype := probing.setting_of(x)[1] or weight.dtype) != torch.float32
        ):
            return original(self, x)
        outputs = len(weight)
        weight = nn.functional.pad(weight.to(dtype), (0, 0, 0, -outputs % 64))
        bias = bias if bias is None else nn.functional.pad(bias, (0, -outputs % 64))
        return nn.functional.linear(x, weight, bias)[..., :outputs].contiguous()

    return forward


def swap(model: nn.Module) -> Iterator[classes.Finding]:
    for module in model.modules():
        if classes.own_class(module).forward is nn.Linear.forward and _gains(module.weight):
            yield "head", module, classes.install(module, _forward_of)
