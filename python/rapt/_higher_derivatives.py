"""Attention's second and higher derivatives, from the plain formula, one chunk at a time.

Queries do not interact, so a derivative of any order is a sum over chunks of queries. The sum is
one node of the graph, which saves only its inputs. Its backward pass is another such sum, of the
formula differentiated once more. So no order holds the scores of more than one chunk.

Tensors go by key. A key is the name of a tensor of the call, "dout", "dlse" or "dweights". A
cotangent has the key of the tensor that it is shaped like, followed by a slash and the order of the
derivative.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rapt import _chunks, _composite
from rapt._call import DIFFERENTIABLE, Flat, Options, Tensors
from rapt._private import is_in_forward_ad

Keyed = dict[str, Any]

# The formula does not take these. Any other option that it lacks raises a TypeError.
_NOT_FOR_FORMULA = frozenset(
    ("swap_strides", "deterministic", "return_max_scores", "keeps_residual", "values_are_keys")
) | {"dout", "dlse", "dweights"}


def _name(key: str) -> str:
    return key.partition("/")[0]


def _for_formula(call: Keyed) -> Keyed:
    arguments = {
        key: x for key, x in call.items() if key not in _NOT_FOR_FORMULA and "/" not in key
    }
    if (shape := arguments.pop("packed_mask_shape", None)) is not None:
        sparse, window = arguments.pop("sparse_mask", None), arguments.pop("mask_window", ())
        arguments["mask"] = _composite.unpacked(call["mask"], shape, sparse, *window)
    return arguments


def _attend(call: Keyed) -> Keyed:
    """The output and the LSE, under the keys of their cotangents."""
    out, lse = _composite.attention(**_for_formula(call))
    return {"dout": out.to(call["dout"].dtype), "dlse": lse}


def _weigh(call: Keyed) -> Keyed:
    """The weights, in the shape and type of their cotangent."""
    like = call["dweights/0"]
    (weights,) = _composite.attention(**_for_formula(call), return_weights=True)
    if like.shape[-3] == 1:
        weights = weights.mean(-3, keepdim=True)
    padding = (0, like.shape[-1] - weights.shape[-1], 0, like.shape[-2] - weights.shape[-2])
    return {"dweights": torch.nn.functional.pad(weights, padding).to(like.dtype)}


@dataclass(frozen=True)
class _Derivative:
    """A function of a call's tensors. Each result is shaped like the tensor that has its key."""

    formula: Callable[[Keyed], Keyed]
    results: tuple[str, ...]
    order: int
    options: Keyed
    chunks: list[_chunks.Chunk]

    def pulled_back(self, inputs: Iterable[str], seeds: dict[str, str]) -> "_Derivative":
        """The gradients of `inputs`. `seeds` has the key of each result's cotangent."""
        keys = tuple(inputs)

        def formula(call: Keyed) -> Keyed:
            def seeded(varied: Keyed) -> Keyed:
                results = self.formula(call | varied)
                return {key: results[key] for key in seeds}

            pull_back = torch.func.vjp(seeded, {key: call[key] for key in keys})[1]
            cotangents = {key: call[seed] for key, seed in seeds.items()}
            return pull_back(cotangents, retain_graph=torch.is_grad_enabled())[0]

        return replace(self, formula=formula, results=keys, order=self.order + 1)

    def gradients(self, tensors: Keyed, needed: list[str], cotangents: Keyed) -> Keyed:
        """Pulls the cotangents of some results back to the tensors that are `needed`."""
        if not (needed and cotangents):
            return {}
        seeds = {key: f"{key}/{self.order}" for key in cotangents}
        tensors = tensors | {seeds[key]: x for key, x in cotangents.items()}
        return self.pulled_back(needed, seeds).evaluate(tensors)

    def evaluate(self, tensors: Keyed) -> Keyed:
        with torch.autocast(tensors["q"].device.type, enabled=False):
            if not self.chunks:
                return self.formula(self.options | tensors)
            if is_in_forward_ad():  # Tangents pass through the loop, which keeps nothing for them.
                return self.summed(tensors)
            results = _Summed.apply(self, " ".join(tensors), *tensors.values())
        return dict(zip(self.results, results, strict=True))

    def summed(self, tensors: Keyed) -> Keyed:
        """The results, added up over the chunks in float32."""
        call, totals = self.options | tensors, {}
        for chunk in self.chunks:
            parts = {key: chunk.take(_name(key), x, call) for key, x in tensors.items()}
            parts = {key: x.float() if x.is_floating_point() else x for key, x in parts.items()}
            for key, part in self.formula(call | parts | chunk.placement(call)).items():
                if key not in totals:  # Made from a part, it is mapped wherever vmap maps those.
                    totals[key] = part.new_zeros(tensors[key].shape)
                chunk.add(_name(key), totals[key], part, call)
        return {key: totals[key].to(tensors[key].dtype) for key in self.results}


