"""Stand-ins for tensors that a model makes only to hand them to the attention function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt._private import tree_map


class Lazy:
    """Acts as a tensor of four axes, which it builds only if a model uses its values.

    It is no subclass of Tensor, because autograd's saved-tensor hooks would strip that off.
    """

    ndim = 4

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    def tensor(self) -> Tensor:
        raise NotImplementedError

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __getitem__(self, index: Any) -> Any:
        return self.tensor()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        args, kwargs = tree_map(as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def as_tensor(value: Any) -> Any:
    return value.tensor() if isinstance(value, Lazy) else value


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Lazy, *args: Any) -> Any:
        return getattr(self.tensor(), name)(*(as_tensor(x) for x in args))

    return method


# Python looks for operators on the class, and never through `__getattr__`.
_BINARY = ("add", "sub", "mul", "truediv")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "bool", "len", "iter", "setitem")
for _name in (*(side + x for x in _BINARY for side in ("", "r", "i")), *_OTHERS):
    setattr(Lazy, f"__{_name}__", _forwarded(f"__{_name}__"))
