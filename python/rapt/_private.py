"""Every private name of PyTorch that the package uses, each with its reason.

The reason is a time, measured with PyTorch 2.11 on an x86-64 host, or that no public name does the
same. Importing this module looks up only the names that every call needs. The others are looked up
when they are first used, so one that PyTorch has renamed cannot break `import rapt`.
"""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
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


def storage_users(x: Tensor) -> int:
    """How many tensors and other objects share the memory of x."""
    return torch._C._storage_Use_Count(x.untyped_storage()._cdata)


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


def constant_while_compiling(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True
    return function


@constant_while_compiling
def is_in_subgraph() -> bool:
    """Whether torch.compile is tracing the body of a checkpoint, a `torch.cond` or the like."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


@constant_while_compiling
def may_break_in(file: str) -> bool:
    """Whether torch.compile started on code of this file, and may break the graph there."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    root = InstructionTranslator.current_tx()
    is_strict = root.one_graph or root.error_on_graph_break
    return not is_strict and root.f_code.co_filename == file


def never_compiled_alone(function: Any) -> Any:
    """torch.compile traces it as part of a caller's graph, but never starts on it or below it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def devices_with_autocast_rule(name: str) -> tuple[str, ...]:
    """Those of "cpu" and "cuda" on which autocast changes the types of this ATen operator."""
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(x for x in ("cpu", "cuda") if has_rule(f"aten::{name}", f"Autocast{x.upper()}"))


def new_dynamic_size(least: int) -> Any:
    """For a fake result whose size no caller reads. The public one would break Dynamo's graph."""
    from torch._library.fake_impl import allocate_size

    context = torch.library.get_ctx()
    if context._shape_env is None:
        return context.new_dynamic_size(min=least)
    return allocate_size(context._shape_env, least)


class Dynamo:
    """The compiler's state, within a `comptime` callback. Tensors and sizes are fake ones."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._proxies: dict[int, Any] = {}  # By the `id` of their fake values.

    def value(self, name: str) -> Any:
        """A local constant, tensor or number, or tuples and lists of them."""
        variable = self._local(name)
        if variable.is_python_constant():
            return variable.as_python_constant()
        return torch.fx.node.map_aggregate(variable.as_proxy(), self._fake)

    def graph_of(self, function: str, like: str, is_mask: bool) -> tuple[Any, list[Any]]:
        """The graph of a local score or mask function, and the captured values that it takes last.

        `like` names a local tensor with the score's type and device.
        """
        from torch._dynamo.variables import TorchHigherOrderOperatorVariable
        from torch._higher_order_ops.flex_attention import flex_attention

        variable: Any = TorchHigherOrderOperatorVariable.make(flex_attention)
        node, captured = variable.create_wrapped_node(
            self._translator,
            self._local(like),
            self._local(function),
            "mask_fn" if is_mask else "score_mod",
        )
        return self._translator.output.nn_modules[node.node.target], [*map(self._fake, captured)]

    def record(self, function: Any, arguments: Any, options: Any) -> Any:
        """Adds a call of a function, or of a tensor's method, to the graph. Returns its result."""
        result = self._variable(function, arguments, options).as_proxy()
        return torch.fx.node.map_aggregate(result, self._fake)

    def extend(self, name: str, items: list[Any]) -> None:
        """Appends constants and tensors to a local list."""
        from torch._dynamo.variables import ConstantVariable

        for x in items:
            is_tensor = isinstance(x, Tensor)
            item = (
                self._variable("to", (x, x.dtype), {}) if is_tensor else ConstantVariable.create(x)
            )
            self._local(name).call_method(self._translator, "append", [item], {})

    def _local(self, name: str) -> Any:
        return self._context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()

    def _fake(self, proxy: Any) -> Any:
        if not isinstance(proxy, torch.fx.Proxy):
            return proxy
        value = proxy.node.meta["example_value"]
        self._proxies.setdefault(id(value), proxy)
        return value

    def _variable(self, function: Any, arguments: Any, options: Any) -> Any:
        from torch._dynamo.variables.builder import wrap_fx_proxy

        target = function.__name__ if inspect.ismethoddescriptor(function) else function
        kind = "call_method" if isinstance(target, str) else "call_function"
        proxies = torch.fx.node.map_aggregate(
            (arguments, options), lambda x: self._proxies.get(id(x), x)
        )
        proxy = self._translator.output.create_proxy(kind, target, *proxies)
        return wrap_fx_proxy(self._translator, proxy)


def untracked_view(x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """x's memory as a tensor that autograd does not take for a view. `clone` would copy it."""
    return torch.ops.aten._unsafe_view(x, x.shape if shape is None else shape)


def ragged_axis(nested: Any) -> int:
    return nested._ragged_idx


def known_lengths(nested: Any) -> dict[str, Any]:
    """The extreme lengths that a nested tensor has cached. Finding them would wait for the GPU."""
    return {"min_seqlen": nested._maybe_min_seqlen, "max_seqlen": nested._maybe_max_seqlen}


def has_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those of all modules. A FLOP counter's do not count: they read no values."""
    shared = torch.nn.modules.module
    if module._forward_hooks or module._forward_pre_hooks or shared._global_backward_hooks:
        return True
    if module._backward_hooks or module._backward_pre_hooks or shared._global_backward_pre_hooks:
        return True
    for hook in (
        *shared._global_forward_hooks.values(),
        *shared._global_forward_pre_hooks.values(),
    ):
        if getattr(hook, "__module__", None) != "torch.utils.module_tracker":
            return True
    return False


def saved_left_operand(node: Any) -> Any:
    """What the node of a matrix product keeps of it, and the node that made it. Else None."""
    name, slot = {"AddmmBackward0": ("mat1", 1), "MmBackward0": ("self", 0)}.get(
        node.name(), ("", 0)
    )
    return (getattr(node, f"_raw_saved_{name}"), node.next_functions[slot][0]) if name else None


def own_weight(module: torch.nn.Module) -> Tensor | None:
    """`getattr` would make an exception for each module that has none."""
    return module._parameters.get("weight")


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


@contextlib.contextmanager
def outside_modes_and_transforms() -> Iterator[None]:
    with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def _transforms() -> list[str]:
    """Those of torch.func that code runs under, the outermost first."""
    return [x.key().name for x in torch._C._functorch.get_interpreter_stack() or ()]


def is_functionalizing() -> bool:
    """Whether code runs under `torch.func.functionalize`."""
    return "Functionalize" in _transforms()


def is_forward_ad_nested() -> bool:
    return _transforms().count("Jvp") > 1


@constant_while_compiling
def shows_tangents() -> bool:
    """Whether `forward_ad.unpack_dual` finds all the tangents that a tensor has."""
    kinds = _transforms()
    return not kinds or (kinds[-1] == "Jvp" and kinds.count("Jvp") == 1)


def may_record(tensors: Sequence[Tensor | None]) -> bool:
    """Whether autograd may record a call on these tensors, behind whatever transforms hide it."""
    if torch.compiler.is_compiling() or "Grad" in _transforms():
        return True
    return any(x is not None and torch.func.debug_unwrap(x).requires_grad for x in tensors)


def function_modes() -> list[Any]:
    """The active TorchFunctionModes, except the one behind `torch.set_default_device`."""
    from torch.utils._device import DeviceContext

    modes = torch.overrides._get_current_function_mode_stack()
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]


def pop_default_device() -> Any:
    """Pops the mode behind `torch.set_default_device` if it is the only one active. Else None."""
    if not torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_function_stack() > 1:
        return None
    is_device = type(torch._C._get_function_stack_at(0)).__name__ == "DeviceContext"
    return torch._C._pop_torch_function_stack() if is_device else None


def push_function_mode(mode: Any) -> None:
    torch._C._push_on_torch_function_stack(mode)


def sdp_choice_unobserved(*arguments: Any, enable_gqa: bool) -> int:
    """`sdp_choice`, straight from the device's code, as PyTorch's attention asks for it.

    By way of the dispatcher, modes would see the question, vmap has no rule for it, and fake CPU
    tensors get "math".
    """
    key = torch._C.DispatchKey.CUDA if arguments[0].is_cuda else torch._C.DispatchKey.CPU
    choose = torch.ops.aten._fused_sdp_choice.default._op_dk
    with torch._C.DisableTorchFunction():
        return choose(key, *arguments, enable_gqa=enable_gqa)


def call_as_composite(operator: Any, arguments: Any, options: Any) -> Any:
    """What a composite operator would do if no back end had a kernel for it.

    `torch.export` keeps such an operator whole by giving it an autograd kernel in Python.
    """
    kernel = operator.py_kernels.get(torch._C.DispatchKey.Autograd, operator.decompose)
    return kernel(*arguments, **options)


def selective_checkpoint_modes() -> list[type]:
    """The classes that are given a policy, for the forward pass and for its repetition."""
    names = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")
    return [getattr(torch.utils.checkpoint, x) for x in names if hasattr(torch.utils.checkpoint, x)]


def attention_operators() -> list[tuple[Any, tuple[Any, ...]]]:
    """Those that a policy may name, each with stand-ins for what it requires after q, k and v."""
    aten = torch.ops.aten
    return [
        (aten._scaled_dot_product_flash_attention.default, ()),
        (aten._scaled_dot_product_cudnn_attention.default, (None, True)),
        (aten._scaled_dot_product_efficient_attention.default, (None, True)),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, ()),
        (torch.ops.torch_attn._varlen_attn.default, (None, None, 0, 0)),
        (torch.ops.higher_order.flex_attention, ()),
    ]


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
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
}

# The functions that `rapt.enable()` replaces and that have no public hook, as (module, name): the
# inference fast paths of torch.nn's layers, and the start of a non-reentrant checkpoint.
FUSED_ATTENTION = (torch, "_native_multi_head_attention")
FUSED_ENCODER_LAYER = (torch, "_transformer_encoder_layer_fwd")
_GENERATOR = "_checkpoint_without_reentrant_generator"
if hasattr(torch.utils.checkpoint, f"{_GENERATOR}_impl"):  # PyTorch 2.16 calls only this one.
    _GENERATOR += "_impl"
CHECKPOINT_GENERATOR = (torch.utils.checkpoint, _GENERATOR)


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_ON_DEMAND[name])
