"""What only the CPU back end has: instruction sets, threads, and products for few queries."""

import math

import pytest
import torch
from cases import BF16, FP16, FP32, Case, check, check_case, random_dout, require_same, run
from processes import python

import rapt

CPU = torch.device("cpu")
INSTRUCTION_SETS = ["generic", "avx2", "avx512", "avx512_bf16", "amx"]
EVERYTHING = dict(
    mask="bhqk", bias="hqk", bias2="bk", alibi="h", sinks=True, softcap=5.0, dropout_p=0.3
)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        # One, two, three and four queries for a key head, with the keys split and not.
        Case(sq=1, sk=2100, d=144),
        Case(sq=1, sk=77, h=4, hk=2, d=48, dv=7),
        Case(sq=3, sk=2100, d=40, causal=True, **EVERYTHING),
        Case(sq=2, sk=3100, h=4, hk=2, window=(1500, 0)),
        # Key heads that share a task, in parts of unequal size.
        Case(sq=1, sk=600, h=21, hk=7, d=32, **EVERYTHING),
        Case(sq=1, sk=300, h=19, d=16, layout="bhsd", mask="hk", pattern="padding"),
        # Several heads in a tile.
        Case(sq=5, sk=1100, h=6, hk=1, b=2, causal=True, **EVERYTHING),
        Case(sq=21, sk=90, h=8, hk=2, b=2, window=(30, 2), **EVERYTHING),
        # Strips of one to four vectors, and odd counts on every summed axis.
        Case(sq=97, sk=131, d=33, dv=47),
        Case(sq=150, d=80, causal=True, q_offset=-21, bias="k"),
        # Enough keys for AMX to overlap its products with softmax.
        Case(sq=170, sk=330, d=40, dv=72, causal=True, mask="hqk", bias="qk"),
        # More tiles than a block holds.
        Case(sq=1100, sk=70, h=1, d=16),
        Case(sq=81, sk=72, d=17, dv=1, causal=True, **EVERYTHING),
        # Gradients that cancel only if the output is restored exactly.
        Case(sq=40, sk=1, d=40, dropout_p=0.3),
        # Lists of keys: for few heads, for part of a tile, and for more than a tile.
        Case(sq=19, sk=150, h=6, hk=2, d=24, chosen=70, causal=True, **EVERYTHING),
        Case(sq=3, sk=90, h=21, hk=1, d=33, dv=7, chosen=20, index_block=7, **EVERYTHING),
        Case(sq=2, sk=60, h=150, hk=1, d=16, dv=8, chosen=300, latent="value_dim"),
    ],
    ids=str,
)
def test_every_path_through_the_kernels(case, dtype):
    check_case(case.but(dtype=dtype), CPU)


@pytest.mark.parametrize("sq", [2, 37])
@pytest.mark.parametrize("d", [64, 40])
def test_every_fp8_value_is_read_exactly(sq, d):
    """With one key, the output is its value."""
    values = torch.arange(8 * d).to(torch.uint8).view(torch.float8_e4m3fn).view(8, 1, 1, d)
    q = torch.zeros(8, sq, 1, d, dtype=BF16)
    out = rapt.attention(q, torch.zeros_like(values), values)
    torch.testing.assert_close(out, values.to(BF16).expand_as(q), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_keys_past_the_last_one_in_sight_are_not_read(dtype):
    arguments = Case(dtype, sq=70, sk=200, causal=True, q_offset=5).arguments(CPU)
    dout = random_dout(arguments)
    clean = check(arguments, dout)
    for name in "kv":
        arguments[name].detach()[:, 75:] = math.nan
    require_same(run(arguments, dout), clean)


def test_a_large_bias_leaves_the_spare_lanes_of_a_tile_empty():
    arguments = Case(sq=37, bias="k", bias_dtype=FP32).arguments(CPU)
    arguments["bias"].detach().add_(128)
    check(arguments)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS[:-1])
def test_each_narrower_instruction_set(isa):
    x = torch.zeros(1, 1, 1, 8)
    active = rapt.explain(x, x, x).split()[1]
    if INSTRUCTION_SETS.index(isa) >= INSTRUCTION_SETS.index(active):
        pytest.skip(f"the other tests run on {active}")
    tests = [__file__, "-k", "not instruction_set and not thread_count"]
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, env={"RAPT_CPU_ISA": isa})


@pytest.mark.parametrize(
    ("isa", "words"), [("generic", "cpu: generic"), ("sse9", 'RAPT_CPU_ISA is "sse9", but must be')]
)
def test_the_cap_on_the_instruction_set_is_obeyed_or_refused(isa, words):
    program = "import rapt, torch; x = torch.zeros(1, 1, 1, 8); print(rapt.explain(x, x, x))"
    refused = isa not in INSTRUCTION_SETS
    assert words in python("-c", program, env={"RAPT_CPU_ISA": isa}, status=int(refused))


@pytest.mark.parametrize(
    "case",
    [
        Case(h=1, sq=700, causal=True, sinks=True, dropout_p=0.2),
        Case(h=2, hk=1, sq=300, sk=650, window=(100, 20), dtype=FP32),
        Case(h=4, hk=1, sq=1, sk=5000),
        Case(b=3, h=2, hk=1, q_side="gaps", k_side="packed", mask="bqk", pattern="blocks"),
        Case(outer=2, b=5, sq=70, bias="ohqk", bias2="obk", bias_dtype=FP32),
        Case(b=40, sq=20, bias="1", bias2="q", bias_dtype=FP32),
        # Chains that threads share block by block.
        Case(h=1, sq=600, d=16, bias="hqk", bias2="k", bias_dtype=FP32),
        Case(b=2, h=4, hk=2, sq=330, d=16, window=(70, 0), bias="qk", bias_dtype=FP32),
        Case(b=5, h=3, sq=400, d=16, causal=True, q_side="packed", k_side="packed"),
        # Lists of keys, in more waves on fewer threads.
        Case(b=2, h=4, hk=2, sq=90, d=32, chosen=100, bias="k", bias2="hq", bias_dtype=FP32),
        Case(h=70, hk=1, sq=5, sk=70, d=16, dv=8, chosen=90, sinks=True, latent="value_dim"),
    ],
    ids=str,
)
def test_the_thread_count_changes_no_bit(case, set_threads):
    arguments = case.but(deterministic=True).arguments(CPU)
    dout = random_dout(arguments)
    set_threads(1)
    alone = check(arguments, dout)
    for threads in (2, 7):
        set_threads(threads)
        require_same(run(arguments, dout), alone)
