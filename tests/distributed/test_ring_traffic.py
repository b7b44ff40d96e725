"""What the ring computes and sends, and in what order."""

import math
from unittest import mock

import pytest
import torch.distributed as dist
from sharded import local, whole

from rapt import _core
from rapt.distributed import attention
from rapt.distributed._schedule import Geometry, Side, keys_of, schedule


def geometry(ranks, length, starts=None, **options):
    side = Side(length, starts)
    return Geometry(ranks, side, side, (0,) * (len(starts) - 1 if starts else 1), **options)


def scores(step):
    return sum(len(block.rows) * len(block.keys) for block in step.blocks)


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_causal_steps_are_one_call_of_the_same_size_on_every_rank(ranks):
    chunk = 1024
    for rank in range(ranks):
        _, *others = schedule(geometry(ranks, 2 * ranks * chunk, right=0), rank)
        assert [scores(step) for step in others] == [2 * chunk**2] * (ranks - 1)
        assert all(len(step.blocks) == 1 and not step.blocks[0].options for step in others)


def test_a_window_takes_only_its_own_width_from_the_neighbours():
    steps = schedule(geometry(8, 16 * 1024, left=128, right=0), 3)
    received = [(step.source, len(keys_of(step.blocks))) for step in steps[1:]]
    assert received[:2] == [(2, 128), (4, 128)]
    assert [scores(step) for step in steps[1:]] == [128**2] * 2 + [0] * 5


def test_only_a_document_that_is_cut_is_sent():
    starts = (0, 1024, 1500, 2100, 3072, 4096, 6144, 7168, 8192)
    found = {
        (rank, step.source): keys_of(step.blocks)
        for rank in range(4)
        for step in schedule(geometry(4, 8192, starts, right=0), rank)[1:]
        if step.blocks
    }
    assert found == {(2, 1): range(1500 - 1024, 1024), (2, 3): range(1024, 2048)}


def record(arguments):
    """This rank's kernels, batches of transfers and waits, in order."""
    events = []

    def logged(name, function):
        def run(*arguments):
            events.append((name, None))
            return function(*arguments)

        return run

    def start(batch, function=dist.batch_isend_irecv):
        events.append(("batch", [(x.op.__name__, x.peer, tuple(x.tensor.shape)) for x in batch]))
        return [mock.Mock(wait=logged("wait", work.wait)) for work in function(batch)]

    with (
        mock.patch.object(dist, "batch_isend_irecv", start),
        mock.patch.object(_core, "forward", logged("kernel", _core.forward)),
        mock.patch.object(_core, "backward", logged("kernel", _core.backward)),
    ):
        attention(**local(arguments)).sum().backward()
    return events


def replay_as_nccl(queues):
    """Runs batches as NCCL may: one at a time on a rank, unbuffered, and matched by order alone.

    Returns what can never finish.
    """
    while True:
        fronts = {rank: queue[0] for rank, queue in enumerate(queues) if queue}
        matched = False
        for sender, batch in fronts.items():
            for send in [x for x in batch if x[0] == "isend"]:
                other = fronts.get(send[1], [])
                if receive := next((x for x in other if x[:2] == ("irecv", sender)), None):
                    assert receive[2] == send[2]
                    batch.remove(send)
                    other.remove(receive)
                    matched = True
        if not matched:
            return fronts
        queues = [[batch for batch in queue if batch] for queue in queues]


@pytest.mark.parametrize(
    "problem",
    [
        {},
        dict(causal=True),
        dict(window=(30, 0)),
        dict(window=(5, 40), dropout_p=0.1),
        dict(causal=True, sq=96, sk=24),
        dict(causal=True, q_documents=[3, 50, 20, 23]),
    ],
    ids=str,
)
def test_transfers_cannot_deadlock_without_buffering(world, problem):
    records = world.run(record, whole(**problem))
    queues = [[batch for name, batch in events if name == "batch"] for events in records]
    assert any(queues)
    assert replay_as_nccl(queues) == {}


def test_a_kernel_runs_between_the_start_of_a_transfer_and_its_wait(worlds):
    for events in worlds(4).run(record, whole()):
        letters = [name[0] for name, _ in events]
        order = "".join(x for i, x in enumerate(letters) if x == "b" or x != letters[i - 1])
        # In backward a step's gradients leave beside the next keys, and the last ones alone.
        assert order == "bkw" * 3 + "k" + "bkw" + "bkbw" + "bkwbw" + "kwbw"


def test_keys_travel_with_their_own_heads_only(worlds):
    for events in worlds(4).run(record, whole(h=8, hk=1, b=1)):
        batches = (batch for name, batch in events if name == "batch")
        sent = sum(math.prod(shape) for x in batches for op, _, shape in x if op == "isend")
        assert sent == 3 * 3 * 2 * 24 * 16  # To three ranks, k and v twice and their gradients.
