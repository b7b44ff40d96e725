"""The public function: checks a call on all ranks together, and hands it to a strategy."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rapt import _attention, _lse
from rapt._call import autocast, check_tensors, draw_dropout_key, is_deterministic
from rapt.distributed import _all_to_all
from rapt.distributed._ranks import Ranks
from rapt.distributed._ring import Ring
from rapt.distributed._schedule import Geometry, Side
from rapt.distributed._sharding import check_documents, check_length

_STRATEGIES = ("ring", "all_to_all")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Options by how they are sharded. The ring turns lengths and positions into those of each block,
# and passes the common ones to every block as they are.
_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "q_offset")
_PER_HEAD = ("alibi_slopes",)  # (H) or (..., H), and perhaps with a gradient.
_COMMON = (*_PER_HEAD, "scale", "softcap", "dropout_p", "dropout_key", "deterministic")
_SHARDED = (*_LENGTHS, *_COMMON, "layout", "causal", "window", "sinks", "return_lse")
_UNSHARDED = ("mask", "bias", "score_mod", "page_table", "descale", "return_max_scores")
_READ_POSITIONS = ("alibi_slopes",)  # These make a score depend on its query's position.


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    strategy: str = "ring",
    **options: Any,
) -> Any:
    """`rapt.attention` over a sequence of which each rank of `group` holds a shard.

    Every rank must make the same call, and then run backward if any does.

    Args:
        q, k, v: This rank's tokens, as `shard` arranges them.
        group: By default, all processes.
        strategy: "ring" sends keys and values to the queries that see them. "all_to_all" trades
            tokens for heads and back, and needs the number of ranks to divide the query heads.
        options: Those of `rapt.attention`, apart from `mask`, `bias`, `page_table` and `descale`.
            They describe the whole sequence. Lengths and offsets are read on the host, so give
            them as CPU tensors to avoid waiting for the GPU. Rank 0's `dropout_key` rules.

    Returns:
        This rank's shard of the output, or of (output, lse). The gradients of `sinks` and
        `alibi_slopes` are this rank's parts, to be summed over the ranks like any parameter's.
    """
    # What a rank does depends on values that it reads from the others, so no graph can hold it.
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    return run(q, k, v, group, strategy, options)


def _run(q: Tensor, k: Tensor, v: Tensor, group: Any, strategy: str, given: dict[str, Any]) -> Any:
    check_tensors((q,), ("q",))
    ranks = Ranks(group)
    try:
        call = _Call(ranks, q, k, v, strategy, given)
    except Exception as error:
        ranks.refuse(error, q.device)
        raise
    ranks.agree(call.facts(), q.device)

    options = call.options
    if options.get("dropout_p"):
        key = options["dropout_key"] if "dropout_key" in options else draw_dropout_key(q)
        options["dropout_key"] = ranks.first(key)
    if ranks.count == 1:
        return _attention.attention(*call.inputs, **options)

    q, k, v = map(call.standard_tensor, call.inputs)
    options = call.standard_options()
    if strategy == "ring":
        common = {name: x for name, x in options.items() if name in _COMMON}
        per_head = tuple(name for name in _PER_HEAD if name in options)
        ring = Ring(ranks, call.geometry(), common, per_head)
        results = ring.attend(q, k, v, options.get("sinks"))
    else:
        results = _all_to_all.attend(ranks, (q, k, v), options, (*_PER_HEAD, "sinks"))
    out = results[0].view(*call.batch, *results[0].shape[1:])
    out = out.transpose(-2, -3).contiguous() if call.heads_first else out
    if not options.get("return_lse"):
        return out
    terms = results[1].movedim(-1, 0).contiguous()  # So that the first is contiguous.
    return out, _lse.rounded(terms.view(_lse.TERMS, *call.batch, *terms.shape[2:]).movedim(0, -1))


def _given_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that are not None."""
    for name, value in options.items():
        if name not in _SHARDED + _UNSHARDED:
            raise TypeError(f"{name} is not an option of attention")
        if name in _UNSHARDED and value is not None and value is not False:
            raise NotImplementedError(
                f"{name} cannot be sharded: the options that can are {', '.join(sorted(_SHARDED))}"
            )
    options = {name: value for name, value in options.items() if value is not None}
    if ("cu_seqlens_q" in options) != ("cu_seqlens_k" in options):
        raise NotImplementedError("cu_seqlens_q and cu_seqlens_k can be sharded only together")
    if "cu_seqlens_q" in options and options.keys() & {"seqlens_q", "seqlens_k"}:
        raise NotImplementedError(
            "seqlens_q and seqlens_k cannot be sharded together with cu_seqlens_q: make any "
            "padding a document of its own"
        )
    return {"deterministic": is_deterministic()} | options


