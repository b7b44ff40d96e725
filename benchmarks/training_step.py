"""Times whole training steps of transformers models, with Rapt's attention and with PyTorch's.

A step is forward under bfloat16 autocast, backward and fused AdamW, on random weights and tokens.
The two implementations take turns on the same model. On the CPU, models are cut down, in float32.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import rapt.integrations.transformers  # noqa: F401

IMPLEMENTATIONS = ("sdpa", "rapt")
LLAMA = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
# The class, its settings, the batch size, the length, and whether sequences are padded.
MODELS: dict[str, tuple[Any, dict[str, int], int, int, bool]] = {
    "bert": (transformers.BertForMaskedLM, {}, 32, 512, True),
    "gpt2": (transformers.GPT2LMHeadModel, {}, 16, 1024, False),
    "llama": (transformers.LlamaForCausalLM, LLAMA, 4, 4096, False),
}
CUT_DOWN = {"num_hidden_layers": 1, "vocab_size": 512}


def make(name: str, device: torch.device) -> tuple[transformers.PreTrainedModel, dict[str, Tensor]]:
    kind, settings, batch, length, padded = MODELS[name]
    if device.type == "cpu":
        settings, batch, length = settings | CUT_DOWN, 2, 64
    torch.manual_seed(0)
    with device:
        model = kind(kind.config_class(**settings, use_cache=False)).train()
        # GPT-2 names no loss, and the warning about that would break a compiled graph.
        model.loss_type = model.loss_type or "ForCausalLM"
        tokens = torch.randint(model.config.vocab_size, (batch, length))
        if not padded:
            return model, {"input_ids": tokens, "labels": tokens}
        used = torch.arange(length) < torch.randint(length // 8, length + 1, (batch, 1))
    return model, {"input_ids": tokens, "attention_mask": used, "labels": tokens.where(used, -100)}


def measure(step: Callable[[], None], steps: int, device: torch.device) -> tuple[float, float]:
    """Milliseconds a step, and the most GiB that were allocated on the GPU."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if on_gpu:
        torch.cuda.synchronize()
    elapsed = 1e3 * (time.perf_counter() - start) / steps
    return elapsed, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else float("nan")


def race(name: str, mode: str, rounds: int, device: torch.device) -> str:
    model, batch = make(name, device)
    forward = torch.compile(model) if mode == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    losses = []

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    results: dict[str, list[tuple[float, float]]] = {key: [] for key in IMPLEMENTATIONS}
    for _ in range(rounds + 1):
        for implementation, found in results.items():
            model.set_attn_implementation(implementation)
            found.append(measure(step, 3, device))
    if not torch.stack(losses).isfinite().all():
        raise RuntimeError(f"the loss of {name} is not finite")

    # The first round compiles kernels and creates the optimizer's state.
    theirs, ours = (statistics.median(t for t, _ in found[1:]) for found in results.values())
    peaks = "".join(f"{found[-1][1]:10.2f}" for found in results.values())
    return f"{name:6} {mode:9}{theirs:9.1f}{ours:9.1f}{theirs / ours:9.2f}x{peaks}"


def main() -> None:
    modes = ["eager", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--rounds", type=int, default=5, help="of three steps each (default: 5)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be at least 1")

    transformers.logging.set_verbosity_error()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{'model':6} {'mode':9}  sdpa ms  rapt ms  speed-up  sdpa GiB  rapt GiB")
    for mode in arguments.modes:
        for name in arguments.models:
            print(race(name, mode, arguments.rounds, device), flush=True)
            torch.compiler.reset()


if __name__ == "__main__":
    main()
