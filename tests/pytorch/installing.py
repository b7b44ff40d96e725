"""Lets a test install the stand-ins, and leaves no trace of them for the next test."""

import contextlib
import sys
from unittest import mock

NAMES = ("flash_attn", "flash_attn_3", "flash_attn_interface", "xformers")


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
