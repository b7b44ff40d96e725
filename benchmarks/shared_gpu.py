"""How much each shape of the built-in suite slows while other work holds some multiprocessors.

A collective does that in every sharded training step. With 16 of 132 held, a fair share is 1.14x.
Arguments name families or shapes, as for `rapt bench`.
"""

import argparse
import contextlib
import fnmatch
from collections.abc import Iterator
from typing import Any

import torch

from rapt.bench.runner import load_suite, precompile
from rapt.bench.timing import race

# Each block takes all the shared memory of a multiprocessor, so that no other can join it.
SOURCE = """
__global__ void hold(volatile int* flags, int seconds) {
  flags[1 + blockIdx.x] = 1;
  for (int i = 0; flags[0] == 0 && i < seconds * 10000; ++i) __nanosleep(100000);
}
"""
MOST_SECONDS = 10


class Holder:
    def __init__(self, multiprocessors: int) -> None:
        self.blocks = multiprocessors
        properties: Any = torch.cuda.get_device_properties()
        self.shared_bytes = properties.shared_memory_per_block_optin
        self.kernel = torch.cuda._compile_kernel(SOURCE, "hold")
        self.kernel.set_shared_memory_config(self.shared_bytes)
        self.stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        flags = torch.zeros(1 + self.blocks, dtype=torch.int32).pin_memory()
        torch.cuda.synchronize()
        self.kernel(
            (self.blocks, 1, 1), (1, 1, 1), [flags, MOST_SECONDS], self.shared_bytes, self.stream
        )
        while not flags[1:].all():
            self.stream.query()
        try:
            yield
            if self.stream.query():
                raise RuntimeError("something waited for the kernel that holds the multiprocessors")
        finally:
            flags[0] = 1
            self.stream.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--hold", type=int, default=16, help="multiprocessors (default: 16)")
    options = parser.parse_args()

    device = torch.device("cuda")
    entries = [
        entry
        for entry in load_suite(device)
        if any(fnmatch.filter([entry.family, entry.name], name) for name in options.names)
    ]
    precompile(entries, device)
    holder = Holder(options.hold)
    print(f"{'shape':24} {'pass':9} {'alone, us':>10} {'shared, us':>11} {'ratio':>6}")
    for entry in entries:
        workload = entry.build(device)
        calls = workload.passes(workload.forward("rapt"))
        alone = race(calls, device)
        with holder.holding():
            shared = race(calls, device)
        for name in calls:
            times = f"{alone[name]:10.1f} {shared[name]:11.1f} {shared[name] / alone[name]:6.2f}"
            print(f"{entry.name:24} {name:9} {times}", flush=True)


if __name__ == "__main__":
    main()
