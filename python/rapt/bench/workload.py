"""What an operation provides in order to be raced."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Forward = Callable[[], Tensor]


def parse_shape(text: str) -> dict[str, Any]:
    """'s=512 causal dtype=float16' gives {'s': 512, 'causal': True, 'dtype': 'float16'}."""
    fields: dict[str, Any] = {}
    for word in text.split():
        name, equals, value = word.partition("=")
        if value.replace(".", "", 1).isdecimal():
            fields[name] = float(value) if "." in value else int(value)
        else:
            fields[name] = value if equals else True
    return fields


class Workload(ABC):
    """One operation on one set of tensors. A subclass is made from (device, **shape)."""

    inputs: list[Tensor]  # Those that get a gradient; none, if the workload does not train.
    dout: Tensor
    flops: dict[str, float]  # Of "forward" and "training", where they are worth reporting.

    @abstractmethod
    def forward(self, contender: str) -> Forward:
        """The call by "rapt" or by a peer. Raises NotImplementedError if it has none."""

    @abstractmethod
    def check(self, contender: str, forward: Forward) -> list[str]:
        """What is wrong with the results of this call and of its backward pass."""

    def compile(self) -> None:
        """Compiles Rapt's kernels. Several workloads do so at once, each in its own thread."""
        for call in self.passes(self.forward("rapt")).values():
            call()

    def passes(self, forward: Forward) -> dict[str, Callable[[], object]]:
        """The calls to time: "forward" and, if the workload trains, "training"."""
        if not self.inputs:
            return {"forward": forward}
        return {
            "forward": forward,
            "training": lambda: torch.autograd.grad(forward(), self.inputs, self.dout),
        }
