"""The example runs under torchrun, and its losses do not depend on the number of processes."""

import contextlib
import io
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from processes import python

COMMAND = [
    str(Path(__file__).parents[2] / "examples" / "train_long_context.py"),
    "--steps=3",
    "--length=512",
]
CHECK_THREADS_END = str(Path(__file__).with_name("check_threads_end.py"))


def losses(output):
    return [float(x) for x in re.findall(r"loss (\S+)", output)]


def run_in_this_world():
    """Saves the seconds that a second torchrun would take to start."""
    with (
        mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"),
        mock.patch.multiple(
            dist, init_process_group=mock.Mock(), destroy_process_group=mock.Mock()
        ),
        mock.patch("torch.cuda.device_count", return_value=0),
        mock.patch("sys.argv", COMMAND),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(COMMAND[0], run_name="__main__")
    return output.getvalue()


def test_two_processes_train_as_one_does_and_end_cleanly(worlds):
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", CHECK_THREADS_END]
    env = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    output = python("-m", "torch.distributed.run", *launch, *COMMAND, env=env, timeout=300)
    alone = losses(worlds(1).run(run_in_this_world)[0])
    assert alone[2] < alone[0]
    assert losses(output) == pytest.approx(alone, abs=1e-3)
