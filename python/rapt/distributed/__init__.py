"""Attention on sequences that are sharded over the ranks of a `torch.distributed` group."""

from rapt.distributed._attention import attention
from rapt.distributed._sharding import positions, shard, unshard

__all__ = ["attention", "positions", "shard", "unshard"]
