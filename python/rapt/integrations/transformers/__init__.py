"""Importing this module makes `attn_implementation="rapt"` available in transformers 5.

A model then gives the results of "eager", or is refused when it is loaded.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from rapt.integrations.transformers import _loading
from rapt.integrations.transformers._attend import IGNORED_ARGUMENTS, attend
from rapt.integrations.transformers._mask import make_mask
from rapt.integrations.transformers._name import NAME
from rapt.integrations.transformers._paged import attend_paged

__all__ = ["IGNORED_ARGUMENTS", "attend", "make_mask"]

AttentionInterface.register(NAME, attend)
AttentionInterface.register(f"paged|{NAME}", attend_paged)
AttentionMaskInterface.register(NAME, make_mask)
_loading.install()
