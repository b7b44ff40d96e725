"""Dropout seen from outside: its rate, its independence and its ties to PyTorch's generator."""

import itertools
import math

import pytest
import torch
import torch._functorch.config
from cases import (
    BF16,
    FP16,
    FP32,
    Case,
    attention,
    check,
    for_reference,
    random_dlse,
    random_dout,
    require,
    require_same,
    run,
)
from sampling import param
from torch.utils.checkpoint import checkpoint

import rapt
from rapt import accuracy, reference


def revealing(case, device):
    """Arguments whose output channel c adds up the kept probabilities of keys c, c + 64, ..."""
    arguments = case.arguments(device)
    v = arguments["v"].detach()
    arguments["q"].detach().zero_()
    v.copy_(torch.eye(64)[torch.arange(v.shape[1]) % 64, None])
    return arguments


def drawn_from_generator(arguments):
    return {name: x for name, x in arguments.items() if name != "dropout_key"}


def kept(out):
    return out.transpose(-2, -3) != 0


def require_independent(first, second):
    agreement = (first == second).double().mean().item()
    assert agreement == pytest.approx(0.5, abs=5 * 0.5 / math.sqrt(first.numel()))


def test_backward_uses_the_mask_that_forward_shows(device):
    arguments = Case(sq=200, causal=True, dropout_p=0.3).arguments(device)
    blocks = []
    for first in range(0, 200, 64):
        v = torch.eye(264)[:200, None, first : first + 64].to(arguments["v"]).expand(1, -1, 2, -1)
        blocks.append(kept(run(dict(arguments, v=v))["out"]))
    dout = random_dout(arguments)
    shown = for_reference(arguments) | {"keep": torch.cat(blocks, -1)}
    require(run(arguments, dout), accuracy.expect(shown, dout))


def with_one_key_for_each_row(case, how, device):
    if how == "length":
        return case.but(sk=1).arguments(device)
    if how == "window":
        return case.but(window=(0, 0)).arguments(device)
    if how == "causal":  # All rows but the last see nothing.
        return case.but(causal=True, q_offset=1 - case.sq).arguments(device)
    chosen = torch.randint(case.sk, (case.sq,), generator=torch.Generator().manual_seed(case.seed))
    shown = torch.eye(case.sk, dtype=torch.bool)[None, None, chosen].to(device)
    if how == "mask":
        return case.arguments(device) | {"mask": shown}
    return case.arguments(device) | {"bias": ~shown * torch.tensor(-30).to(device, case.dtype)}


@pytest.mark.parametrize(
    ("dtype", "how"),
    [
        param(dtype, how, stress=dtype != BF16 and how not in ("length", "dominance"))
        for dtype in (BF16, FP16, FP32)
        for how in ("length", "window", "causal", "mask", "dominance")
    ],
    ids=str,
)
def test_gradients_cancel_where_a_row_attends_to_one_key(dtype, how, device):
    shapes = [(1, 5), (3, 300), (70, 70), (130, 300)]
    rates = [0.001, 0.1, 0.3, 0.9]
    for seed, ((sq, sk), p) in enumerate(itertools.product(shapes, rates)):
        case = Case(dtype=dtype, d=32, h=4, sq=sq, sk=sk, dropout_p=p, seed=seed)
        arguments = with_one_key_for_each_row(case, how, device)
        # A gradient of the LSE must be this small not to hide an error.
        check(arguments, dlse=random_dlse(arguments) * 2**-16 if seed % 3 == 0 else None)


@pytest.mark.parametrize("sk", [1, 300])
def test_gradients_cancel_where_the_one_value_is_subnormal(sk, device):
    for seed, p in enumerate([0.001, 0.1, 0.3, 0.9]):
        case = Case(dtype=FP16, d=32, h=4, sq=70, sk=sk, window=(0, 0), dropout_p=p, seed=seed)
        arguments = case.arguments(device)
        arguments["v"].detach().mul_(2**-16)
        check(arguments, dout=random_dout(arguments) * 256)


