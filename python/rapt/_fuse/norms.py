"""Swaps hand-written RMS norms and layer norms.

Each kind of call is probed when it is first made, so a module may change its settings, types or
device after `fuse`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rapt import _composite
from rapt._call import Flat
from rapt._fuse import classes, probing
from rapt._fuse.probing import MismatchError, is_ordinary, setting_of
from rapt._norm import RMS_EPS, layer_norm, rms_norm
from rapt._private import is_autocasting
from rapt._report import count_fallback

_PARAMETERS = ("weight", "bias")
_ALLOWED = probing.ARITHMETIC | {"mean", "var", "pow", "square", "sqrt", "rsqrt", "reciprocal"}
_PYTORCH_NORMS = frozenset(("layer_norm", "rms_norm"))
_ROW_SIZES = (1.0, 30.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8)  # The small ones show eps.


class _Form(NamedTuple):
    centred: bool
    eps: float
    adds_one: bool  # To the weight, as Gemma does.

    def formula(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        weight = weight.float() + 1 if self.adds_one else weight
        return _composite.norm(x, weight, bias, self.centred, self.eps, None, None, torch.float32)


@functools.cache
def _setting_names(kind: Any) -> tuple[str, ...]:
    return tuple(sorted(classes.names_used(kind).difference(_PARAMETERS)))


def _parameters(module: nn.Module, kind: Any) -> Flat:
    used = classes.names_used(kind)
    return tuple(getattr(module, name, None) if name in used else None for name in _PARAMETERS)


def _form_of(module: nn.Module, kind: Any, axes: int, width: int, dtype: torch.dtype) -> _Form:
    """Raises `MismatchError` unless the module is a norm of such inputs."""
    settings = probing.settings_of(module, _setting_names(kind))
    parameters = _parameters(module, kind)
    if not all(x is None or (isinstance(x, Tensor) and x.shape == (width,)) for x in parameters):
        raise MismatchError("its parameters are not one row")
    dtypes = (dtype, *(x if x is None else x.dtype for x in parameters))
    return _probe(kind, settings, axes, width, dtypes)


@functools.lru_cache(1024)
@probing.isolated()
def _probe(kind: Any, settings: Flat, axes: int, width: int, dtypes: Flat) -> _Form:
    mode = probing.Restricted(_ALLOWED | _PYTORCH_NORMS)

    def run(x: Tensor, *parameters: Any) -> Any:
        double = probing.double(kind, settings, **dict(zip(_PARAMETERS, parameters, strict=True)))
        return mode.run(kind.forward, double, x)

    rows = (len(_ROW_SIZES), *(2,) * (axes - 2))
    x, *parameters = probing.samples((*rows, width), (width,), (width,))
    sizes = torch.tensor(_ROW_SIZES, dtype=x.dtype).view(-1, *(1,) * (axes - 1))
    inputs: list[Any] = [(x + 0.5) * sizes]
    inputs += [None if t is None else p for p, t in zip(parameters, dtypes[1:], strict=True)]
    found = run(*inputs)
    centrings = (False, True) if dtypes[2] is None else (True,)
    epsilons = [eps for eps in dict.fromkeys([*mode.floats, 0.0, RMS_EPS]) if 0 <= eps < 1]
    offsets = (False,) if dtypes[1] is None else (False, True)
    for form in itertools.starmap(_Form, itertools.product(centrings, epsilons, offsets)):
        leaves = [x, *(p for p in inputs[1:] if p is not None)]
        if probing.agree([found], [form.formula(*inputs)], leaves):
            inputs[0] = x + 0.5
            typed: list[Any] = [
                p if p is None else p.to(t) for p, t in zip(inputs, dtypes, strict=True)
            ]
            if probing.roughly_agree([run(*typed)], [form.formula(*typed)]):
                return form
            break
    raise MismatchError(probing.DIFFERENT)


def _plan(module: nn.Module, kind: Any, x: Tensor) -> Flat | str:
    """The form and result type of one kind of call, or why it is left."""
    if x.dim() < 2 or not x.shape[-1] or not probing.is_supported(x, *_parameters(module, kind)):
        return "Rapt does not take its types, shapes or device"
    try:
        form = _form_of(module, kind, x.dim(), x.shape[-1], x.dtype)
    except MismatchError as error:
        return str(error)
    with probing.unobserved():
        dtype = kind.forward(module, x.new_ones((1,) * (x.dim() - 1) + x.shape[-1:])).dtype
    if dtype not in probing.FLOATS:
        return f"its result is {dtype}"
    return *form, x.shape[-1:], None if dtype == x.dtype else dtype


def run(x: Tensor, weight: Any, bias: Any, plan: Flat, scale: Any = None, shift: Any = None) -> Any:
    centred, eps, adds_one, shape, dtype = plan
    if adds_one:
        weight = weight.float() + 1
    if centred:
        return layer_norm(x, shape, weight, bias, eps, scale=scale, shift=shift, out_dtype=dtype)
    return rms_norm(x, shape, weight, eps, scale=scale, shift=shift, out_dtype=dtype)


def _run_in_memory_order(x: Tensor, weight: Any, bias: Any, plan: Flat) -> Any:
    """Elementwise code keeps the order of the axes in memory, and a later `view` may need that."""
    strides = x.stride()
    if strides[-1] != 1 or 0 in strides:
        return None
    axes = range(len(strides))
    order = [*sorted(axes[:-1], key=lambda i: -strides[i]), axes[-1]]
    return run(x.permute(order), weight, bias, plan).permute([*map(order.index, axes)])


def _forward_of(kind: Any) -> Callable[..., Any]:
    original, names, calls_pytorch = kind.forward, _setting_names(kind), _calls_pytorch(kind)
    has_weight, has_bias = (name in classes.names_used(kind) for name in _PARAMETERS)
    plans: dict[Flat, Flat | str] = {}

    def plan_of(self: Any, x: Tensor) -> Flat:
        """The weight, the bias, and the plan: None for a call that is not ordinary."""
        weight = getattr(self, "weight", None) if has_weight else None
        bias = getattr(self, "bias", None) if has_bias else None
        if not is_ordinary((x, weight, bias)):
            return weight, bias, None
        key = (
            (x.dtype, x.dim(), x.shape[-1:], setting_of(x)),
            weight is None or (weight.dtype, weight.shape),
            bias is None or (bias.dtype, bias.shape),
            *map(vars(self).get, names),
        )
        try:
            plan = plans[key]
        except KeyError:
            plan = plans[key] = _plan(self, kind, x)
        except TypeError:
            plan = "one of its settings is not a plain value"
        return weight, bias, plan

    def typed(self: Any, x: Tensor, dtype: torch.dtype | None) -> Any:
        # Under autocast PyTorch's norm runs on Rapt whatever the type, so that a checkpoint's
        # repetition saves the same tensors after a hook has gone.
        if calls_pytorch and not (is_autocasting() and x.is_contiguous()):
            return original(self, x)
        weight, bias, plan = plan_of(self, x)
        y = None
        if isinstance(plan, str):
            count_fallback("fused norm", plan)
        elif plan is not None:
            if dtype is not None and x.dtype in (dtype, torch.float32):
                plan = (*plan[:-1], dtype)
            try:
                y = (run if x.is_contiguous() else _run_in_memory_order)(x, weight, bias, plan)
            except ValueError:  # A checkpoint that is mapped into memory may be misaligned.
                count_fallback("fused norm", "Rapt does not take its tensors")
        return original(self, x) if y is None else y

    vars(typed)["plan_of"] = plan_of
    return classes.of_one_tensor(original, typed)


def _calls_pytorch(kind: Any) -> bool:
    return not _PYTORCH_NORMS.isdisjoint(classes.names_used(kind))


def _mismatch(module: nn.Module, kind: Any) -> str:
    weight = _parameters(module, kind)[0]
    width = weight.shape[-1] if isinstance(weight, Tensor) and weight.dim() else None
    if width is None:
        shape = vars(module).get("normalized_shape")
        width = shape[-1] if isinstance(shape, tuple) and shape else 16
    dtype = getattr(weight, "dtype", None) if _calls_pytorch(kind) else None  # It may not mix them.
    try:
        _form_of(module, kind, 3, width, dtype if dtype in probing.FLOATS else torch.float32)
    except MismatchError as error:
        return str(error)
    return ""


def is_pytorchs(module: nn.Module) -> bool:
    """Whether it is PyTorch's norm of the last axis and no more, and could be swapped."""
    kind = classes.own_class(module)
    if not _calls_pytorch(kind) or next(module.children(), None) is not None:
        return False
    return not classes.obstacle(module, _forward_of) and not _mismatch(module, kind)


def is_norm(module: nn.Module) -> bool:
    return hasattr(classes.typed_forward(module), "plan_of") or is_pytorchs(module)


def install(module: nn.Module) -> str:
    return classes.install(module, _forward_of)


def _try(module: nn.Module, kind: Any) -> str:
    if _calls_pytorch(kind):
        return "it calls PyTorch's norm, which rapt.enable() routes"
    return _mismatch(module, kind) or install(module)


def swap(model: nn.Module) -> Iterator[classes.Finding]:
    for module in model.modules():
        kind = classes.own_class(module)
        is_leaf = next(module.children(), None) is None
        if is_leaf and classes.names_used(kind) & {"mean", "var", *_PYTORCH_NORMS}:
            reason = _try(module, kind)
            if not reason or "norm" in kind.__name__.lower():
                yield "norm", module, reason
