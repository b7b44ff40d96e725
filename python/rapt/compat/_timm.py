"""Makes timm's Swin call PyTorch's attention, as its ViT does.

`TIMM_FUSED_ATTN=2` would switch two more models. XCiT then leaves out its attention dropout, and
Visformer's gradients are less accurate.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_SWIN = "timm.models.swin_transformer"


def _opt_in(module: Any) -> None:
    """The module's question then gets the answer that ViT gets."""
    if "TIMM_FUSED_ATTN" not in os.environ and (ask := getattr(module, "use_fused_attn", None)):
        module.use_fused_attn = lambda experimental=False: ask()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _SWIN else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _opt_in(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install() -> None:
    """It acts when timm is imported, unless `TIMM_FUSED_ATTN` is set by then."""
    sys.meta_path.insert(0, _Finder())
