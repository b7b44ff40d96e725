"""The sources of a commit or of the working tree, and the programs built from them."""

import io
import os
import subprocess
import sys
import tarfile
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
LIBRARY_TYPES = "tests/cpp/cuda/random_calls/library_types.hpp"


class Failure(Exception):
    """The comparison could not be made."""


class Report(NamedTuple):
    summary: str
    differences: list[str]


def run(*command: object, env: dict[str, str] | None = None, ok: Container[int] = (0,)) -> bytes:
    """The command's standard output. `env` adds to the environment."""
    words = [str(word) for word in command]
    ran = subprocess.run(words, cwd=ROOT, env=os.environ | (env or {}), capture_output=True)
    if ran.returncode not in ok:
        output = (ran.stdout[-4000:] + ran.stderr[-4000:]).decode(errors="replace")
        raise Failure(f"{' '.join(words)} ended with status {ran.returncode}\n{output}")
    return ran.stdout


def files_of(commit: str | None) -> dict[str, bytes]:
    if commit is None:
        listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        names = [name for name in listing.decode().split("\0") if (ROOT / name).is_file()]
        return {name: (ROOT / name).read_bytes() for name in names}
    with tarfile.open(fileobj=io.BytesIO(run("git", "archive", commit))) as archive:
        return {x.name: file.read() for x in archive if (file := archive.extractfile(x))}


def first_version(name: str) -> bytes:
    added = run("git", "log", "--diff-filter=A", "--format=%H", "--", name).decode().split()
    return run("git", "show", f"{added[-1]}:{name}") if added else (ROOT / name).read_bytes()


def mirror(files: dict[str, bytes], folder: Path) -> None:
    """Touches only the files that differ, so that the next build repeats nothing."""
    for path in list(folder.rglob("*")):
        if path.is_file() and str(path.relative_to(folder)) not in files:
            path.unlink()
    for name, content in files.items():
        path = folder / name
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


class Tree:
    def __init__(self, commit: str | None, folder: Path) -> None:
        self.name = commit or "the working tree"
        self.files = files_of(commit)
        if LIBRARY_TYPES not in self.files:
            self.files[LIBRARY_TYPES] = first_version(LIBRARY_TYPES)
        self.source = folder / "source"
        self.programs = folder / "build"

    def build(self, jobs: int) -> None:
        mirror(self.files, self.source)
        # The CUDA headers may come from NVIDIA's wheels.
        wheels = ";".join(f"{path}/nvidia/cu13" for path in sys.path)
        options = ["-GNinja", f"-DTREE={self.source}", f"-DCUDAToolkit_ROOT={wheels}"]
        run("cmake", "-S", Path(__file__).parent, "-B", self.programs, *options)
        run("cmake", "--build", self.programs, "-j", jobs, "-t", "compile_check", "record_calls")
