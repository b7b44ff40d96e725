"""`rapt run` runs a program as Python does, with Rapt switched on before its first line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import python

import rapt
from rapt import _run, cli

# What a program can see of how it was started.
DESCRIBE = """
import __main__, sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(vars(__main__) is globals())
"""

TRAIN = """
from torch.nn.functional import scaled_dot_product_attention as attend
import fast_layer_norm, flash_attn, flash_mla, multiprocessing, os, torch

def work(calls):
    for _ in range(calls):
        attend(*torch.ones(3, 1, 2, 4, 8))

if __name__ == "__main__":
"""


def run(folder, *arguments, launcher=()):
    (folder / "train.py").write_text(TRAIN + arguments[0])
    command = [sys.executable, *launcher, "-m", "rapt", "run", "train.py", *arguments[1:]]
    env = os.environ | {"PYTHONPATH": str(Path(rapt.__file__).parents[1])}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)


@pytest.fixture
def in_this_process(tmp_path, monkeypatch):
    """Lets `rapt run` take over this process for one test, without switching anything on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_run, "_switch_on", lambda is_child: None)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    (tmp_path / "folder").mkdir()
    for name in ("__main__.py", "script.py"):
        (tmp_path / "folder" / name).write_text(DESCRIBE)
    yield
    sys.modules.pop("folder", None)


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("program", ["folder/script.py", "folder", "-m folder", "-m folder.script"])
def test_a_program_starts_as_it_does_under_python(program, capsys):
    words = [*program.split(), "-m", "--help", "--", "a b"]
    assert cli.main(["run", *words]) == 0
    assert capsys.readouterr().out == python(*words)


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("program", ["", "missing.py", "-m missing.part", "-m folder.missing", "."])
def test_a_missing_program_is_named(program, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *program.split()])
    assert program.removeprefix("-m ") in capsys.readouterr().err.partition("error:")[2]


@pytest.mark.usefixtures("in_this_process")
def test_the_errors_of_a_program_pass_through():
    Path("fails.py").write_text("raise ValueError('its own')")
    with pytest.raises(ValueError, match="its own"):
        cli.main(["run", "fails.py"])


def counts_in(text):
    return sorted(int(x.split()[0]) for x in text.splitlines() if "attention_forward" in x)


def test_a_script_and_the_process_that_it_spawns_run_on_rapt(tmp_path):
    main = """
    child = multiprocessing.get_context("spawn").Process(target=work, args=(3,))
    child.start()
    child.join()
    work(2)
    raise SystemExit(7)
"""
    ran = run(tmp_path, main)
    assert (ran.returncode, ran.stdout, counts_in(ran.stderr)) == (7, "", [2, 3]), ran.stderr


def test_each_rank_of_torchrun_reports(tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    main = "    work(1 + int(os.environ['RANK']))"
    ran = run(tmp_path, main, launcher=f"{torchrun} {rendezvous}".split())
    assert (ran.returncode, counts_in(ran.stderr)) == (0, [1, 2]), ran.stderr
    assert "rapt run, rank 0" in ran.stderr
    assert "rapt run, rank 1" in ran.stderr
