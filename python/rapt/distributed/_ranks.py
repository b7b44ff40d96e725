"""All that passes between the ranks of a group. A rank's number is always its place in the group.

With NCCL a transfer starts behind the work already on the current stream, and waiting for it holds
up that stream, not the host. Transfers are matched by their order alone, so every rank must start
them in the same order.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_REFUSAL = "refusal"


@dataclass(frozen=True)
class Transfer:
    """Tensors on their way."""

    works: Sequence[Any]
    outgoing: Sequence[Tensor]  # Held so that their memory outlives the transfer.
    incoming: Sequence[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor]:
        for work in self.works:
            work.wait()
        return [x.to(self.device) for x in self.incoming]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.count = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"group must include this process, but lacks rank {dist.get_rank()}")

    def agree(self, facts: Mapping[str, Any], device: torch.device) -> None:
        """Raises on every rank, unless all of them state the same facts.

        It is also the collective with which NCCL must begin before some ranks exchange without
        the others.
        """
        stated = self._gather_if_different({name: repr(x) for name, x in facts.items()}, device)
        for rank, theirs in enumerate(stated):
            if _REFUSAL in theirs:
                raise ValueError(f"rank {rank} of the group refused its call: {theirs[_REFUSAL]}")
        for rank, theirs in enumerate(stated):
            for name in stated[0] | theirs:
                if stated[0].get(name) != theirs.get(name):
                    raise ValueError(
                        f"{name} must be the same on every rank of the group, but is "
                        f"{stated[0].get(name)} on rank 0 and {theirs.get(name)} on rank {rank}"
                    )

    def refuse(self, error: Exception, device: torch.device) -> None:
        """Takes the place of `agree` on a rank that is about to raise, so that the others do."""
        self._gather_if_different({_REFUSAL: str(error)}, device)

    def _gather_if_different(self, facts: dict[str, str], device: torch.device) -> list[Any]:
        digest = hashlib.sha256(repr(sorted(facts.items())).encode()).digest()
        # On a stream of its own, reading the answer does not wait for the kernels that are queued.
        with torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else nullcontext():
            digests = self.gather(torch.tensor(list(digest), dtype=torch.uint8, device=device))
            if all(bytes(theirs) == digest for theirs in digests.tolist()):
                return []
            stated: list[Any] = [None] * self.count
            dist.all_gather_object(stated, facts, self.group)
            return stated

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked."""
        stacked = x.new_empty(self.count, *x.shape)
        dist.all_gather_into_tensor(stacked, x[None].contiguous(), self.group)
        return stacked

    def sum(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def first(self, x: Tensor) -> Tensor:
        """Rank 0's x."""
        x = x.clone()
        dist.broadcast(x, group=self.group, group_src=0)
        return x

    def all_to_all(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        """Sends entry r of each stack to rank r, and stacks what arrives in the same way."""
        outgoing = [x.contiguous() for x in stacks]
        incoming = [torch.empty_like(x) for x in outgoing]
        works = [
            dist.all_to_all_single(received, sent, group=self.group, async_op=True)
            for received, sent in zip(incoming, outgoing, strict=True)
        ]
        return Transfer(works, outgoing, incoming, stacks[0].device).wait()

    def exchange(
        self,
        *,
        send: Sequence[Tensor],
        target: int,
        receive: Sequence[Sequence[int]],
        source: int,
        like: Tensor,
    ) -> Transfer:
        """Starts to send tensors to `target`, and to receive ones of these shapes from `source`.

        They go as one batch: apart, NCCL's sends round a ring would all wait for each other.
        """
        # Gloo's collectives take CUDA tensors, but its sends read host memory only.
        through_host = "cuda:gloo" in dist.get_backend_config(self.group)
        carrier = torch.device("cpu") if through_host else like.device
        outgoing = [x.contiguous().to(carrier) for x in send]
        incoming = [like.new_empty(shape, device=carrier) for shape in receive]
        batch = [dist.P2POp(dist.isend, x, group=self.group, group_peer=target) for x in outgoing]
        batch += [dist.P2POp(dist.irecv, x, group=self.group, group_peer=source) for x in incoming]
        works = dist.batch_isend_irecv(batch) if batch else []
        return Transfer(works, outgoing, incoming, like.device)
