"""What an operation provides in order to be raced."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Forward = Callable[[], Tensor]


def _value(text: str) -> int | float | str:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def parse_shape(text: str) -> dict[str, Any]:
    """'s=512 causal dtype=float16' gives {'s': 512, 'causal': True, 'dtype': 'float16'}."""
    words = (word.partition("=") for word in text.split())
    return {name: _value(value) if equals else True for name, equals, value in words}


def check_fields(fields: dict[str, Any], taker: Callable[..., object]) -> None:
    """Holds a shape to the parameters of `taker`. A size may be 0 only if that is its default."""
    known = {name: x for name, x in inspect.signature(taker).parameters.items() if name != "device"}
    for name, value in fields.items():
        if name not in known:
            raise ValueError(f"{name} is not a field of this shape, which has {', '.join(known)}")
        kind, least = known[name].annotation, int(known[name].default != 0)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ValueError(f"{name} is {value!r}, but must be of type {kind.__name__}")
        if kind is int and value < least:
            raise ValueError(f"{name} is {value}, but must be at least {least}")
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in fields:
            raise ValueError(f"{name} is missing, but this shape needs it")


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
