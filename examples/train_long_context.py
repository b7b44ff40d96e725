"""Trains a small GPT on one long sequence of packed documents, sharded over several processes.

    torchrun --standalone --nproc-per-node 2 examples/train_long_context.py

Each process takes a GPU if there is one for each, and otherwise they all run on the CPU. The losses
do not depend on the number of processes, apart from rounding.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

# DDP would import this once the process group exists, and the import would keep hold of the group.
# Gloo's threads would then outlive destroy_process_group, and could abort the process as it exits.
import torch._dynamo
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import rapt.distributed

WIDTH = 256
HEAD_SIZE = 32
VOCABULARY = 256  # Bytes.


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] * torch.logspace(0, -4, HEAD_SIZE // 2, device=x.device)
    a, b = x.chunk(2, -1)
    rotated = [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()]
    return torch.cat(rotated, -1).to(x.dtype)


class Model(nn.Module):
    """It sees one rank's tokens. Only `attend` looks beyond them."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(1)
        x = x + attend(rotate(q, positions), rotate(k, positions), v).flatten(1)
        return self.head(x + self.mlp(x))


def batch(text: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, targets and offsets of four documents. Every rank draws the same."""
    cuts = torch.randint(length, (3,)).sort().values
    offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([length])])
    starts = torch.randint(len(text), (4,)).repeat_interleave(offsets.diff())
    index = starts + torch.arange(length)
    return text[index % len(text)], text[(index + 1) % len(text)], offsets


def train(length: int, steps: int, strategy: str, device: torch.device) -> None:
    torch.manual_seed(0)
    sources = sorted(Path(rapt.__file__).parent.rglob("*.py"))
    text = torch.tensor(list(b"".join(path.read_bytes() for path in sources)))
    # Shards are equal, so the mean of their gradients is the gradient of the whole's mean loss.
    model = nn.parallel.DistributedDataParallel(Model().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    for step in range(steps):
        tokens, targets, offsets = batch(text, length)
        tokens, targets = (rapt.distributed.shard(x, 0).to(device) for x in (tokens, targets))
        positions = rapt.distributed.positions(length, cu_seqlens=offsets, device=device)
        attend = partial(
            rapt.distributed.attention,
            strategy=strategy,
            causal=True,
            cu_seqlens_q=offsets,
            cu_seqlens_k=offsets,
        )
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(model(tokens, positions, attend), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {total.item() / dist.get_world_size():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=3072, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--strategy", choices=["ring", "all_to_all"], default="ring")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    # The model goes when this returns. If DDP were the last to hold the group, gloo could hang.
    train(arguments.length, arguments.steps, arguments.strategy, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