class _Summed(torch.autograd.Function):
    """`_Derivative.summed`. Its keys come as one string, since torch.func would unpack a tuple."""

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: _Derivative, keys: str, *tensors: Tensor) -> Flat:
        return tuple(derivative.summed(dict(zip(keys.split(), tensors, strict=True))).values())

    @staticmethod
    def setup_context(ctx: Any, inputs: Flat, output: Flat) -> None:
        ctx.derivative, ctx.keys = inputs[0], inputs[1].split()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Flat:
        needed = [key for key, x in zip(ctx.keys, ctx.needs_input_grad[2:], strict=True) if x]
        found = ctx.derivative.gradients(
            _present(ctx.keys, ctx.saved_tensors),
            needed,
            _present(ctx.derivative.results, cotangents),
        )
        return None, None, *map(found.get, ctx.keys)


def _present(keys: Iterable[str], values: Flat) -> Keyed:
    return {key: x for key, x in zip(keys, values, strict=True) if x is not None}


def second_derivatives(
    call: tuple[Tensors, Options],
    dout: Tensor,
    dlse: Tensor | None,
    needed: Iterable[str],
    cotangents: Flat,
) -> dict[str, Tensor]:
    """Pulls `cotangents` of the first derivatives back to the call's tensors, dout and dlse."""
    seeds = _present(("dout", "dlse"), (dout, dlse))
    tensors, options = (
        _present(Tensors._fields, call[0]) | seeds,
        _present(Options._fields, call[1]),
    )
    # The operator returns an empty tensor for a gradient that was not needed.
    wanted = {
        name: cotangent
        for name, cotangent in _present(DIFFERENTIABLE, cotangents).items()
        if name in tensors and tensors[name].is_floating_point() and cotangent.numel() > 0
    }
    attention = _Derivative(_attend, tuple(seeds), 0, options, _chunks.plan(options | tensors))
    first = attention.pulled_back(wanted, {key: key for key in seeds})
    return first.gradients(tensors, [name for name in needed if name in tensors], wanted)


def pushed_forward(call: tuple[Tensors, Options], out: Tensor, tangents: Flat) -> Flat:
    """The tangents of the output and of the LSE.

    <seeds, J tangents> is <J^T seeds, tangents>, and they are its gradients by the seeds.
    """
    rows = out.detach().select(-1, 0).float()
    dlse = torch.zeros_like(rows if call[1].layout == "bhsd" and out.dim() > 3 else rows.mT)
    dout = torch.zeros_like(out)
    found = second_derivatives(call, dout, dlse, ("dout", "dlse"), tangents)
    return found.get("dout", dout), found.get("dlse", dlse)


def _weights_of(call: tuple[Tensors, Options]) -> tuple[_Derivative, Keyed]:
    tensors, options = _present(Tensors._fields, call[0]), _present(Options._fields, call[1])
    return _Derivative(_weigh, ("dweights",), 0, options, _chunks.plan(options | tensors)), tensors


def weights(call: tuple[Tensors, Options], like: Tensor) -> Tensor:
    """`attention_weights`, in the shape and type of `like`."""
    formula, tensors = _weights_of(call)
    return formula.evaluate(tensors | {"dweights": like, "dweights/0": like})["dweights"]


def gradients_of_weights(
    call: tuple[Tensors, Options], dweights: Tensor, needed: list[str]
) -> dict[str, Tensor]:
    """Pulls a cotangent of `attention_weights` back to the call's tensors."""
    formula, tensors = _weights_of(call)
    return formula.gradients(tensors, needed, {"dweights": dweights})
