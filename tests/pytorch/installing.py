"""Lets a test install the stand-ins, and leaves no trace of them for the next test."""

import contextlib
import sys
from unittest import mock

import torch

from rapt.compat import flash_attn

NAMES = ("flash_attn", "flash_attn_3", "flash_attn_interface", "flash_mla", "xformers")


def _forget():
    for name in [x for x in sys.modules if x.partition(".")[0] in NAMES]:
        del sys.modules[name]
    if checks := sys.modules.get("transformers.utils.import_utils"):
        for name in NAMES:
            checks.PACKAGE_DISTRIBUTION_MAPPING.pop(name, None)
        for name, check in vars(checks).items():
            if name.startswith("is_flash_attn"):
                check.cache_clear()


@contextlib.contextmanager
def temporary_installs():
    _forget()
    try:
        with mock.patch.object(sys, "meta_path", [*sys.meta_path]):
            yield
    finally:
        _forget()


@contextlib.contextmanager
def flash_attention_for_transformers():
    """Installs the stand-ins late, when transformers has already looked for the originals."""
    from transformers.utils import import_utils

    with temporary_installs(), contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():  # It would refuse the CPU, where the stand-ins run too.
            stack.enter_context(
                mock.patch.object(import_utils, "is_torch_cuda_available", return_value=True)
            )
        assert not import_utils.is_flash_attn_2_available()
        flash_attn.install()
        yield
