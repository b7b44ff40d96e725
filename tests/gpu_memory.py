"""All workers share one GPU, so those that need much of its memory take turns."""

import contextlib
import fcntl
import os
import tempfile
from functools import cache

import torch

SHARE = 2**31  # The bytes that a worker may use out of turn.


@cache
def _lock_file():
    path = os.path.join(tempfile.gettempdir(), f"rapt-tests-{os.getuid()}.lock")
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)


@contextlib.contextmanager
def turn(device):
    if device.type != "cuda":
        yield
        return
    fcntl.flock(_lock_file(), fcntl.LOCK_EX)
    try:
        yield
        torch.cuda.empty_cache()
    finally:
        fcntl.flock(_lock_file(), fcntl.LOCK_UN)
