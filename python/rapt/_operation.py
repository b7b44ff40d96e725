"""The glue between PyTorch and any operation of the extension.

An operator costs several times as much as a small kernel launch, so an eager call on ordinary
tensors bypasses PyTorch's dispatcher: it is "direct". Anything that has to see the call (a
compiler, a dispatch mode, a tensor subclass, a function transform) gets it in torch.ops.rapt.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling, is_dynamo_compiling

from rapt import _core, _private
from rapt._call import Flat, check_tensors, parameter_name
from rapt._dtensor import has_dtensor, is_dtensor
from rapt._private import is_transformed

library = torch.library.Library("rapt", "FRAGMENT")


def direct_route(tensors: Flat) -> bool | None:
    """Whether autograd must record a call on these tensors; None if the dispatcher must see it."""
    return None if is_dynamo_compiling() else _core.direct_route(tensors)


def is_direct(tensors: Flat) -> bool:
    """Whether a call on these tensors may bypass the dispatcher."""
    return direct_route(tensors) is not None


def is_eager(tensors: Flat) -> bool:
    """Whether this call would be direct but for modes that only observe, such as a FLOP counter.

    What autograd saves may depend on this and not on `is_direct`: a checkpoint repeats a call
    outside the mode, and requires the same tensors.
    """
    if is_compiling() or is_transformed() or torch.jit.is_tracing():
        return False
    return not _private.has_tracing_mode() and _core.are_plain(tensors)


def needs_formula() -> bool:
    """Whether this backward pass is itself being differentiated or transformed."""
    return torch.is_grad_enabled() or is_transformed()


def formula_gradients(formula: Any, tensors: Flat, needs: Flat, cotangents: Any) -> Flat:
    """The gradients of `formula(*tensors)` that `needs` asks for, inside a backward pass."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the derivatives partial where one tensor depends on another.
        inputs: Flat = tuple(x if x is None else x.view_as(x) for x in tensors)
        results = formula(*inputs)
    wanted = [x for x, needed in zip(inputs, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(results, wanted, cotangents, create_graph=differentiable))
    return tuple(next(found) if needed else None for needed in needs)


def keep(ctx: Any, *tensors: Tensor | None) -> None:
    """Saves tensors for both modes. Under vmap, PyTorch needs the two lists to be the same."""
    ctx.save_for_backward(*tensors)
    if _private.is_in_forward_ad():
        ctx.save_for_forward(*tensors)


def _may_have_tangents(tensors: Flat) -> bool:
    floats = [x for x in tensors if x is not None and x.is_floating_point()]
    return not _private.shows_tangents() or any(unpack_dual(x).tangent is not None for x in floats)


def _map(function: Any, *results: Any) -> Any:
    """Maps over results that are one tensor each, or a sequence of tensors each."""
    is_single = isinstance(results[0], Tensor)
    return function(*results) if is_single else type(results[0])(map(function, *results))


class Operation:
    """A subclass describes an operation. Its one instance registers the operator and routes calls.

    A call is two tuples, `tensors` and `options`, each in the order of `table`. The operator takes
    them in that order too, except that parameters with a default come last. A table whose first row
    is a `Tensor[]` has no other tensor: `tensors` is that list, and all of it is differentiable.
    """

    name: str
    table: tuple[str, ...]  # The parameters, as a schema declares them.
    keywords = ""  # Declarations of the operator's keyword-only parameters.
    results = "Tensor"
    differentiable: tuple[str, ...] = ()  # The tensors that `differentiate` gives gradients of.
    supports_vmap = True

    def run(self, tensors: Flat, options: Flat) -> Any:
        """Calls the extension. A result that is not wanted may be None."""
        raise NotImplementedError

    def run_operator(self, tensors: Flat, options: Flat) -> Any:
        """The operator's implementation. It gives an empty tensor in place of None."""
        results = self.run(tensors, options)
        return _map(lambda x: results[0].new_empty(0) if x is None else x, results)

    def fake(self, tensors: Flat, options: Flat) -> Any:
        """The operator's results without their values. Sizes may be symbolic."""
        return tensors[0].new_empty(tensors[0].shape)

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Any) -> None:
        """Saves tensors for `differentiate`, which finds the options in `ctx.options`."""

    def run_and_save(self, ctx: Any, tensors: Flat, options: Flat) -> Any:
        """The forward pass of an eager call that autograd records."""
        results = self.run(tensors, options)
        self.save(ctx, tensors, options, results)
        return results

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        """A gradient or None for each differentiable tensor. `needs` says which are wanted."""
        raise NotImplementedError

    def push_forward(self, ctx: Any, tangents: Flat) -> Any:
        """The results' tangents, from a tangent or None for each differentiable tensor."""
        raise NotImplementedError(f"{self.name} has no forward-mode derivative (jvp)")

    def run_transformed(self, tensors: Flat, options: Flat, **keywords: bool) -> Any:
        """The call under torch.func, where the derivative of an operator does not work."""
        if not self.differentiable:
            return self.call_operator(tensors, options, **keywords)
        # The transforms would unpack a tuple or a dict, but pass any other object through.
        call = SimpleNamespace(operation=self, options=options, keywords=keywords)
        return _Transformed.apply(*tensors, call)

    def run_mapped(self, mapped: Flat, stacks: Flat, options: Flat, **keywords: bool) -> Any:
        """Under vmap. Every tensor has the mapped axis first; `mapped` says which came with it."""
        size = next(x for x in stacks if x is not None).shape[0]
        samples = (tuple(x if x is None else x[i] for x in stacks) for i in range(size))
        results = (self.call_operator(tensors, options, **keywords) for tensors in samples)
        return _map(lambda *each: torch.stack(each), *results)

    def run_sharded(self, tensors: Flat, options: Flat, **keywords: bool) -> Any:
        """The call on DTensors."""
        slot = [is_dtensor(x) for x in tensors].index(True)
        name = self.tensor_names[0 if self._takes_list else slot]
        raise TypeError(f"{name} is a DTensor, but {self.name} takes only local tensors")

    # The rest is the same for every operation.

    def call(self, tensors: Flat, options: Flat = ()) -> Any:
        """Runs the operation by the shortest route."""
        recorded = None if is_dynamo_compiling() else _core.direct_route(tensors)
        if recorded is None:
            return self.dispatch(tensors, options)
        if recorded and self.differentiable:
            return self.record(tensors, options)
        return self.run(tensors, options)

    def record(self, tensors: Flat, options: Flat, *extra: Any) -> Any:
        """The eager route, under autograd. `run_and_save` gets the `extra` arguments."""
        return _apply_eager(*self.pick_differentiable(tensors), (self, tensors, options, extra))

    def dispatch(self, tensors: Flat, options: Flat, **keywords: bool) -> Any:
        """The route through the dispatcher."""
        if not self._takes_list:
            check_tensors(tensors, self.tensor_names, self._required)
        if has_dtensor(tensors):
            return self.run_sharded(tensors, options, **keywords)
        if not is_compiling() and is_transformed():
            return self.run_transformed(tensors, options, **keywords)
        if self.differentiable and _private.is_in_forward_ad() and _may_have_tangents(tensors):
            # The operator would count them as 0. This makes torch.compile break the graph.
            raise NotImplementedError(f"{self.name} cannot be compiled with these tangents")
        return self.call_operator(tensors, options, **keywords)

    def call_operator(self, tensors: Flat, options: Flat, **keywords: bool) -> Any:
        return self.operator(*self.spread(tensors, options), **keywords)

    def spread(self, tensors: Flat, options: Flat) -> Flat:
        """The operator's arguments."""
        call = (list(tensors), *options) if self._takes_list else (*tensors, *options)
        return tuple([call[i] for i in self._order])

    def split(self, arguments: Flat) -> tuple[Flat, Flat]:
        """Undoes `spread`. The dispatcher leaves out final arguments that have their defaults."""
        given = dict(zip(self._order, arguments, strict=False))
        call: Flat = tuple(map(given.get, range(len(self._order))))
        count = len(self.tensor_names)
        return tuple(call[0]) if self._takes_list else call[:count], call[count:]

    def __init__(self) -> None:
        tensors = [row for row in self.table if row.startswith("Tensor")]
        rows = tensors + [row for row in self.table if row not in tensors]
        declared = sorted(self.table, key=lambda row: "=" in row)
        self._order = tuple(map(rows.index, declared))
        self._takes_list = tensors[0].startswith("Tensor[]")
        self._required = next((i for i, row in enumerate(tensors) if "?" in row), len(tensors))
        self.tensor_names = tuple(map(parameter_name, tensors))
        self._slots = tuple(map(self.tensor_names.index, self.differentiable))
        parameters = ", ".join([*declared, "*", self.keywords] if self.keywords else declared)
        self.schema = f"({parameters}) -> {self.results}"
        self._register()

    def _register(self) -> None:
        def spread_out(method: Any) -> Any:
            return lambda *arguments, **keywords: method(*self.split(arguments), **keywords)

        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)  # It reads any strides.
        library.define(self.name + self.schema, tags=tags)
        library.impl(self.name, spread_out(self.run_operator), "CompositeExplicitAutograd")
        self.operator = getattr(torch.ops.rapt, self.name).default
        torch.library.register_fake(self.operator, spread_out(self.fake), lib=library)
        self.accept_negated_views(self.operator)
        if self.supports_vmap:
            torch.library.register_vmap(self.operator, self._vmap, lib=library)
        if self.differentiable:
            torch.library.register_autograd(
                self.operator, self._backward, setup_context=self._setup, lib=library
            )

    def accept_negated_views(self, operator: Any) -> None:
        """Replaces PyTorch's rule for lazily negated tensors, which goes wrong in two ways.

        It takes the copy of a tensor that is written to for the result. And it leaves a `clone` in
        a traced graph, which Inductor 2.11 compiles to a copy of the memory.
        """

        def run(*arguments: Any, **keywords: bool) -> Any:
            tensors, options = self.split(arguments)
            for name, x in zip(self.tensor_names, tensors, strict=False):
                if f"!) {name}," in self.schema.replace("?", "") and x is not None and x.is_neg():
                    raise ValueError(
                        f"{name} is a lazily negated view, but its memory is written to; "
                        f"use {name}.resolve_neg() from the start"
                    )
            if any(map(_private.is_fake, tensors)):
                with _private.skip_negative_key():
                    return operator(*arguments, **keywords)
            resolved = tuple(x if x is None else x.resolve_neg() for x in tensors)
            return operator(*self.spread(resolved, options), **keywords)

        library.impl(operator, run, "Negative")

    def _vmap(self, info: Any, in_axes: Flat, *arguments: Any, **keywords: bool) -> tuple[Any, int]:
        (tensors, options), axes = self.split(arguments), self.split(in_axes)[0]
        stacks = list(tensors)
        for i, (x, axis) in enumerate(zip(tensors, axes, strict=True)):
            if x is not None:
                stacks[i] = (
                    x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
                )
        if info.batch_size > 0:
            mapped = tuple(axis is not None for axis in axes)
            return self.run_mapped(mapped, tuple(stacks), options, **keywords), 0

        # Even empty results must depend on the inputs, whose gradients are then zero.
        zero = sum(x.sum() for x in stacks if x is not None and x.requires_grad)

        def empty(result: Tensor) -> Tensor:
            stack = result.new_empty(0, *result.shape)
            return stack + zero if stack.is_floating_point() else stack

        example = tuple(x if x is None else x.new_empty(x.shape[1:]) for x in stacks)
        return _map(empty, self.fake(example, options, **keywords)), 0

    def pick_differentiable(self, items: Flat) -> Flat:
        return items if self._takes_list else tuple([items[slot] for slot in self._slots])

    def gradients_by_slot(self, ctx: Any, requires: Flat, cotangents: Flat) -> Flat:
        """`differentiate`, with an item of `requires` and of the result for every tensor."""
        needs = tuple(map(bool, self.pick_differentiable(requires)))
        gradients = self.differentiate(ctx, needs, cotangents)
        found = dict(zip(self._slots, gradients, strict=False))
        return gradients if self._takes_list else tuple(map(found.get, range(len(requires))))

    def _setup(self, ctx: Any, inputs: Flat, output: Any, keyword_only_inputs: Any = None) -> None:
        tensors, ctx.options = self.split(inputs)
        self.save(ctx, tensors, ctx.options, output)

    def _backward(self, ctx: Any, *cotangents: Any) -> Flat:
        gradients = self.gradients_by_slot(ctx, self.split(ctx.needs_input_grad)[0], cotangents)
        return self.spread(gradients, (None,) * len(ctx.options))


