"""`rapt.attention_weights`. Below the public function it is an attention call whose v is its k."""

import itertools
from typing import Any

import torch
from torch import Tensor

from rapt import _composite, _core, _higher_derivatives, _ops
from rapt._attention import attention, flatten
from rapt._call import DIFFERENTIABLE, Flat, Options, Tensors, check_tensors, draw_dropout_key
from rapt._operation import Operation, needs_formula

_OTHER_RESULTS = ("return_lse", "return_max_scores")
_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k")
_BIASES = ("bias", "second_bias")


class _Weights(Operation):
    """A head axis of 1 in `shape` asks for the mean."""

    name = "attention_weights"
    table = (*_ops.CALL_TABLE, "SymInt[] shape", "bool float32")
    differentiable = tuple(name for name in DIFFERENTIABLE if name != "v")

    def run(self, tensors: Flat, options: Flat) -> Tensor:
        return _core.weights(tensors, options, *options[-2:])

    run_operator = run

    def fake(self, tensors: Flat, options: Flat) -> Tensor:
        shape, float32 = options[-2:]
        return tensors[0].new_empty(shape, dtype=torch.float32 if float32 else None)

    def save(self, ctx: Any, tensors: Flat, options: Flat, results: Tensor) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)

    def differentiate(self, ctx: Any, needs: Flat, cotangents: Flat) -> Flat:
        if cotangents[0] is None:
            return (None,) * len(needs)
        call = Tensors(*ctx.saved_tensors), Options(*ctx.options[:-2])
        needed = list(itertools.compress(self.differentiable, needs))
        if _is_softmax_of_product(*call, needed) and not needs_formula():
            with torch.autocast(call[0].q.device.type, enabled=False):
                found = _gradients_by_gemms(*call, needed, cotangents[0])
        else:
            found = _higher_derivatives.gradients_of_weights(call, cotangents[0], needed)
        return tuple(map(found.get, self.differentiable))

    def run_mapped(self, mapped: Flat, stacks: Flat, options: Flat, **keywords: bool) -> Any:
        return super().run_mapped(mapped, _ops.with_aligned_masks(mapped, stacks, options), options)


WEIGHTS = _Weights()


def _is_softmax_of_product(tensors: Any, options: Any, needed: list[str]) -> bool:
    """Whether the scores are linear in all that needs a gradient, and every row is in use."""
    return (
        options.softcap is None
        and options.score_mod is None
        and all(getattr(tensors, name) is None for name in _LENGTHS)
        and all(name in ("q", "k", *_BIASES) for name in needed)
    )


