"""Stands in for the `xformers` package, as far as `memory_efficient_attention` goes."""

from rapt.compat import _install
from rapt.compat.xformers import ops

__version__ = "0.0.32"  # The release whose signatures these are.

__all__ = ["install", "ops"]

_PACKAGE = _install.Package({"xformers": __name__}, {"xformers": __version__})


def install(*, replace: bool = False) -> list[str]:
    """As `rapt.compat.flash_attn.install`, for `import xformers`."""
    return [*_PACKAGE.modules] if _install.install(_PACKAGE, replace) else []
