"""Random programs that run without Rapt must run under `enable`, with the same results."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, counting_calls, dtype_for, memory_order
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import rapt

pytestmark = pytest.mark.filterwarnings("ignore")


def laid_out(draw, x):
    """A tensor of the same shape, with its axes permuted in memory, and perhaps gaps or repeats."""
    if x.dim() == 0:
        return x
    order = draw.sample(range(x.dim() - 1), x.dim() - 1) if draw.random() < 0.7 else None
    order = [*(order or range(x.dim() - 1)), x.dim() - 1]
    if draw.random() < 0.1:
        draw.shuffle(order)
    wider = [size + (8 * draw.randrange(2) if draw.random() < 0.2 else 0) for size in x.shape]
    room = torch.empty_permuted(wider, order, dtype=x.dtype, device=x.device)
    x = room[tuple(slice(size) for size in x.shape)].copy_(x)
    if draw.random() < 0.15 and x.numel():
        x = x.narrow(draw.randrange(max(x.dim() - 2, 1)), 0, 1).expand(x.shape)
    return x


def draw_call(draw, device):
    """(q, k, v, mask) and keywords. Sizes are few, since a GPU compiles kernels for each."""
    batch = [draw.choice([1, 2, 3]) for _ in range(draw.choice([0, 1, 2, 2, 2, 2, 2, 2, 3]))]
    rows, columns = draw.choice([(1, 9), (7, 7), (7, 16), (16, 7), (5, 264), (0, 7), (7, 0)] * 2)
    rows, columns = (rows, columns) if (rows and columns) or draw.random() < 0.2 else (8, 8)
    size, dtype = 8 if device.type == "cpu" else 64, dtype_for(device)
    options = {"scale": draw.choice([None, None, 0.2])}
    kv_batch = [1 if draw.random() < 0.07 else count for count in batch]
    if batch and draw.random() < 0.2:
        batch[-1], options["enable_gqa"] = 2 * kv_batch[-1], True
    v_size = size // 2 if draw.random() < 0.1 else size
    shapes = (*batch, rows, size), (*kv_batch, columns, size), (*kv_batch, columns, v_size)
    tensors = [laid_out(draw, torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]

    kind = draw.choice(["none", "causal", "object", "boolean", "boolean", "float", "float"])
    shape = [1 if draw.random() < 0.4 else count for count in (*batch, rows)] + [columns]
    noise = torch.randn(shape[draw.randrange(len(shape)) :], device=device, dtype=dtype)
    shown = noise > -0.5
    shown[..., :1] = True  # PyTorch's back ends disagree about a row with no key.
    mask = None
    if kind == "object" and rows <= columns:
        mask = draw.choice([causal_lower_right, causal_upper_left])(rows, columns)
    elif kind in ("boolean", "float"):
        mask = shown if kind == "boolean" else noise.masked_fill(~shown, -math.inf)
        mask = laid_out(draw, mask) if mask.dim() > 1 else mask
    return [*tensors, mask], options | {"is_causal": kind == "causal"}


def selective(function):
    """Keeps what every attention operator returns, as training frameworks do."""

    def policy(_, operator, *arguments, **keywords):
        keep = "attention" in operator.name()
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def within(context):
    def wrap(function):
        def wrapped(*tensors):
            with context(tensors[0].device):
                return function(*tensors)

        return wrapped

    return wrap


def checkpointed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


def mapped(function):
    return lambda q, *rest: torch.vmap(lambda q: function(q, *rest))(q.expand(2, *q.shape) * 2)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


CONTEXTS = {
    "plain": lambda function: function,
    "no_grad": within(lambda _: torch.no_grad()),
    "inference_mode": within(lambda _: torch.inference_mode()),
    "autocast": within(lambda device: torch.autocast(device.type, torch.bfloat16)),
    "default_device": within(lambda device: device),
    "mode": within(lambda _: FlopCounterMode(display=False)),
    "checkpoint": checkpointed,
    "mode_round_checkpoint": lambda function: CONTEXTS["mode"](checkpointed(function)),
    "selective_checkpoint": selective,
    "vmap": mapped,
    "compiled": compiled,
}


def run_program(seed, context, device):
    """The memory order of the output, the output, and the gradients."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    tensors, options = draw_call(draw, device)
    dense = [i for i, x in enumerate(tensors) if type(x) is torch.Tensor]
    for i in dense:
        if draw.random() < 0.1:
            with torch.inference_mode():
                tensors[i] = tensors[i].clone()
        elif tensors[i].is_floating_point() and draw.random() < (0.7 if i < 3 else 0.3):
            tensors[i].requires_grad_()
    edits = [i for i in dense if draw.random() < (0.3 if i == 3 else 0.07)]
    edits_inside, edits_outside = draw.random() < 0.15, draw.random() < 0.15

    def attend(*tensors):
        out = F.scaled_dot_product_attention(*tensors, **options)
        return out.mul_(2) if edits_inside else out

    out = CONTEXTS[context](attend)(*tensors)
    order = memory_order(out)
    if edits_outside:
        out += torch.ones((), device=device, requires_grad=True)
    # Checkpointing runs forward again, on whatever the tensors then hold.
    for i in [] if "checkpoint" in context else edits:
        with torch.inference_mode(tensors[i].is_inference()), torch.no_grad():
            tensors[i].zero_()
    learned = [tensors[i] for i in dense if tensors[i].requires_grad]
    if not (learned and out.requires_grad):
        return order, out, ()
    dout = torch.randn(out.shape, device=device, dtype=out.dtype)
    return order, out, torch.autograd.grad(out, learned, dout, materialize_grads=True)


def check_program(seed, context, device):
    """Whether the program runs without Rapt, and then reaches it."""
    try:
        expected = run_program(seed, context, device)
    except (AssertionError, IndexError, RuntimeError):
        return False
    if not all(x.isfinite().all() for x in (expected[1], *expected[2])):
        return False
    with rapt.enable(), counting_calls() as calls:
        order, out, gradients = run_program(seed, context, device)
    assert (order, out.dtype, len(gradients)) == (expected[0], expected[1].dtype, len(expected[2]))
    assert_near((out, [x.to(out.dtype) for x in gradients]), expected[1:], roundings=16)
    return bool(calls)


@pytest.mark.parametrize("context", CONTEXTS)
def test_random_programs(context, device, subtests, pytestconfig):
    on_gpu = 20 if pytestconfig.getoption("stress") else 10
    count = 3 if context == "compiled" else {"cpu": 60, "cuda": on_gpu}[device.type]
    reached = 0
    for seed in range(count):
        with subtests.test(seed=seed):
            reached += check_program(seed, context, device)
    assert reached >= count / 3
