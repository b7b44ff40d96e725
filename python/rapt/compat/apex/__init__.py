"""apex's fused softmax, FastLayerNorm and FMHA, on Rapt's kernels.

The names, signatures and conventions are apex's: in a mask, True masks out a column.
"""

from rapt.compat.apex.extensions import install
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
