"""Runs a script, and fails if gloo's threads outlive it. Those can abort the process at exit."""

import contextlib
import gc
import runpy
import sys
import time
from pathlib import Path

import torch.distributed as dist

PATIENCE = 30  # Seconds. Linux can list a thread for a moment after it has been joined.


def gloo_threads():
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            count += (task / "comm").read_text().startswith("pt_gloo")
    return count


def destroy_process_group(destroy=dist.destroy_process_group):
    assert gloo_threads(), "gloo's threads have another name"
    destroy()


if __name__ == "__main__":
    gc.disable()  # The group must not wait for a collection either.
    dist.destroy_process_group = destroy_process_group
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    deadline = time.monotonic() + PATIENCE
    while gloo_threads():
        assert time.monotonic() < deadline, "something still holds the process group"
        time.sleep(0.01)