class _Call:
    """One rank's arguments, checked as far as they can be without the others."""

    def __init__(
        self, ranks: Ranks, q: Tensor, k: Tensor, v: Tensor, strategy: str, options: dict[str, Any]
    ) -> None:
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be 'ring' or 'all_to_all', but is {strategy!r}")
        check_tensors((q, k, v), ("q", "k", "v"))
        self.inputs = q, k, v = autocast(q), autocast(k), autocast(v)
        for name, x in zip("qkv", self.inputs, strict=True):
            if x.dtype not in _DTYPES:
                raise TypeError(f"{name} has dtype {x.dtype}, but must be one of {_DTYPES}")
        self.ranks, self.strategy = ranks, strategy
        self.options = options = _given_options(options)
        self.lengths: dict[str, list[int]] = {}
        for name in _LENGTHS:
            if isinstance(options.get(name), Tensor):
                on_host = options[name].to("cpu", copy=True)
                self.lengths[name] = on_host.flatten().tolist()
                options[name] = on_host.to(q.device, non_blocking=True)
        # The core's checks hold for the shards as they would for the whole problem.
        with torch.no_grad():
            _attention.explain(q, k, v, **options)

        self.batch = q.shape[:-3]
        self.heads_first = options.get("layout") == "bhsd" and len(self.batch) > 0
        self.sides = self._side("q", q), self._side("k", k)
        heads = q.shape[-3 if self.heads_first else -2]
        if strategy == "all_to_all" and heads % ranks.count != 0:
            raise ValueError(
                f"q has {heads} heads, but strategy='all_to_all' needs a multiple of the "
                f"{ranks.count} ranks; 'ring' takes any number"
            )

    def _side(self, name: str, x: Tensor) -> Side:
        length = x.shape[-2 if self.heads_first else -3] * self.ranks.count
        check_length(f"the whole length of {name}", length, self.ranks.count)
        if (starts := self.lengths.get(f"cu_seqlens_{name}")) is not None:
            check_documents(f"cu_seqlens_{name}", starts, length)
            return Side(length, starts=tuple(starts))
        if (used := self.lengths.get(f"seqlens_{name}")) is None:
            return Side(length)
        for value in used:
            if not 0 <= value <= length:
                raise ValueError(f"seqlens_{name} holds {value}, but must lie from 0 to {length}")
        return Side(length, used=tuple(used))

    def facts(self) -> dict[str, Any]:
        """What the ranks must agree on. Values that lie on the device are not read."""
        facts: dict[str, Any] = {"strategy": self.strategy}
        for name, x in (dict(zip("qkv", self.inputs, strict=True)) | self.options).items():
            if name in self.lengths or not isinstance(x, Tensor):
                facts[name] = self.lengths.get(name, x)
                continue
            facts[f"the shape of {name}"] = tuple(x.shape)
            facts[f"the dtype of {name}"] = x.dtype
            facts[f"whether {name} needs a gradient"] = x.requires_grad and torch.is_grad_enabled()
        return facts

    def standard_tensor(self, x: Tensor) -> Tensor:
        """q, k or v as (B, S, H, D)."""
        x = x.transpose(-2, -3) if self.heads_first else x
        return x.flatten(0, -4) if self.batch else x[None]

    def standard_options(self) -> dict[str, Any]:
        """The options for tensors of (B, S, H, D)."""
        options = {name: x for name, x in self.options.items() if name != "layout"}
        for name in self.lengths:
            options[name] = options[name].flatten()
        for name in options.keys() & _PER_HEAD:
            if options[name].dim() > 1:
                options[name] = options[name].flatten(0, -2)
        return options

    def geometry(self) -> Geometry:
        q, k = self.sides
        sequences = self.batch.numel() if q.starts is None else len(q.starts) - 1

        def used(side: Side, index: int) -> int:
            return len(side.span(index)) if side.used is None else side.used[index]

        offset = self.options.get("q_offset")
        offsets = self.lengths.get("q_offset") or [
            used(k, i) - used(q, i) if offset is None else offset for i in range(sequences)
        ]
        left, right = self.options.get("window", (None, None))
        return Geometry(
            ranks=self.ranks.count,
            q=q,
            k=k,
            q_offsets=tuple(offsets),
            left=left,
            right=0 if self.options.get("causal") else right,
            scores_read_positions=not self.options.keys().isdisjoint(_READ_POSITIONS),
            dropout=bool(self.options.get("dropout_p")),
        )
