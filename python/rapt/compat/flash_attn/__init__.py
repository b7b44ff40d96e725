"""Stands in for the `flash_attn` package: FlashAttention 2.8."""

from rapt.compat import _install
from rapt.compat.flash_attn import bert_padding, cute, flash_attn_interface
from rapt.compat.flash_attn.flash_attn_interface import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"  # The release whose signatures these are. Callers choose arguments by it.

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "bert_padding",
    "cute",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]

_PACKAGES = (
    # Versions 2 and 4 share a package: the second is `flash_attn.cute`.
    _install.Package(
        {"flash_attn": __name__}, {"flash-attn": __version__, "flash-attn-4": cute.__version__}
    ),
    # Version 3's module is imported by itself, or as `flash_attn_3.flash_attn_interface`.
    _install.Package(
        {"flash_attn_interface": "rapt.compat.flash_attn_interface", "flash_attn_3": "rapt.compat"},
        {"flash-attn-3": "3.0.0"},
    ),
)


def install(*, replace: bool = False) -> list[str]:
    """From now on, importing `flash_attn` or `flash_attn_interface` gives Rapt's, in this process.

    Call it before importing a library that looks for them.

    Args:
        replace: Also take the place of a real installation, which is otherwise left alone.

    Returns:
        The names that now lead to Rapt.
    """
    return [name for x in _PACKAGES if _install.install(x, replace) for name in x.modules]
