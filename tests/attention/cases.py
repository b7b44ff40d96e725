"""Describes attention problems, makes their tensors and holds Rapt's results to the reference."""

import contextlib
import dataclasses
import itertools
import math
import random

import gpu_memory
import pytest
import torch
from mask_programs import random_lists
from sampling import param
from torch.utils._pytree import tree_map

import rapt
from rapt import accuracy, reference

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FP8 = torch.float8_e4m3fn


@dataclasses.dataclass(frozen=True)
class Case:
    """A problem with random data, the same on every device.

    `mask`, `bias`, `bias2` and `alibi` name the axes on which that tensor is full, out of
    o (outer batch), b (batch), h (heads), q and k. It broadcasts over the rest; "1" is over all.
    `q_side` and `k_side` are "fixed", "used", "packed" or "gaps" (packed, with used lengths); the
    lengths of a side that is not fixed are drawn up to `sq` or `sk`. With `page`, `k_side` is
    "fixed" or "used", and `sk` is rounded up to whole pages. Paged and fp8 cases are `inference`.
    `latent` makes the values the first `dv` channels of k: as a "view", or by "value_dim".
    """

    dtype: torch.dtype = BF16
    d: int = 64
    dv: int | None = None
    outer: int | None = None
    b: int = 1
    h: int = 2
    hk: int | None = None
    sq: int = 333
    sk: int | None = None
    crowded: bool = False  # On a GPU, grow the batch until every block has several work items.
    layout: str = "bshd"
    q_side: str = "fixed"
    k_side: str = "fixed"
    index_dtype: torch.dtype = torch.int32
    causal: bool = False
    window: tuple | None = None
    q_offset: int | str | None = None  # "each": a tensor with an offset for each sequence.
    scale: float | None = None
    softcap: float | None = None
    mask: str | None = None
    pattern: str = "random"  # Of the mask: "random", "blocks" or "padding".
    block_mask: str | None = None  # `mask` is a BlockMask: of a "function", "lists" or "both".
    block_size: tuple[int, int] = (128, 128)  # Of its lists.
    bias: str | None = None
    bias2: str | None = None
    bias_dtype: torch.dtype | None = None
    alibi: str | None = None
    learned_alibi: bool = False
    sinks: bool = False
    dropout_p: float = 0.0
    deterministic: bool = False
    page: int | None = None
    cache_dtype: torch.dtype | None = None
    descale: str | None = None  # The axes, out of b and h, on which the scales vary; or "1".
    chosen: int | None = None  # The entries in each list of `key_indices`.
    index_block: int = 1
    shared_lists: bool = False  # One list for all key heads.
    latent: str | None = None
    inference: bool = False
    dlse: bool = False
    seed: int = 0

    def __str__(self):
        def spell(name, value):
            text = str(value).replace("torch.", "").replace(" ", "")
            return name if value is True else f"{name}={text}"

        fields = ((f, getattr(self, f.name)) for f in dataclasses.fields(self))
        return ",".join(spell(f.name, x) for f, x in fields if x != f.default) or "default"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self, device):
        """The keyword arguments of `rapt.attention`, asking for every gradient that is learned."""
        case = self.but(dv=self.dv or self.d, hk=self.hk or self.h)
        if self.sk is None:
            case = case.but(sk=self.sq)
        if self.page:
            case = case.but(sk=math.ceil(case.sk / self.page) * self.page)
        if self.page or FP8 in (self.dtype, self.cache_dtype):
            case = case.but(inference=True)
        if self.crowded and device.type == "cuda":
            tiles = case.h * math.ceil(case.sq / 192)
            case = case.but(b=math.ceil(2.5 * 132 / tiles))
        return _Maker(case, device).arguments()


