"""The names of `apex.transformer.functional.fused_softmax`."""

import enum
from collections.abc import Callable

import torch
from torch import Tensor

from rapt._call import autocast
from rapt._rows import softmax

MaskFunction = Callable[[Tensor, Tensor], Tensor]


class AttnMaskType(enum.Enum):
    padding = 1
    causal = 2


def _visible(mask: Tensor | None) -> Tensor | None:
    """apex takes bools or bytes, and masks out a column where it finds 1."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.is_floating_point():
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask is {found}, but must be a bool tensor in which True hides a column")
    return ~mask if mask.dtype == torch.bool else mask != 1


class ScaledMaskedSoftmax:
    @staticmethod
    def apply(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        return softmax(inputs, _visible(mask), scale=float(scale))


class GenericScaledMaskedSoftmax(ScaledMaskedSoftmax):
    """One kernel takes every size here, so this is `ScaledMaskedSoftmax` again."""


class ScaledSoftmax:
    @staticmethod
    def apply(inputs: Tensor, scale: float) -> Tensor:
        return softmax(inputs, scale=float(scale))


class ScaledUpperTriangMaskedSoftmax:
    @staticmethod
    def apply(inputs: Tensor, scale: float) -> Tensor:
        return softmax(inputs, scale=float(scale), causal=True)


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return ScaledMaskedSoftmax.apply(autocast(inputs), mask, scale)


generic_scaled_masked_softmax = scaled_masked_softmax


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: object, scale: float) -> Tensor:
    return ScaledUpperTriangMaskedSoftmax.apply(autocast(inputs), scale)


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Scale, mask and softmax over (batch, heads, queries, keys).

    The causal type masks later keys on both routes, and applies a mask as well if one is given.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: enum.Enum,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 are both set, but only one may be")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError(f"scale is {scale}, but a scale needs softmax_in_fp32")
        # By name, since Megatron and apex each have an AttnMaskType of their own.
        kind = getattr(attn_mask_type, "name", None)
        if scaled_masked_softmax_fusion and kind not in AttnMaskType.__members__:
            raise ValueError(f"attn_mask_type is {attn_mask_type!r}, but must be padding or causal")
        self._causal = kind == "causal"
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if input.dim() != 4:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, but must be (batch, heads, queries, keys)"
            )
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        return bool(self.scaled_masked_softmax_fusion and self.input_in_float16)

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        scale = 1.0 if self.scale is None else float(self.scale)
        return softmax(autocast(input), _visible(mask), scale=scale, causal=self._causal)

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        """The route on which `mask_func` decides what a mask means."""
        widened = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widened else input
        if self.scale is not None:
            scores = scores * self.scale
        if mask is not None:
            scores = self.mask_func(scores, mask)
        probabilities = softmax(scores, causal=True) if self._causal else scores.softmax(-1)
        if widened:
            return probabilities.half() if self.input_in_fp16 else probabilities.bfloat16()
        return probabilities

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        """Callers use the kernel where this divides their row count. Any count will do."""
        return 1


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__(
            input_in_fp16,
            input_in_bf16,
            AttnMaskType.padding,
            scaled_masked_softmax_fusion,
            mask_func,
            softmax_in_fp32,
            scale,
        )
