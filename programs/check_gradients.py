"""Checks the results of `rapt-attention backward` against PyTorch's.

    python programs/check_gradients.py rapt-attention backward --head-size 128

Each result may stray from float64 by three times as much as PyTorch's own does in the same type,
plus one rounding of its largest value. The exit status is 1 if one strays further.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def load(folder: Path, name: str, problem: dict[str, Any]) -> Tensor:
    """One saved tensor, as (batch, heads, rows, columns)."""
    heads = problem["kv_heads" if name in ("k", "v", "dk", "dv") else "heads"]
    columns = problem["head_size" if name in ("q", "k", "dq", "dk") else "head_size_v"]
    data = bytearray((folder / f"{name}.f32").read_bytes())
    values = torch.frombuffer(data, dtype=torch.float32)
    return values.view(problem["sequences"], -1, heads, columns).transpose(1, 2)


def by_pytorch(inputs: list[Tensor], causal: bool, dtype: torch.dtype) -> dict[str, Tensor]:
    """The output and the gradients, with every step rounded to `dtype`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v, dout = (x.to(device, dtype, copy=True).requires_grad_() for x in inputs)
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ keys.mT / math.sqrt(q.shape[-1])
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=device).triu(1)
        scores = scores.masked_fill(hidden, -math.inf)
    out = scores.softmax(-1) @ values
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout)
    results = {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}
    return {name: x.double().cpu() for name, x in results.items()}


def check(folder: Path) -> bool:
    problem = json.loads((folder / "problem.json").read_text())
    dtype = getattr(torch, problem["dtype"])
    inputs = [load(folder, name, problem) for name in ("q", "k", "v", "dout")]
    plain = by_pytorch(inputs, problem["causal"], dtype)
    passed = True
    for name, exact in by_pytorch(inputs, problem["causal"], torch.float64).items():
        error = (load(folder, name, problem) - exact).abs().max()
        allowed = 3 * (plain[name] - exact).abs().max() + torch.finfo(dtype).eps * exact.abs().max()
        right = bool(error <= allowed)
        print(f"{name} is {'right' if right else 'WRONG'}: error {error:.3g}, limit {allowed:.3g}")
        passed &= right
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    command = parser.parse_args().command
    if "backward" not in command:
        parser.error("give the program, then the mode backward, then any options")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "tensors")
        if status := subprocess.run([*command, "--no-check", "--save", folder]).returncode:
            return status
        return 0 if check(folder) else 1


if __name__ == "__main__":
    sys.exit(main())
