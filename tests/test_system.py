"""`rapt info`, `rapt warm`, and faults of the kernel cache, with the real NVRTC but no GPU."""

import os
import re

import pytest
import torch
from cases import Case, check
from processes import python

import rapt
from rapt import system
from rapt.cli import main

pytestmark = pytest.mark.skipif("NVRTC: none" in system.describe(), reason="needs NVRTC")

CHEAP = "op=softmax s=4 sk=32"  # Two kernels that compile quickly.


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAPT_CACHE_DIR", str(tmp_path))
    return tmp_path / f"kernels-{os.geteuid()}"


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        return "".join(capsys.readouterr())

    return run


def test_info_names_each_part_and_creates_nothing(command, cache):
    lines = dict(line.split(": ", 1) for line in command("info").splitlines())
    assert lines["Rapt"] == rapt.__version__
    assert re.fullmatch(r"1\d\.\d+, at /.*libnvrtc.*", lines["NVRTC"])
    assert lines["Kernel cache"] == f"0 kernel(s) of 0 KB in {cache}"
    assert lines["PyTorch"].startswith(torch.__version__)
    if torch.cuda.is_available():
        assert lines["GPU 0"].startswith(torch.cuda.get_device_name(0))
    else:
        assert lines["GPU"].startswith("none; ")
    assert not cache.exists()


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("RAPT_NVRTC", "/missing.so", "NVRTC: none; RAPT_NVRTC must name a libnvrtc.so"),
        ("RAPT_CACHE_DIR", "/dev/null/rapt", "(Not a directory): set RAPT_CACHE_DIR"),
    ],
)
def test_info_says_what_to_do(name, value, remedy, command, monkeypatch):
    monkeypatch.setenv(name, value)
    assert remedy in command("info")


def test_warm_compiles_once_for_each_architecture(command):
    assert command("warm", "--gpu", "H100", "--gpu", "a100", CHEAP, CHEAP).splitlines() == [
        "h100: 2 shape(s) ready, 2 kernel(s) compiled",
        "a100: 2 shape(s) ready, 2 kernel(s) compiled",
    ]
    assert "0 kernel(s) compiled" in command("warm", "--gpu", "h200", CHEAP)
    assert "Kernel cache: 4 kernel(s)" in command("info")


def test_warm_compiles_the_append_of_a_shape_that_reads_a_cache(command, cache):
    command("warm", "--gpu", "a100", "s=1 sk=32 d=64 page=16 cache_dtype=float8_e4m3fn")
    entries = set(cache.iterdir())
    with system.warm("a100"):
        for head_size in (64, 5):  # They are moved in pieces of different widths.
            append(torch.bfloat16, torch.float8_e4m3fn, head_size)
    assert set(cache.iterdir()) == entries


def append(dtype, cache_dtype, head_size):
    caches = torch.zeros(2, 1, 3, 1, head_size, dtype=cache_dtype)
    new = torch.ones(1, 1, 1, head_size, dtype=dtype)
    assert rapt.append_kv(*caches, new, new, seqlens_k=torch.tensor([1])).tolist() == [2]
    assert caches.float().mean((0, 1, 3, 4)).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("call", "kernels"),
    [
        (lambda: append(torch.float16, torch.float16, 8), 2),
        (lambda: rapt.pack_mask(torch.ones(1, 1, 2, 2, dtype=torch.bool)), 1),
    ],
    ids=["append_kv", "pack_mask"],
)
def test_calls_without_a_plan_are_warmed_too(call, kernels, cache):
    with system.warm("a100"):
        call()
    assert len([*cache.iterdir()]) == kernels


def test_warm_names_a_bad_shape_and_goes_on(command):
    output = command("warm", "--gpu", "h100", "s=8 d=64 h=3 hk=2", CHEAP, status=1)
    assert "rapt warm: h100: 's=8 d=64 h=3 hk=2': " in output
    assert "1 shape(s) ready, 2 kernel(s) compiled" in output


def test_an_unknown_gpu_is_answered_with_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["warm", "--gpu", "t4", CHEAP])
    assert f"'t4', but must be one of {', '.join(system.gpu_names())}" in capsys.readouterr().err
    with pytest.raises(TypeError, match=r"gpu must be one of a100, .* but is 90"), system.warm(90):
        pass


def test_calls_keep_their_results_and_warm_only_inside_the_block(cache):
    cpu = torch.device("cpu")
    arguments = Case(sq=20).arguments(cpu)
    with torch.no_grad():
        rapt.attention(**arguments)  # A plan that is remembered must not hide the call.
        with system.warm("a100"):
            check(arguments, dout=None)
        entries = set(cache.iterdir())
        rapt.attention(**Case(sq=20, d=32).arguments(cpu))
    assert entries
    assert set(cache.iterdir()) == entries


@pytest.mark.parametrize("size", [0, 10, 1000])
def test_a_truncated_entry_is_rebuilt(size, command, cache):
    command("warm", "--gpu", "h100", CHEAP)
    entry = next(cache.iterdir())
    whole = entry.read_bytes()
    os.truncate(entry, size)
    assert "1 kernel(s) compiled" in command("warm", "--gpu", "h100", CHEAP)
    assert entry.read_bytes() == whole


def test_warm_fails_if_it_can_keep_nothing(command, cache):
    cache.mkdir()
    cache.chmod(0o777)
    assert "only this user can write to" in command("warm", "--gpu", "h100", CHEAP, status=1)
    assert not any(cache.iterdir())


def test_two_hundred_lengths_need_few_kernels_and_numbers_need_none(cache):
    x = torch.empty(1, 2**15, 2, 64, dtype=torch.bfloat16)
    with system.warm("h100"):
        for length in range(1, 2**15, 163):
            rapt.explain(*[x[:, :length]] * 3)
        entries = set(cache.iterdir())
        rapt.explain(*[x[:, :1631]] * 3, scale=0.37)
    assert len(entries) <= 8
    assert set(cache.iterdir()) == entries


SERVE = """
import sys, torch, rapt
from rapt import system
from rapt.bench import Entry
for shape in sys.argv[1:]:
    workload = Entry("", "", shape).build(torch.device("cuda"))
    wrong = workload.check("rapt", workload.forward("rapt"))
    assert not wrong, (shape, wrong)
k_cache, v_cache, new = torch.zeros(3, 2, 4, 2, 128, dtype=torch.bfloat16, device="cuda")
rapt.append_kv(k_cache, v_cache, new, new, seqlens_k=torch.tensor([0, 0], device="cuda"))
print(*system.kernel_counts())
"""


@pytest.mark.slow
def test_a_gpu_finds_what_was_compiled_without_it(gpu, command):
    name = re.search(r"GPU 0: .*compiling ahead is (\S+)", command("info"))
    if not name:
        pytest.skip("this GPU has no name")
    shapes = [
        "b=2 h=4 s=1000 d=64 causal dropout=0.1",
        "b=9 h=4 s=100 shortest=10 d=64",
        "b=3 h=8 hk=2 s=1 sk=2000 d=128 inference",
        "op=norm rows=9 width=30001",
    ]
    python("-m", "rapt", "warm", "--gpu", name[1], *shapes, env={"CUDA_VISIBLE_DEVICES": ""})
    compiled, loaded = python("-c", SERVE, *shapes).split()
    assert int(compiled) == 0
    assert int(loaded) >= len(shapes)
