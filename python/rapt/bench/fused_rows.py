"""The fused norms, the rotary embedding and the cross-entropy loss as workloads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import rapt
from rapt import accuracy
from rapt.bench.rows import _SAMPLED_ELEMENTS, _RowWorkload, float_type
from rapt.bench.workload import Forward


class FusedNormWorkload(_RowWorkload):
    """A norm of (b, s, width) with a weight. `residual` and `out` are the types of the residual and
    of y. `modulated` adds a scale and a shift for each of the b samples."""

    _EPS = 1e-5

    def __init__(
        self,
        device: torch.device,
        s: int,
        width: int,
        b: int = 1,
        rms: bool = False,
        residual: str = "",
        modulated: bool = False,
        out: str = "",
        dtype: str = "bfloat16",
    ) -> None:
        super().__init__(device, (b, s, width), dtype)
        x, y_type = self.dout, float_type("out", out or dtype)
        given = {"weight": x[0, 0]} | ({"scale": x[:, :1], "shift": x[:, :1]} if modulated else {})
        self.seeds = [x.to(y_type)]
        if residual:
            given["residual"] = x.to(float_type("residual", residual))
            self.seeds.append(torch.randn_like(x + given["residual"]))
        self.inputs += [torch.randn_like(t, requires_grad=True) for t in given.values()]
        self.names, self.rms = ("x", *given), rms
        self.sample = (slice(None), slice(None, None, 1 + x.numel() // _SAMPLED_ELEMENTS))

        def fused(x: Tensor, *others: Tensor) -> Any:
            norm: Any = rapt.rms_norm if rms else rapt.layer_norm
            named = dict(zip(given, others, strict=True))
            return norm(x, width, **named, eps=self._EPS, out_dtype=y_type)

        def plain(x: Tensor, weight: Tensor, *others: Tensor) -> Any:
            total = x + others[-1] if residual else x
            wide = torch.promote_types(total.dtype, y_type)
            norm = functional.rms_norm if rms else functional.layer_norm
            y = norm(total.to(wide), (width,), weight.to(wide), eps=self._EPS)
            y = (y * (1 + others[0].to(wide)) + others[1] if modulated else y).to(y_type)
            return (y, total) if residual else y

        self.fused, self.plain = fused, plain

    def forward(self, contender: str) -> Forward:
        if contender == "copy":
            raise NotImplementedError("moves other bytes than a fused norm does")
        return super().forward(contender)

    def passes(self, forward: Forward) -> dict[str, Callable[[], object]]:
        return {
            "forward": forward,
            "training": lambda: torch.autograd.grad(forward(), self.inputs, self.seeds),
        }

    def _sampled(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {n: t[self.sample] if t.shape == self.dout.shape else t for n, t in tensors.items()}

    def expect(self, x: Tensor, dy: Tensor) -> dict[str, accuracy.Expected]:
        inputs = self._sampled(dict(zip(self.names, self.inputs, strict=True)))
        dsum = self.seeds[1][self.sample] if "residual" in inputs else None
        return accuracy.expect_norm(inputs, dy, dsum, eps=self._EPS, centred=not self.rms)

    def check(self, contender: str, forward: Forward) -> list[str]:
        dy = torch.zeros_like(self.seeds[0])
        dy[self.sample] = self.seeds[0][self.sample]
        found: Any = forward()
        outputs = [found] if isinstance(found, Tensor) else found
        gradients = torch.autograd.grad(outputs, self.inputs, [dy, *self.seeds[1:]])
        results = dict(zip(("y", "sum"), outputs, strict=False))
        results |= {f"d{name}": g for name, g in zip(self.names, gradients, strict=True)}
        wrong = [f"{name}: not finite" for name, t in results.items() if not t.isfinite().all()]
        expected = self.expect(self.inputs[0][self.sample], dy[self.sample])
        return wrong + accuracy.mismatches(self._sampled(results), expected)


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
