"""The machine that Rapt runs on, and the compilation of kernels for other machines."""

import contextlib
import os
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rapt import _core
from rapt._attention import flatten
from rapt._call import check_tensors
from rapt._core import gpu_names


class KernelCounts(NamedTuple):
    compiled: int  # By NVRTC, since the disk cache did not have them.
    loaded: int  # Onto a GPU, whether compiled or read from disk.


def kernel_counts() -> KernelCounts:
    """Totals since the process started."""
    return KernelCounts(*_core.kernel_counts())


def describe() -> str:
    """What `rapt info` prints. A line about something that is missing says what to do about it."""
    pytorch = f"PyTorch: {torch.__version__}, on Python {platform.python_version()}"
    if torch.version.cuda is None:
        pytorch += "; it has no CUDA: for a GPU, install a CUDA build of PyTorch"
    return os.fsdecode(_core.describe_system()) + pytorch


@contextlib.contextmanager
def warm(gpu: str) -> Iterator[None]:
    """Inside, every call also puts in the disk cache the kernels that it would need on `gpu`.

    `gpu` is one of `gpu_names()`, and need not be in this machine. Calls give their usual
    results, so a step of a model on the CPU will do; `rapt.explain` compiles without running. It
    holds for all threads.
    """
    if not isinstance(gpu, str):
        raise TypeError(f"gpu must be one of {', '.join(gpu_names())}, but is {gpu!r}")
    _core.start_warming(gpu)
    try:
        yield
    finally:
        _core.stop_warming(gpu)


def warm_serving(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None = None, **options: Any
) -> None:
    """Compiles the kernels of a server's steps, given its largest call of `rapt.attention`.

    The steps may have any number of sequences, queries and keys (or pages in the table) up to those
    of this call, which has no mask or bias. No tensor is read. The kernels are for the tensors'
    GPU, and for those of any `warm` block around the call.
    """
    options.pop("out", None)
    tensors, flat_options = flatten(q, k, v, **options)
    check_tensors(tensors)
    _core.warm_serving(tensors, flat_options)
