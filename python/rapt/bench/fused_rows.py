"""The rotary embedding and the cross-entropy loss as workloads."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import rapt
from rapt import accuracy
from rapt.bench.rows import _SAMPLED_ELEMENTS, _RowWorkload
from rapt.bench.workload import Forward


class RotaryWorkload(_RowWorkload):
    """(b, s, h, d), turned by halves with float32 tables. `norm` adds an RMS norm with a weight."""

    _EPS = 1e-6

    def __init__(
        self,
        device: torch.device,
        s: int,
        d: int,
        b: int = 1,
        h: int = 1,
        norm: bool = False,
        dtype: str = "bfloat16",
    ) -> None:
        super().__init__(device, (b, s, h, d), dtype)
        if norm:
            self.inputs.append(torch.randn_like(self.dout[0, 0, 0], requires_grad=True))
        angles = 7 * torch.rand(s, d // 2, device=device)
        self.tables = cos, sin = angles.cos(), angles.sin()
        self.eps = self._EPS if norm else None
        self.sample = (slice(-1, None), slice(1 + _SAMPLED_ELEMENTS // (h * d)))

        def fused(x: Tensor, weight: Tensor | None = None) -> Tensor:
            return rapt.rotary(x, cos, sin, norm_weight=weight, eps=self.eps)

        def plain(x: Tensor, weight: Tensor | None = None) -> Tensor:
            y = x if weight is None else functional.rms_norm(x, (d,), weight, self._EPS)
            first, second, rest = y.split([d // 2, d // 2, d % 2], -1)
            along, across = cos[:, None], sin[:, None]
            turned = [first * along - second * across, second * along + first * across]
            return torch.cat([*turned, rest] if d % 2 else turned, -1).to(x.dtype)

        self.fused, self.plain = fused, plain

    def expect(self, x: Tensor, dy: Tensor) -> dict[str, accuracy.Expected]:
        inputs = dict(zip(("x", "norm_weight"), (x, *self.inputs[1:]), strict=False))
        expected = accuracy.expect_rotary(inputs, *self.tables, dy, eps=self.eps)
        return {name.replace("norm_", ""): value for name, value in expected.items()}


class CrossEntropyWorkload(_RowWorkload):
    """The mean loss of (rows, classes) logits."""

    def __init__(
        self, device: torch.device, rows: int, classes: int, dtype: str = "bfloat16"
    ) -> None:
        super().__init__(device, (rows, classes), dtype)
        self.dout = torch.ones((), device=device)
        self.target = torch.randint(classes, (rows,), device=device)
        self.sample = (slice(None, None, 1 + rows * classes // _SAMPLED_ELEMENTS),)
        self.fused = partial(rapt.cross_entropy, target=self.target)
        self.plain = lambda x: functional.cross_entropy(x.float(), self.target)

    def forward(self, contender: str) -> Forward:
        if contender == "copy":
            raise NotImplementedError("moves more bytes than a loss does")
        return super().forward(contender)

    def expect(self, x: Tensor, dy: Tensor) -> dict[str, accuracy.Expected]:
        return accuracy.expect_cross_entropy(x, self.target[self.sample], dy, reduction="sum")

    def check(self, contender: str, forward: Forward) -> list[str]:
        (x,), loss = self.inputs, forward()
        (dx,) = torch.autograd.grad(loss, x, self.dout)
        step = 1 + 8 * _SAMPLED_ELEMENTS // x.shape[1]
        parts = zip(x.detach().split(step), self.target.split(step), strict=True)
        losses = [functional.cross_entropy(z.double(), t, reduction="none") for z, t in parts]
        exact = torch.cat(losses).mean()
        expected = self.expect(x[self.sample], self.dout / len(x))
        expected["y"] = accuracy.Expected(exact, 2**-20 * (1 + exact))
        wrong = [] if dx.isfinite().all() else ["dx: not finite"]
        return wrong + accuracy.mismatches({"y": loss, "dx": dx[self.sample]}, expected)
