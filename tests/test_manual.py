"""The examples in the README and under docs/ run or compile, and their links lead somewhere.

A block that follows the line `<!-- not run: why -->` is left out.
"""

import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import output_of, python

from rapt import cli
from rapt.bench import load_suite

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]*\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# What an example may take for granted.
PYTHON_CONTEXT = """
import torch, rapt
device = torch.device("cpu")
q, k, v = torch.randn(3, 2, 16, 4, 64)
bias, mask = torch.randn(1, 4, 16, 16), torch.rand(2, 1, 16, 16) > 0.2
scores, x, weight = torch.randn(2, 4, 16, 16), torch.randn(3, 4096), torch.ones(4096)
model, batch = torch.nn.TransformerEncoderLayer(64, 2), torch.randn(5, 2, 64)
"""
PAGE_CONTEXT = {
    "rows.md": "bias = torch.zeros(4096)",
    "testing.md": f"import sys; sys.path += ['{ROOT}/tests', '{ROOT}/tests/attention']\n"
    "from cases import *",
}
CPP_CONTEXT = """
#include <algorithm>
#include <iostream>
#include <vector>
rapt::Buffer allocate(std::size_t bytes);
extern std::int64_t batch, length, heads;
extern void *stream, *q, *k, *v, *out, *dout, *dq, *dk, *dv;
extern rapt::View x, y, weight, dx, dy, dweight;
"""


def blocks(page, language):
    found = BLOCK.findall(page.read_text())
    return [code for left_out, kind, code in found if kind == language and not left_out]


def pages_with(language):
    def case(page):
        downloads = "from_pretrained" in "".join(blocks(page, language))
        return pytest.param(page, id=page.name, marks=[pytest.mark.pretrained] * downloads)

    return pytest.mark.parametrize("page", [case(x) for x in PAGES if blocks(x, language)])


@pages_with("python")
def test_python_examples_run_in_order(page, tmp_path):
    code = "\n".join([PYTHON_CONTEXT, PAGE_CONTEXT.get(page.name, ""), *blocks(page, "python")])
    (script := tmp_path / "example.py").write_text(code.replace('"cuda"', '"cpu"'))
    python(script, env={"RAPT_CACHE_DIR": str(tmp_path)})


@pages_with("cpp")
def test_cpp_examples_compile(page):
    """Each is a scope inside the one before, whose names it may use or declare anew."""
    headers = [f"#include <rapt/{path.name}>" for path in sorted(ROOT.glob("include/rapt/*.hpp"))]
    bodies = blocks(page, "cpp")
    code = "\n".join([*headers, CPP_CONTEXT, "void example()", *("{\n" + x for x in bodies)])
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include"]
    output_of(*command, "-xc++", "-", stdin=code + "}" * len(bodies))


@pages_with("sh")
def test_rapt_commands_run(page, monkeypatch, tmp_path):
    """Benchmarks are only listed, from the suites of both devices."""
    monkeypatch.setenv("RAPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("rapt.bench.command.load_suite", both_suites)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = [x for x in shlex.split(line, comments=True) if not re.fullmatch(r"[A-Z_]+=\S*", x)]
        if words[:2] == ["rapt", "bench"]:
            assert cli.main([*words[1:], "--list"]) == 0
        elif words[:1] == ["rapt"] and words[1] != "run":  # That would take over this process.
            assert cli.main(words[1:]) == 0


def both_suites(_device):
    with mock.patch("torch.cuda.get_device_capability"):
        return [x for kind in ("cpu", "cuda") for x in load_suite(torch.device(kind))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\(([\w./-]*)(?:#([\w-]+))?\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