class _Eager(torch.autograd.Function):
    """Its inputs are the differentiable tensors, and then the whole call."""

    # A separate setup_context would make every call inspect the signature of forward.
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        operation, tensors, options, extra = inputs[-1]
        ctx.operation, ctx.options = operation, options
        return operation.run_and_save(ctx, tensors, options, *extra)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Flat:
        return (*ctx.operation.differentiate(ctx, ctx.needs_input_grad[:-1], cotangents), None)


_apply_eager = _private.eager_apply(_Eager)


class _Transformed(torch.autograd.Function):
    """Its inputs are all the tensors, then the rest of the call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        call = inputs[-1]
        return call.operation.call_operator(inputs[:-1], call.options, **call.keywords)

    @staticmethod
    def setup_context(ctx: Any, inputs: Flat, output: Any) -> None:
        ctx.operation, ctx.options = inputs[-1].operation, inputs[-1].options
        ctx.operation.save(ctx, inputs[:-1], ctx.options, output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Flat:
        return (*ctx.operation.gradients_by_slot(ctx, ctx.needs_input_grad[:-1], cotangents), None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        if _private.is_forward_ad_nested():  # PyTorch would drop the outer tangents here.
            raise NotImplementedError(
                "attention has no jvp inside another jvp; make one of the two a vjp, as "
                "torch.func.hessian does"
            )
        return ctx.operation.push_forward(ctx, ctx.operation.pick_differentiable(tangents[:-1]))
