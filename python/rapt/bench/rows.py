"""Softmax and the norms as workloads."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import rapt
from rapt import accuracy
from rapt.bench.workload import Forward, Workload

PEERS = ("eager", "compiled", "copy")

_SAMPLED_ELEMENTS = 2**21


def float_type(field: str, name: str) -> torch.dtype:
    if name not in ("float16", "bfloat16", "float32"):
        raise ValueError(f"{field} is {name!r}, but must be float16, bfloat16 or float32")
    return getattr(torch, name)


class _Copy(torch.autograd.Function):
    """Moves as many bytes as a row operation must, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.parameters = parameters
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        return dy + ctx.saved_tensors[0], *ctx.parameters


class _RowWorkload(Workload):
    """Results are checked on a sample of rows. The check's `dout` is zero outside it."""

    fused: Callable[..., Tensor]  # Both take `inputs`.
    plain: Callable[..., Tensor]
    sample: tuple[slice, ...]

    def __init__(self, device: torch.device, shape: tuple[int, ...], dtype: str) -> None:
        self.dout = torch.randn(shape, device=device, dtype=float_type("dtype", dtype))
        self.inputs = [torch.randn_like(self.dout, requires_grad=True)]
        self.flops = {}

    @abstractmethod
    def expect(self, x: Tensor, dy: Tensor) -> dict[str, accuracy.Expected]:
        """The results for the sampled rows."""

    def forward(self, contender: str) -> Forward:
        if contender == "compiled":
            torch.compiler.reset()  # Or later shapes would meet the limit on recompilation.
            return partial(torch.compile(self.plain, dynamic=False), *self.inputs)
        calls = {"rapt": self.fused, "eager": self.plain, "copy": _Copy.apply}
        if contender not in calls:
            raise NotImplementedError(f"has no such operation; try --peers {','.join(PEERS)}")
        return partial(calls[contender], *self.inputs)

    def check(self, contender: str, forward: Forward) -> list[str]:
        if contender == "copy":
            return []
        dy = torch.zeros_like(self.dout)
        dy[self.sample] = self.dout[self.sample]
        y = forward()
        dx, *others = torch.autograd.grad(y, self.inputs, dy)
        wrong = [
            f"{name}: not finite" for name, x in (("y", y), ("dx", dx)) if not x.isfinite().all()
        ]
        results = {"y": y[self.sample], "dx": dx[self.sample]}
        results.update(zip(("dweight", "dbias"), others, strict=False))
        expected = self.expect(self.inputs[0][self.sample], dy[self.sample])
        return wrong + accuracy.mismatches(results, expected)


class SoftmaxWorkload(_RowWorkload):
    """(b, h, s, sk) scores. `mask` leaves out a random fifth of them, the same for every head."""

    def __init__(
        self,
        device: torch.device,
        s: int,
        sk: int,
        b: int = 1,
        h: int = 1,
        mask: bool = False,
        causal: bool = False,
        dtype: str = "bfloat16",
    ) -> None:
        super().__init__(device, (b, h, s, sk), dtype)
        self.mask = torch.rand(b, 1, s, sk, device=device) >= 0.2 if mask else None
        self.options: dict[str, Any] = {"scale": 0.125, "causal": causal}
        # The last rows of a causal matrix are a causal matrix themselves.
        self.sample = (slice(-1, None), slice(-1, None), slice(-1 - _SAMPLED_ELEMENTS // sk, None))
        self.fused = partial(rapt.softmax, mask=self.mask, **self.options)

        masked = None if self.mask is None else ~self.mask
        if causal:
            later = torch.ones(s, sk, dtype=torch.bool, device=device).triu(sk - s + 1)
            masked = later if masked is None else masked | later

        def plain(x: Tensor) -> Tensor:
            x = x * self.options["scale"]
            return (x if masked is None else x.masked_fill(masked, -math.inf)).softmax(-1)

        self.plain = plain

    def expect(self, x: Tensor, dy: Tensor) -> dict[str, accuracy.Expected]:
        mask = None if self.mask is None else self.mask[self.sample]
        return accuracy.expect_softmax(x, dy, mask, **self.options)


class NormWorkload(_RowWorkload):
    """Layer norm with a weight and a bias, or with `rms`, RMS norm with a weight."""

    _EPS = 1e-5

    def __init__(
        self,
        device: torch.device,
        rows: int,
        width: int,
        rms: bool = False,
        dtype: str = "bfloat16",
    ) -> None:
        super().__init__(device, (rows, width), dtype)
        self.rms = rms
        self.inputs += [torch.randn_like(self.dout[0], requires_grad=True) for _ in range(2 - rms)]
        self.sample = (slice(None, None, 1 + rows * width // _SAMPLED_ELEMENTS),)

        def over_last_axis(module: Any) -> Callable[..., Tensor]:
            norm = module.rms_norm if rms else module.layer_norm
            return lambda x, *parameters: norm(x, (width,), *parameters, eps=self._EPS)

        self.fused, self.plain = over_last_axis(rapt), over_last_axis(functional)

    def expect(self, x: Tensor, dy: Tensor) -> dict[str, accuracy.Expected]:
        inputs = dict(zip(("x", "weight", "bias"), (x, *self.inputs[1:]), strict=False))
        return accuracy.expect_norm(inputs, dy, eps=self._EPS, centred=not self.rms)
