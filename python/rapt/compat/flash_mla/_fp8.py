"""Reads tokens from FlashMLA's fp8 caches.

| Model | Head | Bytes | A token |
|---|---|---|---|
| V3.2 | 576 | 656 | 512 e4m3, a float32 scale for each 128, and 64 bfloat16 |
| V4 | 512 | 584 | 448 e4m3 and 64 bfloat16. The page ends with 8 bytes a token: e8m0 scales of 64 |
"""

import torch
from torch import Tensor

_BYTES = {576: 656, 512: 584}


def read_tokens(name: str, cache: Tensor, slots: Tensor, like: Tensor) -> Tensor:
    """(len(slots), D) in the type of `like`, whose last axis is D. Every slot must exist."""
    size = like.shape[-1]
    if cache.element_size() != 1 or cache.shape[2:] != (1, _BYTES.get(size)):
        raise NotImplementedError(
            f"{name} is {cache.dtype} of shape {tuple(cache.shape)} under heads of {size}, but an "
            "fp8 cache must have one head, with 656 bytes for heads of 576 or 584 for heads of 512"
        )
    pages, page_size = cache.view(torch.uint8).flatten(1), cache.shape[1]
    place = slots // page_size, slots % page_size
    if size == 576:
        narrow, scales, rotary = pages.unflatten(1, (page_size, -1))[place].split([512, 16, 128], 1)
        scales = scales.view(torch.float32)
    else:
        parts = pages.split([576 * page_size, 8 * page_size], 1)
        tokens, scales = (x.unflatten(1, (page_size, -1))[place] for x in parts)
        narrow, rotary = tokens.split([448, 128], 1)
        scales = scales[:, :7].view(torch.float8_e8m0fnu).float()
    result = like.new_empty(len(slots), size)
    result[:, :-64] = narrow.view(torch.float8_e4m3fn)  # Exact, so the product is rounded once.
    result[:, :-64].unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None])
    result[:, -64:] = rotary.view(torch.bfloat16)
    return result
