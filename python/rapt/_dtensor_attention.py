"""Attention on DTensors, which is split by the first batch axis and by heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt._call import Flat, Options, Tensors
from rapt._dtensor import Match, Split, check_mixture, is_dtensor

_SCORES = ("bias", "second_bias", "mask")
_SEQUENCES = ("q", "k", "v", "seqlens_q", "seqlens_k", "q_offsets")
_DESCALES = ("q_descale", "k_descale", "v_descale")
_NOT_CAPTURED = tuple(x for x in Tensors._fields if not x.startswith("score_tensor"))


def _match(name: str, x: Tensor, named: Any, options: Any, heads: int) -> Match:
    """Which axes of a tensor go with the batch and the heads of q."""
    if name == "mask" and options.packed_mask_shape is not None:
        return {}
    if name in ("q", "k", "v"):
        is_pool = name != "q" and named.page_table is not None
        is_heads_first = options.layout == "bhsd" and x.dim() > 3 and not is_pool
        return {0: 0, heads: -3 if is_heads_first else -2}
    if name == "key_indices":
        return {0: 0, heads: -2}
    if name in _SCORES:
        return {0: 0, heads: -3}
    if name in ("sinks", "alibi_slopes", *_DESCALES) and x.dim() > 0:
        return {0: 0, heads: -1} if x.dim() == named.q.dim() - 2 > 1 else {heads: -1}
    return {0: 0} if name in _SEQUENCES else {}


def _independent_axes(named: Any, options: Any, heads: int) -> list[int]:
    if options.score_mod is not None:  # It would be given this rank's indices of batch and head.
        return []
    packed = options.packed_mask_shape
    is_dense = named.q.dim() == named.k.dim() > 3 and named.page_table is None
    batch = [0] if is_dense and (packed is None or packed[0] == 1) else []
    return [*batch, heads] if packed is None or packed[-3] == 1 else batch


def forward(
    run: Callable[[Flat, Flat, bool], Flat], tensors: Flat, flat_options: Flat, return_lse: bool
) -> Flat:
    """`run` is `_ops.forward`, and these are its arguments and results, but for a plain LSE.

    In PyTorch 2.11, selecting one term of a sharded LSE has a wrong gradient.
    """
    named, options = Tensors(*tensors), Options(*flat_options)
    check_mixture(_NOT_CAPTURED, tuple(getattr(named, name) for name in _NOT_CAPTURED))
    rank = named.q.dim()
    heads = rank - 3 if options.layout == "bhsd" and rank > 3 else rank - 2
    matches = [
        {} if x is None else _match(name, x, named, options, heads)
        for name, x in zip(Tensors._fields, tensors, strict=True)
    ]
    grouped = [
        (Tensors._fields.index(name), heads) for name in ("k", "v", "key_indices", *_DESCALES)
    ]
    split = Split(tensors, matches, _independent_axes(named, options, heads), grouped)
    local = Tensors(*split.local_tensors())
    if local.dropout_key is not None and rank > 2:
        # The pattern of one unsharded call, whatever the seeds of the other ranks.
        local = local._replace(dropout_key=split.of_first_rank(local.dropout_key))
        first_sequence = split.start(0) * (named.q.shape[1] if rank == 5 else 1)
        options = options._replace(origin=(first_sequence, split.start(heads), 0, 0))
    results = run(tuple(local), tuple(options._replace(keeps_residual=None)), return_lse)

    order = [*range(rank - 3), rank - 2, rank - 3, rank - 1] if options.swap_strides else None
    rows = {0: 0, heads: max(rank - 3, 0)}
    return (
        split.whole(results[0], matches[0], order),
        split.whole(results[1].select(-1, 0).contiguous(), rows) if return_lse else None,
        None,
        split.whole(results[-1], rows) if options.return_max_scores else None,
    )


def split_as_given(tensors: Flat, enable_gqa: bool) -> Split | None:
    """For PyTorch's query, key, value and mask. None unless they are sharded by batch or head."""
    for x in tensors:
        if x is None:
            continue
        if not is_dtensor(x) or x.dim() != 4 or x.device_mesh != tensors[0].device_mesh:
            return None
        for placement in x.placements:
            is_shard = type(placement) is torch.distributed.tensor.Shard
            if not (placement.is_replicate() or (is_shard and placement.dim < 2)):
                return None
    grouped = [(1, 1), (2, 1)] if enable_gqa else []
    split = Split(tensors, [{0: 0, 1: 1}] * 4, (0, 1), grouped)
    kept = [axis is not None for axis in split.axes]
    return split if kept == [x.is_shard() for x in tensors[0].placements] else None
