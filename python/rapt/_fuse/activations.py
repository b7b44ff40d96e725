"""Swaps hand-written activations for PyTorch's kernels. GPT-2's GELU takes eight without this."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rapt._call import Flat
from rapt._fuse import classes, probing
from rapt._fuse.probing import MismatchError

_CURVES = frozenset(("tanh", "erf", "sigmoid"))
_ALLOWED = probing.ARITHMETIC - {"dim", "ndim"} | _CURVES | {"pow"}
_KERNELS = (
    functools.partial(nn.functional.gelu, approximate="tanh"),
    nn.functional.gelu,
    nn.functional.silu,
)


@functools.lru_cache(1024)
@probing.isolated()
def _probe(kind: Any, settings: Flat, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Any:
        return probing.Restricted(_ALLOWED).run(kind.forward, probing.double(kind, settings), x)

    # A row is judged by its largest value, so most are narrow. The two GELUs differ by 5e-4.
    leaf = probing.samples((5, 64))[0]
    x = leaf * torch.tensor([0.01, 1, 1, 3, 30], dtype=leaf.dtype)[:, None]
    for kernel in _KERNELS:
        is_same = probing.agree([run(x)], [kernel(x)], [leaf])
        if is_same and probing.roughly_agree([run(x.to(dtype))], [kernel(x.to(dtype))]):
            return kernel
    raise MismatchError(probing.DIFFERENT)


def _plan(module: nn.Module, kind: Any, x: Tensor) -> Flat | None:
    """The kernel and the result's type."""
    if not probing.is_supported(x):
        return None
    try:
        kernel = _probe(kind, probing.settings_of(module, classes.names_used(kind)), x.dtype)
    except MismatchError:
        return None
    with probing.unobserved():
        return kernel, kind.forward(module, x.new_ones(1)).dtype


def _forward_of(kind: Any) -> Callable[..., Any]:
    original, names = kind.forward, sorted(classes.names_used(kind))
    plans: dict[Flat, Flat | None] = {}

    def typed(self: Any, x: Tensor, dtype: torch.dtype | None) -> Any:
        if not x.dim() or not probing.is_ordinary((x,)):
            return original(self, x)
        key = (x.dtype, probing.setting_of(x), *map(vars(self).get, names))
        try:
            plan = plans[key]
        except KeyError:
            plan = plans[key] = _plan(self, kind, x)
        except TypeError:
            plan = None
        return original(self, x) if plan is None else plan[0](x).to(dtype or plan[1])

    return classes.of_one_tensor(original, typed)


def swap(model: nn.Module) -> Iterator[classes.Finding]:
    for module in model.modules():
        kind = classes.own_class(module)
        names = classes.names_used(kind)
        if names & _CURVES and next(module.children(), None) is None and not module.state_dict():
            try:
                _probe(kind, probing.settings_of(module, names), torch.float32)
            except MismatchError:
                continue
            yield "activation", module, classes.install(module, _forward_of)