def test_masks_are_independent(device):
    case = Case(b=4, h=8, hk=2, sq=256, sk=64, dropout_p=0.5)
    arguments = drawn_from_generator(revealing(case, device))
    mask = kept(run(arguments)["out"])
    require_independent(mask, kept(run(arguments)["out"]))
    for axis, size in enumerate(mask.shape):
        for step in (step for step in (1, 2, 4, 8, 16, 32) if step < size):
            require_independent(*(mask.narrow(axis, at, size - step) for at in (0, step)))

    arguments |= {name: arguments[name].flatten(0, 1) for name in "qkv"}
    offsets = torch.arange(5, device=device)
    out = run(dict(arguments, cu_seqlens_q=256 * offsets, cu_seqlens_k=64 * offsets))["out"]
    require_independent(*(out != 0).chunk(2))


def test_heads_differ_where_positions_pass_32_bits(device):
    arguments = revealing(Case(sq=65536, window=(63, 0), dropout_p=0.5), device)
    require_independent(*kept(run(arguments)["out"])[0, :, 64:])


@pytest.mark.parametrize("p", [0.1, 0.001])
def test_the_rate_is_p_itself(p, device):
    case = Case(b=3, h=8, hk=1, sq=2048, dropout_p=p)
    out = run(revealing(case, device))["out"].double()
    entries = case.b * case.h * case.sq**2
    dropped = 1 - (out * case.sq * (1 - p)).round().sum().item() / entries
    assert dropped == pytest.approx(p, abs=5 * math.sqrt(p * (1 - p) / entries))
    assert out.sum(-1).mean().item() == pytest.approx(1, abs=2**-8)


def test_rate_zero_leaves_the_generator_alone(device):
    module = torch.cuda if device.type == "cuda" else torch
    arguments = Case().arguments(device)
    before = module.get_rng_state()
    run(dict(arguments, dropout_p=0.0))
    assert torch.equal(module.get_rng_state(), before)


def test_rate_one_gives_zeros(device):
    arguments = Case(dropout_p=1.0).arguments(device)
    require_same(run(arguments, random_dout(arguments)), dict(out=0, dq=0, dk=0, dv=0))


def test_each_graph_replay_has_its_own_mask(gpu):
    arguments = drawn_from_generator(revealing(Case(sq=200, sk=64, dropout_p=0.2), gpu))
    arguments["q"].detach().normal_()
    dout = random_dout(arguments)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        run(arguments, dout)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = run(arguments, dout)
    masks = set()
    for _ in range(3):
        graph.replay()
        keep = kept(results["out"])
        require(results, accuracy.expect(for_reference(arguments) | {"keep": keep}, dout))
        masks.add(tuple(keep.flatten().tolist()))
    assert len(masks) == 3


def layer(q, k, v):
    return rapt.attention(q, k, v, dropout_p=0.2, deterministic=True, return_lse=True)


def recomputed(q, k, v):
    return checkpoint(layer, q, k, v, use_reentrant=False)


def run_layer(function, arguments, compiled):
    torch.compiler.reset()
    function = torch.compile(function, backend="aot_eager") if compiled else function
    torch.manual_seed(7)
    inputs = {name: arguments[name] for name in "qkv"}
    return run(inputs, random_dout(arguments), function=function)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_checkpointing_recomputes_the_mask_that_forward_shows(compiled, device):
    arguments = drawn_from_generator(revealing(Case(sq=200, sk=64, dropout_p=0.2), device))
    results = run_layer(recomputed, arguments, compiled)
    shown = for_reference(arguments) | {"keep": kept(results["out"])}
    require(results, accuracy.expect(shown, random_dout(arguments)))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_checkpointing_does_not_change_what_a_seed_gives(compiled, device):
    arguments = Case().arguments(device)
    # On a GPU, the compiler would give each recomputed draw a generator with a seed of its own, as
    # it does for PyTorch's dropout.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        require_same(*(run_layer(f, arguments, compiled) for f in (recomputed, layer)))


def test_the_pattern_is_the_documented_one(device):
    arguments = revealing(Case(b=2, h=3, sq=200, sk=64, dropout_p=0.37), device)
    keep = reference.dropout_keep(arguments["dropout_key"], 0.37, *map(range, (2, 3, 200)), 64)
    out, _ = attention(**arguments)
    require_same(dict(keep=kept(out).float()), dict(keep=keep))
