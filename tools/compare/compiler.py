"""Turns a kernel into its instructions with NVRTC and nvdisasm, and keeps them on disk."""

import ctypes
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .trees import Failure, run

INCLUDE = re.compile(rb'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Kernel:
    """Two are equal if the compiler is given the same."""

    entry: str = field(compare=False)
    text: bytes
    options: tuple[str, ...]
    headers: tuple[tuple[str, bytes], ...]


def headers_of(text: bytes, files: Mapping[str, bytes]) -> tuple[tuple[str, bytes], ...]:
    """Those of a tree's files that `text` includes, directly or not."""
    found: dict[str, bytes] = {}
    unread = [text]
    while unread:
        for name in map(bytes.decode, INCLUDE.findall(unread.pop())):
            if name not in found and (header := files.get(f"src/{name}")) is not None:
                found[name] = header
                unread.append(header)
    return tuple(sorted(found.items()))


def instructions(listing: str) -> str:
    """The output of nvdisasm, with no names: each label or function becomes its line's number."""
    lines: list[str] = []
    places: dict[str, int] = {}
    for line in listing.splitlines():
        if instruction := re.match(r"\s*/\*[0-9a-f]+\*/(.*);", line):
            lines.append(" ".join(instruction[1].split()))
        elif line.endswith(":"):
            places[line[:-1]] = len(lines) + 1
    text = "\n".join(lines) + "\n"
    return re.sub(r"`\(([^)]*)\)", lambda name: f"line {places.get(name[1], name[1])}", text)


def find_in_packages(pattern: str) -> str | None:
    return next((str(path) for folder in sys.path for path in Path(folder).glob(pattern)), None)


class Compiler:
    def __init__(self, cache: Path) -> None:
        library = os.environ.get("RAPT_NVRTC") or find_in_packages("nvidia/*/lib/libnvrtc.so.*")
        self.nvdisasm = shutil.which("nvdisasm") or find_in_packages("triton/*/nvidia/bin/nvdisasm")
        if not library or not Path(library).is_file():
            raise Failure("comparing SASS needs NVRTC: set RAPT_NVRTC to a libnvrtc.so")
        if not self.nvdisasm:
            raise Failure("comparing SASS needs nvdisasm, on the PATH or in PyTorch's Triton")
        # NVRTC asks for its companion by name alone.
        for companion in Path(library).parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(companion))
        self.nvrtc = ctypes.CDLL(library)
        self.identity = Path(library).stat().st_size, run(self.nvdisasm, "--version")
        self.cache = cache
        cache.mkdir(parents=True, exist_ok=True)

    def path_of(self, kernel: Kernel) -> Path:
        inputs = self.identity, kernel.text, kernel.options, kernel.headers
        return self.cache / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]}.sass"

    def sass(self, kernel: Kernel) -> Path:
        """The file that holds the kernel's instructions."""
        path = self.path_of(kernel)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=self.cache) as folder:
                draft = Path(folder) / "kernel"
                draft.write_bytes(self.cubin(kernel))
                text = instructions(run(self.nvdisasm, "--print-code", draft).decode())
                if not text.strip():
                    raise Failure(f"nvdisasm shows no instruction in {kernel.entry}")
                draft.write_text(text)
                draft.rename(path)
        return path

    def cubin(self, kernel: Kernel) -> bytes:
        def strings(values: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
            return (ctypes.c_char_p * len(values))(*values)

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(self.nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            getattr(self.nvrtc, f"nvrtcGet{what}")(program, buffer)
            return buffer.raw

        program = ctypes.c_void_p()
        names = strings([name.encode() for name, _ in kernel.headers])
        texts = strings([text for _, text in kernel.headers])
        # --no-cache changes no instruction, and NVRTC before 12.9 refuses it.
        options = strings([x.encode() for x in kernel.options if x != "--no-cache"])
        create = self.nvrtc.nvrtcCreateProgram
        create(ctypes.byref(program), kernel.text, b"rapt_kernel.cu", len(names), texts, names)
        try:
            if self.nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
                log = fetch("ProgramLog").rstrip(b"\0").decode()
                raise Failure(f"NVRTC could not compile {kernel.entry}:\n{log}")
            return fetch("CUBIN")
        finally:
            self.nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
