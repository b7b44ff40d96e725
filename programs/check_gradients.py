"""Checks the results of `rapt-attention backward` against PyTorch's.

    python programs/check_gradients.py rapt-attention backward --head-size 128

Each result may stray from float64 by three times as much as PyTorch's own does in the same type,
plus one rounding of its largest value. dq and dk, which can cancel to zero, also get 16 float32
roundings of their sums over absolute values. For a gradient of fewer than 64 elements, PyTorch's
error is the largest over eight draws of dout. The exit status is 1 if a result strays further.
"""

import argparse
import json
import math
import shutil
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


def for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def scaled_scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ for_each_head(k, q).mT / math.sqrt(q.shape[-1])


def probabilities_of(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    scores = scaled_scores(q, k)
    if causal:
        masked = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(masked, -math.inf)
    return scores.softmax(-1)


def by_pytorch(inputs: list[Tensor], causal: bool, dtype: torch.dtype) -> dict[str, Tensor]:
    """The output and the gradients, with every step rounded to `dtype`."""
    q, k, v, dout = (x.to(dtype, copy=True).requires_grad_() for x in inputs)
    out = probabilities_of(q, k, causal) @ for_each_head(v, q)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout)
    results = {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}
    return {name: x.double().cpu() for name, x in results.items()}


def errors_of_pytorch(
    inputs: list[Tensor], causal: bool, dtype: torch.dtype, exact: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The largest error of each result. A further draw gives dout's elements random signs."""
    plain = by_pytorch(inputs, causal, dtype)
    errors = {name: (plain[name] - x).abs().max() for name, x in exact.items()}
    small = [name for name, x in exact.items() if x.numel() < 64]
    generator = torch.Generator().manual_seed(0)
    *qkv, dout = inputs
    for _ in range(7 if small else 0):
        signs = torch.randint(2, dout.shape, generator=generator).to(dout) * 2 - 1
        wide, plain = (by_pytorch([*qkv, dout * signs], causal, t) for t in (torch.float64, dtype))
        for name in small:
            errors[name] = errors[name].maximum((plain[name] - wide[name]).abs().max())
    return errors


def before_cancelling(inputs: list[Tensor], causal: bool) -> dict[str, float]:
    """The largest elements of dq and dk if every term of theirs were positive."""
    probabilities = probabilities_of(inputs[0], inputs[1], causal)
    q, k, v, dout = (x.abs().requires_grad_() for x in inputs)
    terms = probabilities * (dout @ for_each_head(v, q).mT)
    dscores = terms + probabilities * terms.sum(-1, keepdim=True)
    dq, dk = torch.autograd.grad(scaled_scores(q, k), (q, k), dscores)
    return {"dq": float(dq.max()), "dk": float(dk.max())}


def check(folder: Path) -> bool:
    problem = json.loads((folder / "problem.json").read_text())
    dtype = getattr(torch, problem["dtype"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [load(folder, name, problem).to(device) for name in ("q", "k", "v", "dout")]
    results = by_pytorch(inputs, problem["causal"], torch.float64)
    plain_errors = errors_of_pytorch(inputs, problem["causal"], dtype, results)
    sizes = before_cancelling(inputs, problem["causal"])
    passed = True
    for name, exact in results.items():
        error = (load(folder, name, problem) - exact).abs().max()
        allowed = 3 * plain_errors[name] + torch.finfo(dtype).eps * exact.abs().max()
        allowed += 16 * 2**-24 * sizes.get(name, 0)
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
    if shutil.which(command[0]) is None:
        parser.error(f"{command[0]} is not a program; give its path")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "tensors")
        if status := subprocess.run([*command, "--no-check", "--save", folder]).returncode:
            return status
        return 0 if check(folder) else 1


if __name__ == "__main__":
    sys.exit(main())
