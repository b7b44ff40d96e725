"""What each input type costs in accuracy: 4096 queries and keys, 4 heads of 128.

The error is the root mean square of the output's, over that of the output. "All" is taken against
float64 attention on the inputs before they were rounded, and "kernel" on the inputs after.
The first 512 queries are compared.
"""

import torch
from torch import Tensor

import rapt
from rapt import reference

ROWS = 512
FP8 = torch.float8_e4m3fn
TYPES = {
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "fp8 cache, bfloat16 queries": (torch.bfloat16, FP8),
    "fp8": (FP8, FP8),
}


def data() -> dict[str, list[Tensor]]:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 4096, 4, 128, dtype=torch.float64)
    return {
        "normal": [q, k, v],
        "peaked": [4 * q, k, v],
        "outliers": [x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 1e-3) for x in (q, k, v)],
    }


def rounded(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """x in this type, and for fp8 the scale that makes each head's largest element 448."""
    if dtype != FP8:
        return x.to(dtype), None
    descale = x.abs().amax((1, 3)).float() / 448
    return (x / descale[:, None, :, None]).to(FP8), descale


def errors(exact: list[Tensor], q_type: torch.dtype, kv_type: torch.dtype) -> list[float]:
    inputs, scales = zip(*map(rounded, exact, (q_type, kv_type, kv_type)), strict=True)
    descale = scales if kv_type == FP8 else None
    out = rapt.attention(*inputs, descale=descale)[:, :ROWS].double()
    q, k, v = (x.double() for x in inputs)
    before = reference.attention(exact[0][:, :ROWS], *exact[1:])[0]
    after = reference.attention(q[:, :ROWS], k, v, descale=descale)[0]
    return [float((out - expected).norm() / expected.norm()) for expected in (before, after)]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sets = {name: [x.to(device) for x in tensors] for name, tensors in data().items()}
    print(f"{f'% on {device}: all (kernel)':28}", *(f"{name:>14}" for name in sets))
    for name, types in TYPES.items():
        found = (errors(tensors, *types) for tensors in sets.values())
        print(f"{name:28}", *(f"{100 * a:.2g} ({100 * b:.2g})".rjust(14) for a, b in found))


if __name__ == "__main__":
    main()