def _gradients_by_gemms(
    tensors: Any, options: Any, needed: list[str], dweights: Tensor
) -> dict[str, Tensor]:
    """From each head's weights, in the type of q, which spares the float32 formula."""

    def heads_first(x: Tensor) -> Tensor:
        return x if options.layout == "bhsd" else x.transpose(-2, -3)

    q, k = heads_first(tensors.q), heads_first(tensors.k)
    shape = (*q.shape[:-1], k.shape[-2])
    if dweights.shape[-3] != shape[-3]:
        dweights = dweights / shape[-3]
    probabilities = WEIGHTS.call(tuple(tensors), (*options, shape, False))
    ds = probabilities * dweights.to(q.dtype)
    if options.dropout_p:
        undropped = options._replace(dropout_p=0.0)
        probabilities = WEIGHTS.call(tuple(tensors), (*undropped, shape, False))
    ds.addcmul_(probabilities, ds.sum(-1, keepdim=True), value=-1)

    found = {}
    for name in _BIASES:
        if name in needed:
            bias = getattr(tensors, name)
            found[name] = ds.to(torch.promote_types(ds.dtype, bias.dtype)).sum_to_size(bias.shape)

    def by_key_head(x: Tensor) -> Tensor:
        return (
            x.unflatten(-3, (k.shape[-3], x.shape[-3] // k.shape[-3]))
            .flatten(-3, -2)
            .flatten(0, -3)
        )

    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    ds = by_key_head(ds)
    for name, like, left, right in (("q", q, ds, k), ("k", k, ds.mT, q)):
        if name in needed:
            product = torch.baddbmm(q.new_zeros(()), left, by_key_head(right), beta=0, alpha=scale)
            found[name] = heads_first(product.view(like.shape))
    return found


def _axes(x: Tensor, offsets: Tensor | None, layout: str) -> tuple[tuple[int, ...], int, int]:
    """The batch axes, the heads and the rows. The extension names any wrong shape."""
    *batch, rows, heads, _ = (1,) * (3 - x.dim()) + tuple(x.shape)
    if offsets is not None:
        return (max(offsets.numel() - 1, 0),), heads, rows
    return (tuple(batch), rows, heads) if layout == "bhsd" else (tuple(batch), heads, rows)


def _longest(side: str, given: int | None, tensors: Any, rows: int) -> int:
    name, offsets = f"max_seqlen_{side}", getattr(tensors, f"cu_seqlens_{side}")
    if offsets is None:
        if given is not None:
            raise ValueError(f"{name} is given, but it needs cu_seqlens_{side}")
        return rows
    if given is None:
        lengths = getattr(tensors, f"seqlens_{side}")
        lengths = offsets.flatten().diff() if lengths is None else lengths
        return min(max(int(lengths.max()), 0), rows) if lengths.numel() > 0 else 0
    if not isinstance(given, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, but is of type {type(given).__name__}")
    if given < 0:
        raise ValueError(f"{name} is {given}, but must be at least 0")
    return given


def _of_chosen_keys(tensors: Any, options: Any, shape: Flat, dtype: torch.dtype) -> Tensor:
    """By the formula, which trusts its arguments. So the call itself runs first, to check them."""
    if tensors.page_table is not None or tensors.k.dtype == torch.float8_e4m3fn:
        return WEIGHTS.call(tensors, (*options, shape, False))  # It refuses them.
    with torch.no_grad():
        checked = tuple(x if x is None else x.detach() for x in tensors)
        lse = _ops.forward(checked, options, True)[1].select(-1, 0)
    for side, size in zip("qk", shape[-2:], strict=True):
        if getattr(tensors, f"cu_seqlens_{side}") is not None:
            longest = _longest(side, None, tensors, len(getattr(tensors, side)))
            if longest > size:
                raise _core.BadLengthsError(
                    f"max_seqlen_{side} is {size}, but a sequence has a length of {longest}"
                )
    like = tensors.q.new_zeros((), dtype=dtype).expand(shape)
    weights = _higher_derivatives.weights((tensors, options), like)
    # A GPU marks the rows of a bad list with NaN.
    if (offsets := tensors.cu_seqlens_q) is not None:
        rows = torch.arange(shape[-2], device=lse.device) < offsets.diff()[:, None]
        lse = lse[:, _composite.token_index(offsets[:-1], range(shape[-2]), lse.shape[-1])]
        lse = lse.where(rows, 0).transpose(0, 1)
    is_bad = lse.isnan() if shape[-3] > 1 else lse.isnan().any(-2, keepdim=True)
    return weights.masked_fill(is_bad[..., None], torch.nan)


def attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    average_heads: bool = False,
    dtype: torch.dtype | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Any,
) -> Tensor:
    """The probabilities by which `attention` multiplies the values, after dropout.

    Args:
        q: As in `attention`: float16, bfloat16 or float32.
        k: As in `attention`, and not paged.
        average_heads: Give the mean over the heads, without forming each head's weights.
        dtype: `torch.float32`, or by default the type of q.
        max_seqlen_q: With `cu_seqlens_q`: the result's Sq, which no sequence may exceed. By default
            it is the longest length, and reading that waits for the device.
        max_seqlen_k: The same for Sk.
        **options: Those of `attention`. Dropout needs the `dropout_key` that `attention` was given.

    Returns:
        (..., H, Sq, Sk), or (..., Sq, Sk) if averaged. Packed sequences get a matrix each, as in a
        bias. Hidden scores and unused rows are 0. It is differentiable.
    """
    for name in _OTHER_RESULTS:
        if name in options:
            raise TypeError(f"{name} is not an option of attention_weights")
    if options.get("dropout_p") and options.get("dropout_key") is None:
        raise ValueError(
            f"dropout_key is missing, but dropout_p is {options['dropout_p']}; give attention and "
            "attention_weights the same key"
        )
    tensors, flat_options = flatten(q, k, k, **options)
    check_tensors(tensors)
    named, layout = Tensors(*tensors), options.get("layout", "bshd")
    if dtype not in (None, torch.float32, named.q.dtype):
        raise TypeError(f"dtype is {dtype}, but must be torch.float32 or q's {named.q.dtype}")
    batch, heads, rows = _axes(named.q, named.cu_seqlens_q, layout)
    columns = _axes(named.k, named.cu_seqlens_k, layout)[2]
    shape = (
        *batch,
        1 if average_heads else heads,
        _longest("q", max_seqlen_q, named, rows),
        _longest("k", max_seqlen_k, named, columns),
    )
    if named.key_indices is None:
        weights = WEIGHTS.call(tensors, (*flat_options, shape, dtype == torch.float32))
    else:
        weights = _of_chosen_keys(named, Options(*flat_options), shape, dtype or named.q.dtype)
    return weights.squeeze(-3) if average_heads else weights


def with_weights(
    q: Tensor, k: Tensor, v: Tensor, average: bool, dtype: torch.dtype | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """`attention` and `attention_weights`, with one dropout pattern."""
    if options.get("dropout_p"):
        options["dropout_key"] = draw_dropout_key(q)
    out = attention(q, k, v, **options)
    return out, attention_weights(q, k, average_heads=average, dtype=dtype, **options)
