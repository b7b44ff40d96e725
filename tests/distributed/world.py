"""Real processes on loopback that stay up and run whatever function a test hands them."""

import datetime
import multiprocessing
import os
import pickle
import traceback
from multiprocessing import connection

import torch
import torch.distributed as dist
from poison import new_poisoned

from rapt import _core

PATIENCE = 120  # Seconds, after which a rank counts as hung.

# Ranks are forked from one process that has imported PyTorch, so a world starts at once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "rapt", "pytest"])


def _serve(pipe, backend, store, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    _core.new_empty_strided = new_poisoned
    # Longer than the tests wait, so that a timeout cannot pass for the error that they look for.
    timeout = datetime.timedelta(seconds=10 * PATIENCE)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            outcome = function(*arguments)
        except Exception as error:
            outcome = Raised(error)
        pipe.send_bytes(pickle.dumps(outcome))
        # A failed transfer ends a training process, and that is how ranks further off learn of it.
        if isinstance(outcome, Raised) and outcome.kind is RuntimeError:
            return


class Raised:
    def __init__(self, error):
        self.kind = type(error)
        self.message = str(error)
        self.trace = traceback.format_exc()


class World:
    def __init__(self, size, folder, backend="gloo"):
        self.size = size
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, backend, folder / "store", rank, size)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def attempt(self, function, *arguments):
        """For each rank: what it returned, a `Raised`, or EOFError if it died."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, arguments)))
        outcomes = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in outcomes]:
            ready = connection.wait(waiting, PATIENCE)
            if not ready:
                self.close()
                hung = [self.pipes.index(pipe) for pipe in waiting]
                traces = (x.trace for x in outcomes.values() if isinstance(x, Raised))
                raise TimeoutError("\n".join([f"ranks {hung} hang", *traces]))
            for pipe in ready:
                try:
                    outcomes[pipe] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    outcomes[pipe] = EOFError
        return [outcomes[pipe] for pipe in self.pipes]

    def run(self, function, *arguments):
        """What each rank returned."""
        outcomes = self.attempt(function, *arguments)
        for rank, outcome in enumerate(outcomes):
            assert outcome is not EOFError, f"rank {rank} died"
            assert not isinstance(outcome, Raised), f"rank {rank}: {outcome.trace}"
        return outcomes

    def is_alive(self):
        return all(process.is_alive() for process in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
