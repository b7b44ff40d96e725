"""Every private name of PyTorch that the package uses, each with its reason.

The reason is a time, measured with PyTorch 2.11 on an x86-64 host, or that no public name does the
same. Importing this module looks up only the names that every call needs. The others are looked up
when they are first used, so one that PyTorch has renamed cannot break `import rapt`.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import forward_ad

# 0.12 us on every call. Asking `torch.is_autocast_enabled` about both devices takes 0.38 us.
is_autocasting = torch._C._is_any_autocast_enabled
# Nothing public says whether code runs under vmap, grad or another transform of torch.func.
is_in_func_transform = torch._C._are_functorch_transforms_active


def is_in_forward_ad() -> bool:
    """0.05 us. `forward_ad.unpack_dual` takes 0.44 us for each tensor."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether code runs under a transform of torch.func, or forward-mode differentiation."""
    return is_in_func_transform() or forward_ad._current_level >= 0


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its support for torch.func: 5.3 us a call in place of 8.0 us."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# No public name does what the rest of this module does.


def version(x: Tensor) -> int:
    """How often x was changed in place. Inference tensors and compiled code have no such count."""
    return x._version


def current_stream(gpu: int) -> int:
    """Its handle. `torch.cuda.current_stream` would make an object in every call."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def has_tracing_mode() -> bool:
    """Whether a dispatch mode makes fake tensors or records a graph."""
    keys = torch._C._TorchDispatchModeKey
    return any(map(torch._C._get_dispatch_mode, (keys.FAKE, keys.PROXY)))


def functional_base(x: Tensor) -> Tensor | None:
    """While a compiler traces writes in place: the tensor that x is a view of, or x. Else None."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._subclasses.functional_tensor import FunctionalTensor

    if not isinstance(x, FunctionalTensor):
        return None
    return x if (base := get_base(x)) is None else base


def skip_negative_key() -> Any:
    """A context in which operators get lazily negated tensors as they are."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Negative))


def is_in_subgraph() -> bool:
    """Whether torch.compile is tracing the body of a checkpoint, a `torch.cond` or the like."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


# As `torch.compiler.assume_constant_result`, which would import the compiler with this package.
is_in_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def untracked_view(x: Tensor) -> Tensor:
    """x's memory as a tensor that autograd does not take for a view. `clone` would copy it."""
    return torch.ops.aten._unsafe_view(x, x.shape)


def ragged_axis(nested: Any) -> int:
    return nested._ragged_idx


def known_lengths(nested: Any) -> dict[str, Any]:
    """The extreme lengths that a nested tensor has cached. Finding them would wait for the GPU."""
    return {"min_seqlen": nested._maybe_min_seqlen, "max_seqlen": nested._maybe_max_seqlen}


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


@contextlib.contextmanager
def outside_modes_and_transforms() -> Iterator[None]:
    with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def is_functionalizing() -> bool:
    """Whether code runs under `torch.func.functionalize`."""
    kinds = [x.key() for x in torch._C._functorch.get_interpreter_stack() or ()]
    return torch._C._functorch.TransformType.Functionalize in kinds


def function_modes() -> list[Any]:
    """The active TorchFunctionModes, except the one behind `torch.set_default_device`."""
    from torch.utils._device import DeviceContext

    modes = torch.overrides._get_current_function_mode_stack()
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]


def sdp_choice_unobserved(*arguments: Any, enable_gqa: bool) -> int:
    """`sdp_choice`, straight from the device's code, as PyTorch's attention asks for it.

    By way of the dispatcher, modes would see the question, vmap has no rule for it, and fake CPU
    tensors get "math".
    """
    key = torch._C.DispatchKey.CUDA if arguments[0].is_cuda else torch._C.DispatchKey.CPU
    choose = torch.ops.aten._fused_sdp_choice.default._op_dk
    with torch._C.DisableTorchFunction():
        return choose(key, *arguments, enable_gqa=enable_gqa)


# An ordinary call needs none of these. Code that is hot, or that torch.compile traces, must look
# them up once, with `from rapt._private import NAME`.
_ON_DEMAND = {
    # The original, whatever torch.nn.functional holds, and the back end that it would choose.
    "PYTORCH_ATTENTION": "torch._C:_nn.scaled_dot_product_attention",
    "sdp_choice": "torch:_fused_sdp_choice",
    "has_function_modes": "torch._C:_is_torch_function_mode_enabled",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",  # Also of a tensor that wraps a fake one.
    # The subclasses of Tensor that Rapt accepts.
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "NestedTensor": "torch.nested._internal.nested_tensor:NestedTensor",
    # Runs a callback while Dynamo traces, with the fake tensors of the caller's variables.
    "comptime": "torch._dynamo.comptime:comptime",
    # The tables in which Dynamo and TorchScript look up PyTorch's functions.
    "index_functions_for_dynamo": "torch._dynamo.trace_rules:get_torch_obj_rule_map",
    "register_script_builtin": "torch.jit._builtins:_register_builtin",
    # A GEMM with its activation in the epilogue, as PyTorch's fused encoder layer runs it.
    "addmm_activation": "torch:_addmm_activation",
    # Checks a condition on the GPU without waiting for it.
    "assert_async": "torch:_assert_async",
    # Maps over nested containers, and torch.compile can trace it.
    "tree_map": "torch.utils._pytree:tree_map",
}

# The functions that `rapt.enable()` replaces and that have no public hook, as (module, name): the
# inference fast paths of torch.nn's layers, and the start of a non-reentrant checkpoint.
FUSED_ATTENTION = (torch, "_native_multi_head_attention")
FUSED_ENCODER_LAYER = (torch, "_transformer_encoder_layer_fwd")
CHECKPOINT_GENERATOR = (torch.utils.checkpoint, "_checkpoint_without_reentrant_generator")


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_ON_DEMAND[name])
