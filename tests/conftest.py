"""The `device` fixture, which runs a test on every back end, and the handling of GPU faults."""

import contextlib
import gc
import os

import gpu_memory
import pytest
import torch
from poison import new_poisoned

import rapt
from rapt import _core

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption(
        "--stress",
        type=int,
        default=0,
        metavar="N",
        help="run the stress tests on a GPU too, with N random option sets",
    )
    parser.addoption("--stress-seed", type=int, default=0, help="the first of those option sets")
    parser.addoption(
        "--other-python",
        metavar="PATH",
        help="an interpreter with another version of PyTorch, to run this build under",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported now stays, so the garbage collector need never visit it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def worker_count(config):
    return getattr(config, "workerinput", {}).get("workercount", 1)


def slow_ones_first(items, workers):
    """Puts some at the start of each of the ranges that `--dist worksteal` first deals out."""
    slow, rest, ordered = [], [], []
    for item in items:
        is_slow = item.get_closest_marker("slow") and item.get_closest_marker("gpu")
        (slow if is_slow else rest).append(item)
    for worker in range(workers):
        first = slow[worker::workers]
        room = max(0, (len(items) - len(ordered)) // (workers - worker) - len(first))
        ordered, rest = ordered + first + rest[:room], rest[room:]
    return ordered + rest


@pytest.hookimpl(trylast=True)  # After -m and -k.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("stress"):
        heavy = {x for x in items if x.get_closest_marker("stress") and x.get_closest_marker("gpu")}
        config.hook.pytest_deselected(items=list(heavy))
        items[:] = [item for item in items if item not in heavy]
    items[:] = slow_ones_first(items, worker_count(config))


def pytest_configure(config):
    if (workers := worker_count(config)) > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))
        # Inductor would start a process for each core, in each worker.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[ON_GPU])
def gpu(request):
    return torch.device(request.param)


@pytest.fixture
def much_memory(request):
    on_gpu = request.node.get_closest_marker("gpu")
    with gpu_memory.turn(torch.device("cuda" if on_gpu else "cpu")):
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _poisoned(monkeypatch):
    monkeypatch.setattr(_core, "new_empty_strided", new_poisoned)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After a fault every CUDA call in the process fails, so later tests need a new process."""
    result = yield
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            with contextlib.suppress(rapt.BadLengthsError):  # It would fail the next test.
                rapt.check_errors()
            if torch.cuda.memory_reserved() > gpu_memory.SHARE:
                torch.cuda.empty_cache()
        except RuntimeError:
            if hasattr(item.config, "workerinput"):
                os._exit(1)  # xdist starts another worker.
            item.session.shouldstop = f"{item.name} left the GPU unusable"
    return result
