"""Attention's output and its tangent, from tangents of q, k and v, as a workload."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt import accuracy
from rapt.bench.attention import AttentionWorkload
from rapt.bench.workload import Forward


class TangentWorkload(AttentionWorkload):
    """Its call gives the tangent. PyTorch's fused kernels have none, so no peer runs."""

    def __init__(
        self,
        device: torch.device,
        s: int,
        d: int,
        b: int = 1,
        h: int = 1,
        causal: bool = False,
        dtype: str = "bfloat16",
    ) -> None:
        super().__init__(device, s=s, d=d, b=b, h=h, causal=causal, dtype=dtype, inference=True)
        self.tangents = {name: torch.randn_like(self.arguments[name]) for name in "qkv"}
        self.flops = {"forward": 3 * self.flops["forward"]}

    def _attend(self, varied: dict[str, Tensor]) -> Any:
        arguments: dict[str, Any] = self.arguments | varied
        return rapt.attention(**arguments)

    def _both(self) -> tuple[Tensor, ...]:
        primals = {name: self.arguments[name] for name in self.tangents}
        return torch.func.jvp(self._attend, (primals,), (self.tangents,))

    def forward(self, contender: str) -> Forward:
        if contender != "rapt":
            raise NotImplementedError("has no forward-mode derivative")
        return lambda: self._both()[1]

    def compile(self) -> None:
        """PyTorch allows only one thread in forward mode, so the check compiles instead."""

    def check(self, contender: str, forward: Forward) -> list[str]:
        primals, tangents = (
            {name: self._sample(name, tensors[name]) for name in self.tangents}
            for tensors in (self.arguments, self.tangents)
        )
        expected = accuracy.expect_tangents(primals | {"causal": self.shape.causal}, tangents)
        results = zip(("out", "out_tangent"), self._both(), strict=True)
        return accuracy.mismatches({name: self._sample("q", x) for name, x in results}, expected)
