"""Stands in for the `flash_mla` package: FlashMLA's decoding and its sparse prefill."""

from rapt.compat import _install
from rapt.compat.flash_mla import flash_mla_interface
from rapt.compat.flash_mla.flash_mla_interface import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

__version__ = "1.0.0"

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_interface",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "install",
]

_PACKAGE = _install.Package({"flash_mla": __name__}, {"flash-mla": __version__})


def install(*, replace: bool = False) -> list[str]:
    """From now on, importing `flash_mla` gives Rapt's, in this process.

    Args:
        replace: Also take the place of a real installation, which is otherwise left alone.

    Returns:
        The names that now lead to Rapt.
    """
    return [*_PACKAGE.modules] if _install.install(_PACKAGE, replace) else []
