"""apex's fused softmax, FastLayerNorm and FMHA, on Rapt's kernels.

The names, signatures and conventions are apex's: in a mask, True masks out a column.
"""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch
from torch import Tensor

from rapt._rows import SOFTMAX_BACKWARD
from rapt.compat.apex import fmha, layer_norm
from rapt.compat.apex.fmha import FMHA, FMHAFun
from rapt.compat.apex.layer_norm import FastLayerNorm, FastLayerNormFN
from rapt.compat.apex.softmax import (
    AttnMaskType,
    FusedScaleMaskSoftmax,
    GenericFusedScaleMaskSoftmax,
    GenericScaledMaskedSoftmax,
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
    generic_scaled_masked_softmax,
    scaled_masked_softmax,
    scaled_upper_triang_masked_softmax,
)

__all__ = [
    "FMHA",
    "AttnMaskType",
    "FMHAFun",
    "FastLayerNorm",
    "FastLayerNormFN",
    "FusedScaleMaskSoftmax",
    "GenericFusedScaleMaskSoftmax",
    "GenericScaledMaskedSoftmax",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "generic_scaled_masked_softmax",
    "install",
    "scaled_masked_softmax",
    "scaled_upper_triang_masked_softmax",
]


def _softmax_backward(dy: Tensor, y: Tensor, scale: float, causal: bool = False) -> Tensor:
    return SOFTMAX_BACKWARD.call((y, dy), (float(scale), causal))


_MASKED: dict[str, Any] = {"forward": ScaledMaskedSoftmax.apply, "backward": _softmax_backward}
# The compiled modules that apex, Megatron and their tests import by name.
_MODULES: dict[str, dict[str, Any]] = {
    "scaled_masked_softmax_cuda": {
        **_MASKED,
        "get_batch_per_block": FusedScaleMaskSoftmax.get_batch_per_block,
    },
    "generic_scaled_masked_softmax_cuda": _MASKED,
    "scaled_softmax_cuda": {"forward": ScaledSoftmax.apply, "backward": _softmax_backward},
    "scaled_upper_triang_masked_softmax_cuda": {
        "forward": ScaledUpperTriangMaskedSoftmax.apply,
        "backward": partial(_softmax_backward, causal=True),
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
