"""`append_kv`: the public function and its operations."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt import _core, _private
from rapt._call import Flat, autocast, autocast_dtype, check_tensors, is_autocasting
from rapt._operation import Operation, direct_route, library


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    *,
    seqlens_k: Tensor | None = None,
    slots: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    descale: Sequence[Tensor | None] | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_positions: Tensor | None = None,
    token_positions: Tensor | None = None,
    q: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    queries_advance: bool = True,
) -> Any:
    """Writes each sequence's new keys and values behind those in its cache, in one launch.

    A sequence that would outgrow its cache or the rotary tables, or write to a page outside the
    pool, is not written at all. On the CPU the call raises `BadLengthsError`, and on a GPU the next
    one does. There is no gradient.

    Args:
        k_cache: (B, capacity, Hk, D), or (pool, page size, Hk, D) with `page_table`; any strides.
            It has the type of k, or is float8_e4m3fn.
        v_cache: The same, with a head size Dv of its own. None, with v, for a cache of keys alone.
        k: (B, S, Hk, D), or (T, Hk, D) with `cu_seqlens`.
        v: The same, with head size Dv.
        seqlens_k: (B): the rows that each sequence holds before the call. It is not changed.
        slots: (T), in place of lengths, offsets and pages: token t of a k of (T, Hk, D) goes to
            `k_cache[slot // page size, slot % page size]`, or nowhere if its slot is negative.
        page_table: (B, pages): the pages of each sequence, in order.
        cu_seqlens: The B + 1 offsets of the sequences packed into k and v.
        descale: The (q, k, v) triple that `attention` will be given, or its last two items. An
            fp8 cache stores wider keys and values divided by theirs, and clamped to +-448.
        rotary_cos: (positions, R). Rotates the first 2R channels of k, and of q.
        rotary_sin: The same.
        rotary_interleaved: A pair is channels 2i and 2i + 1, in place of i and i + R.
        rotary_positions: (B): the position of the first new token. By default `seqlens_k`.
        token_positions: (B, S) or (T), in place of that: a position for each row of k, and for the
            same row of q. A rotation with `slots` needs it.
        q: (B, Sq, H, D), or (T, H, D) with `cu_seqlens_q`: queries to rotate in the same launch.
        cu_seqlens_q: The B + 1 offsets of the sequences packed into q.
        queries_advance: Query i is rotated as new key i is. If False, all are as the first.

    Returns:
        The lengths after the call, which are -1 for a bad sequence; with q, (lengths, rotated q).
        With `slots`, only the rotated q, or None.
    """
    k_descale = v_descale = None
    if descale is not None:
        if not isinstance(descale, tuple | list) or len(descale) not in (2, 3):
            raise TypeError(f"descale must be a tuple (q, k, v) or (k, v), but is {descale!r}")
        k_descale, v_descale = descale[-2:]
    if (
        is_autocasting()
        and isinstance(k_cache, Tensor)
        and autocast_dtype(k_cache) == k_cache.dtype
    ):
        k, v, q = autocast(k), autocast(v), autocast(q)
    # fmt: off
    tensors = (
        k_cache, v_cache, k, v, seqlens_k, page_table, cu_seqlens, k_descale, v_descale,
        rotary_cos, rotary_sin, rotary_positions, q, cu_seqlens_q, slots, token_positions,
    )
    # fmt: on
    options = (rotary_interleaved, queries_advance)
    if direct_route(tensors) is False:
        results = _APPEND.run(tensors, options)
    else:
        check_tensors((k_cache, k), ("k_cache", "k"))
        check_tensors(tensors, _APPEND.tensor_names, required=0)
        _refuse_gradients(tensors)
        results = _append(*_APPEND.spread(tensors, options))
    if slots is not None:
        return None if q is None else results[1]
    return results[0] if q is None else results


def _refuse_gradients(tensors: Flat) -> None:
    for name, tensor in zip(_APPEND.tensor_names, tensors, strict=True):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but append_kv has none; call it under "
                "torch.no_grad() or torch.inference_mode()"
            )


class _Append(Operation):
    name = "append_in_place"
    table = (
        *("Tensor(a!) k_cache", "Tensor(b!)? v_cache", "Tensor k", "Tensor? v"),
        "Tensor? seqlens_k",
        *("Tensor? page_table", "Tensor? cu_seqlens", "Tensor? k_descale", "Tensor? v_descale"),
        *("Tensor? rotary_cos", "Tensor? rotary_sin", "Tensor? rotary_positions", "Tensor? q"),
        *("Tensor? cu_seqlens_q", "bool rotary_interleaved", "bool queries_advance"),
        *("Tensor? slots=None", "Tensor? token_positions=None"),
    )
    results = "(Tensor, Tensor)"
    supports_vmap = False

    def run(self, tensors: Flat, options: Flat) -> Flat:
        results = _core.append_kv(tensors, options)
        # So that autograd refuses a backward pass that saved what has now been overwritten.
        torch.autograd.graph.increment_version(tensors[: 1 if tensors[1] is None else 2])
        return results

    def run_operator(self, tensors: Flat, options: Flat) -> Flat:
        lengths, q = self.run(tensors, options)
        lengths = tensors[0].new_empty(0, dtype=torch.int32) if lengths is None else lengths
        return lengths, lengths.new_empty(0) if q is None else q

    def fake(self, tensors: Flat, options: Flat) -> Flat:
        old, q = (tensors[self.tensor_names.index(name)] for name in ("seqlens_k", "q"))
        old = tensors[0].new_empty(0, dtype=torch.int32) if old is None else old
        return old.new_empty(old.shape), old.new_empty(0) if q is None else q.new_empty(q.shape)


class _Copy(Operation):
    """A contiguous copy that no compiler removes, as it would remove a `clone`."""

    name = "copy_cache"
    table = ("Tensor cache",)

    def run(self, tensors: Flat, options: Flat) -> Tensor:
        return tensors[0].clone(memory_format=torch.contiguous_format)


def _writable(name: str, cache: Any) -> Any:
    """`cache`, or a copy if a compiler would misplace a write to it.

    To declare a write, PyTorch 2.11 rebuilds the tensor from its base and an offset. Inductor reads
    a symbolic offset as 0, and counts the base's own offset twice.
    """
    if cache is None or (base := _private.functional_base(cache)) is None:
        return cache
    if base.storage_offset() != 0:
        warnings.warn(
            f"{name} is a slice that was taken outside the compiled code, so append_kv copies it "
            "on every call; slice it inside, or give it memory of its own",
            stacklevel=2,
        )
        return _copy(cache)
    if cache.storage_offset() != 0:
        for value in (*cache.shape, *cache.stride(), cache.storage_offset()):
            operator.index(value)  # Makes it a constant of the graph.
    return cache


def _decompose(k_cache: Tensor, v_cache: Tensor | None, *rest: Any) -> Flat:
    caches = (k_cache, v_cache)
    targets = [*map(_writable, _APPEND.tensor_names, caches)]
    # The node that stands for a write in a traced graph takes no lazily negated tensor.
    inputs = (_copy(x) if isinstance(x, Tensor) and x.is_neg() else x for x in rest)
    results = _APPEND.operator(*targets, *inputs)
    for cache, target in zip(caches, targets, strict=True):
        if cache is not None and target is not cache:
            cache.copy_(target)
    return results


_APPEND, _copy = _Append(), _Copy().operator
# The operator that callers see. It reaches `_APPEND` once a compiler can place its writes.
library.define("append_kv" + _APPEND.schema, tags=torch.Tag.pt2_compliant_tag)
library.impl("append_kv", _decompose, "CompositeImplicitAutograd")
_append = torch.ops.rapt.append_kv.default
_APPEND.accept_negated_views(_append)
