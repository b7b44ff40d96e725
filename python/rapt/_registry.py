"""Rapt as an implementation in `torch.nn.attention`'s registry.

Beyond what `enable` does, it takes over the attention operator itself in PyTorch's dispatcher, so
that an eager call reaches Rapt by whatever name it was made.
"""

from typing import Any

import torch
from torch import Tensor

from rapt import _private
from rapt._enable import enable
from rapt._operation import is_eager

_NAME = "scaled_dot_product_attention"


def _kernel(*arguments: Any, **options: Any) -> Tensor:
    from rapt import _routing

    if _routing.enabled and not _routing.falling_back.now and is_eager(arguments[:4]):
        return _routing.scaled_dot_product_attention(*arguments, **options)
    return _private.call_as_composite(getattr(torch.ops.aten, _NAME).default, arguments, options)


class _Activation:
    def __init__(self) -> None:
        self._enabled = enable()
        library = torch.library.Library("aten", "IMPL")
        kernel = torch.compiler.disable(_kernel)
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            library.impl(_NAME, kernel, key)
        self._libraries = [library]  # Its kernels last as long as it does.

    def remove(self) -> None:
        self._libraries.clear()
        self._enabled.__exit__()


def register() -> None:
    torch.nn.attention.register_flash_attention_impl("RAPT", register_fn=_Activation)