class _Maker:
    def __init__(self, case, device):
        self.case = case
        self.device = device
        self.generator = torch.Generator().manual_seed(case.seed)
        self.random = random.Random(case.seed)
        self.batch = (case.b,) if case.outer is None else (case.outer, case.b)

    def normal(self, shape, dtype):
        values = torch.randn(shape, generator=self.generator)
        return values.to(self.device, dtype).requires_grad_(not self.case.inference)

    def integers(self, values, shape):
        return torch.tensor(values, dtype=self.case.index_dtype, device=self.device).view(shape)

    def lengths(self, longest):
        count = math.prod(self.batch)
        edges = [longest, self.random.randint(0, longest), 0, min(1, longest)]
        lengths = [*edges, *(self.random.randint(0, longest) for _ in range(count))][:count]
        self.random.shuffle(lengths)
        return lengths

    def side(self, name, kind, longest, heads):
        """The side's length arguments, and the shape of its tensors less the head size."""
        lengths = self.lengths(longest)
        made = {}
        if kind in ("used", "gaps"):
            made[f"seqlens_{name}"] = self.integers(lengths, self.batch)
        if kind in ("fixed", "used"):
            axes = (longest, heads) if self.case.layout == "bshd" else (heads, longest)
            return made, (*self.batch, *axes)
        gaps = [self.random.randint(0, 20) * (kind == "gaps") for _ in range(len(lengths) + 2)]
        gaps[0] *= name == "k"  # Query offsets start at 0.
        spans = (length + gap for length, gap in zip(lengths, gaps[2:], strict=True))
        offsets = list(itertools.accumulate(spans, initial=gaps[0]))
        made[f"cu_seqlens_{name}"] = self.integers(offsets, -1)
        return made, (offsets[-1] + gaps[1], heads)

    def scores_shape(self, axes):
        sizes = (*self.batch, self.case.h, self.case.sq, self.case.sk)
        names = "obhqk"[-len(sizes) :]
        return [size if name in axes else 1 for name, size in zip(names, sizes, strict=True)]

    def mask(self):
        *matrices, rows, columns = self.scores_shape(self.case.mask)

        def uniform(*shape):
            return torch.rand(*matrices, *shape, generator=self.generator)

        if self.case.pattern == "padding":
            return (torch.arange(columns) < uniform(1, 1) * columns).expand(*matrices, rows, -1)
        density = 0.7
        if self.case.pattern == "blocks":  # Wider than a tile, and empty, full or mixed.
            density = (uniform(rows // 200 + 1, columns // 150 + 1) * 5 - 2).clamp(0, 1)
            density = density[..., torch.arange(rows)[:, None] // 200, torch.arange(columns) // 150]
        return uniform(rows, columns) < density

    def block_mask(self):
        *batch, heads, _, _ = self.scores_shape(self.case.mask)
        matrices = (1 if math.prod(batch) == 1 else math.prod(self.batch), heads)
        lengths = (self.case.sq, self.case.sk)
        starts = torch.rand(*matrices, max(*lengths, 1), generator=self.generator) < 0.01
        doc = starts.cumsum(-1).to(self.device)

        def function(b, h, i, j):
            b, h = (x if size > 1 else 0 for x, size in zip((b, h), matrices, strict=True))
            return (doc[b, h, i] == doc[b, h, j]) | (j % 200 < 20)

        if self.case.block_mask == "function":
            return rapt.create_block_mask(function, *matrices, *lengths, self.device)
        size = self.case.block_size
        lists = (random_lists(matrices, lengths, size, x, self.generator) for x in (0.5, 0.2))
        lists = [x.to(self.device) for pair in lists for x in pair]
        mask_mod = function if self.case.block_mask == "both" else None
        return rapt.BlockMask.from_kv_blocks(*lists, size, mask_mod, lengths)

    def lists(self, made):
        """Entries that repeat or are negative now and then. Those of unused queries are bad."""
        case = self.case

        def lengths(side, longest):
            if (used := made.get(f"seqlens_{side}")) is not None:
                return used.flatten().tolist()
            offsets = made.get(f"cu_seqlens_{side}")
            return [longest] * math.prod(self.batch) if offsets is None else offsets.diff().tolist()

        offsets = made.get("cu_seqlens_q")
        axes = (*self.batch, case.sq) if offsets is None else made["q"].shape[:1]
        shape = (math.prod(axes), 1 if case.shared_lists else case.hk, case.chosen)
        blocks = torch.full((shape[0], 1, 1), -1)
        for i, (rows, keys) in enumerate(
            zip(lengths("q", case.sq), lengths("k", case.sk), strict=True)
        ):
            start = i * case.sq if offsets is None else int(offsets[i])
            blocks[start : start + rows] = math.ceil(keys / case.index_block)
        entries, chance = torch.rand(2, *shape, generator=self.generator)
        # Most lists have few gaps, and some have little else.
        gaps = 1.2 * torch.rand(*shape[:2], 1, generator=self.generator) ** 8
        limits = torch.iinfo(case.index_dtype)
        entries = (entries * blocks).long().where((chance > gaps) & (blocks > 0), -1)
        entries = entries.masked_fill(chance < 0.01, limits.min).masked_fill(blocks < 0, limits.max)
        return entries.view(*axes, *shape[1:]).to(self.device, case.index_dtype)

    def arguments(self):
        case = self.case
        q_lengths, q_shape = self.side("q", case.q_side, case.sq, case.h)
        k_lengths, k_shape = self.side("k", case.k_side, case.sk, case.hk)
        made = q_lengths | k_lengths
        made["q"] = self.normal((*q_shape, case.d), case.dtype)
        made["k"] = self.normal((*k_shape, case.d), case.cache_dtype or case.dtype)
        made["v"] = self.normal((*k_shape, case.dv), case.cache_dtype or case.dtype)
        for name in ("layout", "causal", "window", "q_offset", "scale", "softcap", "deterministic"):
            made[name] = getattr(case, name)

        if case.q_offset == "each":
            count = math.prod(self.batch)
            offsets = [self.random.randint(-case.sq // 2, case.sk) for _ in range(count)]
            made["q_offset"] = self.integers(offsets, self.batch)
        if case.block_mask:
            made["mask"] = self.block_mask()
        elif case.mask:
            made["mask"] = self.mask().contiguous().to(self.device)
        if case.bias:
            bias_dtype = case.bias_dtype or (BF16 if case.dtype == FP8 else case.dtype)
            first, *second = (
                self.normal(self.scores_shape(axes), bias_dtype)
                for axes in (case.bias, case.bias2)
                if axes
            )
            made["bias"] = (first, *second) if second else first
        if case.alibi:
            shape = (*self.batch, case.h) if "b" in case.alibi else (case.h,)
            slopes = 2 ** (-8 * torch.rand(shape, generator=self.generator) - 2)
            learned = case.learned_alibi and not case.inference
            made["alibi_slopes"] = slopes.to(self.device).requires_grad_(learned)
        if case.sinks:
            made["sinks"] = self.normal((case.h,), FP32)
            made["sinks"].detach().add_(3)
        if case.dropout_p:
            key = self.random.randrange(-(2**63), 2**63)
            made["dropout_p"] = case.dropout_p
            made["dropout_key"] = torch.tensor([key], device=self.device)
        if case.descale:
            shape = [size if "b" in case.descale else 1 for size in self.batch]
            shape = (*shape, case.hk if "h" in case.descale else 1)
            scales = 0.5 + torch.rand(3, *shape, generator=self.generator)
            made["descale"] = tuple(scales.to(self.device))
        if case.chosen is not None:
            made |= dict(key_indices=self.lists(made), index_block=case.index_block)
        made = paged(made, case.page, case.index_dtype) if case.page else made
        return latent(made, case.latent)


def latent(arguments, kind):
    """The same call with the first channels of its keys as its values, unless `kind` is None."""
    k, v = arguments["k"], arguments["v"]
    if kind == "view":
        return arguments | dict(v=k.detach()[..., : v.shape[-1]].requires_grad_(k.requires_grad))
    return arguments if kind is None else arguments | dict(v=None, value_dim=v.shape[-1])


def paged(arguments, page_size, index_dtype=torch.int32):
    """The same call with its keys and values, which fill whole pages, spread over a pool.

    Every slot that is not in use holds NaN, and the unused entries of the table name no page.
    """
    device, dtype = arguments["k"].device, arguments["k"].dtype
    k, v = (arguments[name].detach().cpu().float() for name in "kv")
    if arguments.get("layout") == "bhsd":
        k, v = k.transpose(-2, -3), v.transpose(-2, -3)
    *batch, capacity, _, _ = k.shape
    lengths = arguments.get("seqlens_k", torch.full(batch, capacity)).cpu()
    in_use = torch.arange(capacity) < lengths[..., None]
    pages_in_use = in_use[..., ::page_size]
    pool = int(pages_in_use.sum()) + 2
    places = torch.randperm(pool, generator=torch.Generator().manual_seed(0))[2:]
    table = torch.tensor([-1, pool, 2**31 - 1])[torch.arange(pages_in_use.numel()) % 3]
    table = table.view(pages_in_use.shape).masked_scatter(pages_in_use, places)

    def pooled(x):
        pages = x.where(in_use[..., None, None], math.nan).unflatten(-3, (-1, page_size))
        cache = x.new_full((pool, page_size, *x.shape[-2:]), math.nan)
        return cache.index_put((places,), pages[pages_in_use]).to(device, dtype)

    return arguments | dict(k=pooled(k), v=pooled(v), page_table=table.to(device, index_dtype))


def packed(case, device, offsets_q, offsets_k=None):
    """The case's one sequence, cut at these offsets."""
    arguments = case.arguments(device)
    arguments |= {name: arguments[name].detach()[0].requires_grad_() for name in "qkv"}
    arguments["cu_seqlens_q"] = integers(offsets_q, device)
    arguments["cu_seqlens_k"] = integers(offsets_k or offsets_q, device)
    return arguments


def with_lengths(case, lengths, device):
    """The arguments of `case` with these lengths of keys, paged if it is."""
    capacity = math.ceil(case.sk / (case.page or 1)) * (case.page or 1)
    arguments = case.but(b=len(lengths), sk=capacity, page=None, latent=None).arguments(device)
    arguments["seqlens_k"] = integers(lengths, device)
    return latent(paged(arguments, case.page) if case.page else arguments, case.latent)


def fitted(case, device):
    """On the CPU, the reference's copy of the keys for each wide head would take seconds."""
    if device.type == "cuda":
        return case
    keys = max(150_000 // (case.b * case.h * case.d), 3)
    return case.but(sq=min(case.sq, 5), sk=min(case.sk, keys), page=case.page and case.page // 8)


def plan_of(arguments):
    """Skips the test unless the plan is Hopper's."""
    plan = rapt.explain(**arguments)
    if "Hopper" not in plan:
        pytest.skip("these are paths of the Hopper kernels")
    return plan


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def filled(arguments, **values):
    """Overwrites the named tensors with values that broadcast to them."""
    for name, value in values.items():
        arguments[name].detach().copy_(torch.as_tensor(value))
    return arguments


def mean_value(arguments, keys=slice(None)):
    return arguments["v"][:, keys].double().mean(1, keepdim=True)


def restrided(x, order):
    """The same values, with the axes stored in this order."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def over(variants, shapes=({},), stress=lambda case: False):
    """Runs a test on each variant in each shape.

    Cases that share a compiled kernel stay next to each other, and so mostly in one process. A GPU
    takes the cases for which `stress` holds only with --stress.
    """
    cases = [variant.but(**shape) for variant in variants for shape in shapes]
    return pytest.mark.parametrize("case", [param(x, stress=stress(x)) for x in cases], ids=str)


def attention(**arguments):
    """fp8 queries have a kernel of their own if no LSE is asked for, and its output is given."""
    out, lse = rapt.attention(**arguments, return_lse=True)
    return rapt.attention(**arguments) if arguments["q"].dtype == FP8 else out, lse


def run(arguments, dout=None, dlse=None, function=attention):
    """Rapt's results by name."""
    return accuracy.evaluate(function, arguments, dout, dlse)


def random_dout(arguments):
    q, size = arguments["q"], arguments.get("value_dim") or arguments["v"].shape[-1]
    values = torch.randn(*q.shape[:-1], size, generator=torch.Generator().manual_seed(-1))
    return values.to(q)


def random_dlse(arguments):
    q = arguments["q"]
    values = torch.randn(q.shape[:-1], generator=torch.Generator().manual_seed(-2)).to(q.device)
    return values if arguments.get("layout") == "bhsd" and q.ndim > 3 else values.mT.contiguous()


def padded_scores(arguments):
    """The batch's shape, and the heads, rows and columns, of the reference's scores."""

    def extents(name):
        x, offsets = arguments[name], arguments.get(f"cu_seqlens_{name}")
        if offsets is not None:
            return (len(offsets) - 1,), max(offsets.diff().tolist(), default=0), x.shape[-2]
        x = x.transpose(-2, -3) if arguments.get("layout") == "bhsd" else x
        return x.shape[:-3], *x.shape[-3:-1]

    (batch, rows, heads), (_, columns, _) = extents("q"), extents("k")
    if (table := arguments.get("page_table")) is not None:
        columns = table.shape[-1] * arguments["k"].shape[1]
    return batch, heads, rows, columns


def room_for_reference(arguments, out):
    """Waits for this worker's turn if the reference needs more than its share of the GPU."""
    batch, heads, rows, columns = padded_scores(arguments)
    channels = arguments["q"].shape[-1] + out.shape[-1]
    # The reference holds about nine float64 copies of the scores, and seven of the other tensors.
    copies = 9 * rows * columns + 7 * (rows + columns) * channels
    is_large = 8 * math.prod(batch) * heads * copies > gpu_memory.SHARE
    return gpu_memory.turn(out.device) if is_large else contextlib.nullcontext()


def for_reference(arguments):
    """The same call in the reference's terms: the dropout key becomes the mask it stands for."""
    arguments = {name: x for name, x in arguments.items() if name != "deterministic"}
    if (key := arguments.pop("dropout_key", None)) is not None:
        batch, heads, rows, columns = padded_scores(arguments)
        axes = map(range, (math.prod(batch), heads, rows))
        keep = reference.dropout_keep(key, arguments["dropout_p"], *axes, columns)
        arguments["keep"] = keep.unflatten(0, batch)
    return arguments


def require(results, expected):
    """Fails with one line for each wrong result."""
    if wrong := accuracy.mismatches(results, expected):
        right = [name for name in results if not any(x.startswith(f"{name}:") for x in wrong)]
        pytest.fail("\n".join([*wrong, f"right: {', '.join(right) or 'nothing'}"]), pytrace=False)


def check(arguments, dout="random", dlse=None, function=attention):
    """Holds the output, the LSE and every gradient to the accuracy rule, and returns them."""
    if isinstance(dout, str):
        dout = random_dout(arguments) if accuracy.learned(arguments) else None
    results = run(arguments, dout, dlse, function)
    with room_for_reference(arguments, results["out"]):
        expected = accuracy.expect(for_reference(arguments), dout, dlse)
        require(results, expected)
        if arguments["q"].dtype == FP8:
            require(dict(out=rapt.attention(**arguments, return_lse=True)[0]), expected)
        del expected
    return results


def check_uneven(arguments, dout):
    """`check` of a packed batch that is too large once padded, against one masked sequence.

    If it is causal, its queries and keys have the same offsets.
    """
    formula = for_reference(arguments)
    lengths = [formula.pop(f"cu_seqlens_{name}").diff() for name in "qk"]
    of_query, of_key = map(torch.repeat_interleave, lengths)
    results = run(arguments, dout)
    require(results, accuracy.expect(formula | dict(mask=of_query[:, None] == of_key), dout))
    return results


def weights_of(arguments, average=False, **options):
    """The weights of a call of `attention`."""
    given = {name: x for name, x in arguments.items() if name != "v"}
    return rapt.attention_weights(**given, average_heads=average, **options)


def check_weights(arguments, average=False):
    """Holds the weights and their gradients to the accuracy rule, and returns them."""
    weights = weights_of(arguments, average)
    dweights = None
    if weights.requires_grad:
        values = torch.randn(weights.shape, generator=torch.Generator().manual_seed(-3))
        dweights = values.to(weights)
    results = accuracy.evaluate(lambda **_: (weights, weights), arguments, dweights)
    del results["lse"]
    formula = for_reference(arguments) | dict(weights="mean" if average else "heads")
    require(results, accuracy.expect(formula, dweights))
    return weights.detach()


def random_tangents(arguments, names=("q", "k", "v", "bias", "sinks", "alibi_slopes")):
    generator = torch.Generator().manual_seed(-3)
    tangents = {name: arguments[name] for name in names if arguments.get(name) is not None}
    tangents = tree_map(lambda x: torch.randn(x.shape, generator=generator).to(x), tangents)
    if "alibi_slopes" in tangents:
        tangents["alibi_slopes"] *= arguments["alibi_slopes"].detach()
    return tangents


def check_tangents(arguments, tangents):
    """Holds the output and the tangents of it and of the LSE to the accuracy rule."""
    results = accuracy.evaluate_tangents(attention, arguments, tangents)
    require(results, accuracy.expect_tangents(for_reference(arguments), tangents))
    rapt.check_errors()
    return results


def check_case(case, device):
    arguments = case.arguments(device)
    check(arguments, dlse=random_dlse(arguments) if case.dlse else None)
    rapt.check_errors()


def require_values(results, *, roundings=1, **values):
    """Holds results to stated values, within so many roundings of the largest."""
    expected = {}
    for name, value in values.items():
        result = results[name]
        value = torch.as_tensor(value, dtype=torch.float64).detach().to(result.device)
        largest = float(value.abs().nan_to_num(posinf=0).max()) if value.numel() else 0
        eps = 1e-4 if name == "lse" else torch.finfo(result.dtype).eps
        expected[name] = accuracy.Expected(value.expand(result.shape), roundings * eps * largest)
    require({name: results[name] for name in values}, expected)


def require_same(results, others):
    require_values(results, roundings=0, **others)


def require_finite(results):
    finite = {name: x.nan_to_num() for name, x in results.items() if name != "lse"}
    require_same(results, finite)
