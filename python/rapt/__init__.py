"""Fused attention, softmax and layer norm for PyTorch, on NVIDIA GPUs and CPUs."""

from rapt import _registry, _tangent, distributed  # noqa: F401  (_tangent defines an operator.)
from rapt._attention import attention, attention_backward, explain, pack_mask
from rapt._block_mask import BlockMask, create_block_mask
from rapt._cache import append_kv
from rapt._call import PackedMask
from rapt._core import BadLengthsError, __version__, check_errors
from rapt._cross_entropy import cross_entropy
from rapt._enable import disable, enable
from rapt._flex import flex_attention
from rapt._fuse import Swaps, fuse
from rapt._lse import lse_terms
from rapt._merge import merge
from rapt._norm import layer_norm, rms_norm
from rapt._report import Report, report
from rapt._residual import unrounded
from rapt._rotary import rotary
from rapt._rows import softmax
from rapt._sdpa import scaled_dot_product_attention
from rapt._tree import tree_mask
from rapt._weights import attention_weights

__all__ = [
    "BadLengthsError",
    "BlockMask",
    "PackedMask",
    "Report",
    "Swaps",
    "__version__",
    "append_kv",
    "attention",
    "attention_backward",
    "attention_weights",
    "check_errors",
    "create_block_mask",
    "cross_entropy",
    "disable",
    "distributed",
    "enable",
    "explain",
    "flex_attention",
    "fuse",
    "layer_norm",
    "lse_terms",
    "merge",
    "pack_mask",
    "report",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "softmax",
    "tree_mask",
    "unrounded",
]

_registry.register()
