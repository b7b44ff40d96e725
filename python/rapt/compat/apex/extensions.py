"""Stand-ins for the compiled modules that apex, Megatron and their tests import by name."""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch
from torch import Tensor

from rapt._softmax import softmax_backward
from rapt.compat.apex import fmha, layer_norm, softmax


def _backward(dy: Tensor, y: Tensor, scale: float, causal: bool = False) -> Tensor:
    return softmax_backward(y, dy, float(scale), causal)


_MASKED: dict[str, Any] = {"forward": softmax.ScaledMaskedSoftmax.apply, "backward": _backward}
_MODULES: dict[str, dict[str, Any]] = {
    "scaled_masked_softmax_cuda": {
        **_MASKED,
        "get_batch_per_block": softmax.FusedScaleMaskSoftmax.get_batch_per_block,
    },
    "generic_scaled_masked_softmax_cuda": _MASKED,
    "scaled_softmax_cuda": {"forward": softmax.ScaledSoftmax.apply, "backward": _backward},
    "scaled_upper_triang_masked_softmax_cuda": {
        "forward": softmax.ScaledUpperTriangMaskedSoftmax.apply,
        "backward": partial(_backward, causal=True),
    },
    "fast_layer_norm": {"ln_fwd": layer_norm.ln_fwd, "ln_bwd": layer_norm.ln_bwd},
    "fmhalib": {"fwd": fmha.fwd, "fwd_nl": fmha.fwd, "bwd": fmha.bwd, "bwd_nl": fmha.bwd_nl},
}


def install() -> None:
    """From now on, importing one of apex's extension modules gives Rapt's, in this process."""
    for name, functions in _MODULES.items():
        module = module_from_spec(ModuleSpec(name, loader=None, origin=__name__))
        for attribute, function in functions.items():
            setattr(module, attribute, torch.no_grad()(function))
        sys.modules[name] = module
