"""What attn_implementation="rapt" does with masks, offsets and other arguments."""

import contextlib
import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import DECODER, ROUNDINGS, padded_batch, pair
from support import assert_near, dtype_for, integers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils as masks

import rapt
from rapt.integrations.transformers import IGNORED_ARGUMENTS, attend, make_mask

LAYER = torch.nn.Module()


def plain(q, k, v, visible):
    """Gives 0 for a row that sees no key."""
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2)


def sequence_ids(offsets, batch, length):
    return (torch.arange(batch * length)[:, None] >= offsets.cpu()).sum(1).view(batch, length)


@st.composite
def mask_arguments(draw):
    batch, queries = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 9]))
    past, dropped, spare = draw(
        st.sampled_from([(0, 0, 0)] * 3 + [(5, 0, 0), (5, 2, 0), (3, 0, 4)])
    )
    torch.manual_seed(draw(st.integers(0, 99)))
    size = draw(st.integers(1, 12))
    ids = (torch.rand(batch, past + queries + spare) < 0.3).cumsum(1)
    blocks = masks.blockwise_overlay(ids % 2 * ids - 1)
    function = draw(
        st.sampled_from(
            [
                masks.causal_mask_function,
                masks.bidirectional_mask_function,
                masks.sliding_window_causal_mask_function(size),
                masks.sliding_window_bidirectional_mask_function(size),
                masks.chunked_causal_mask_function(size, torch.arange(batch)),
                masks.or_masks(masks.causal_mask_function, blocks),
                lambda b, h, q, k: (q + k) % 2 == 0,
            ]
        )
    )
    if past == 0 and draw(st.booleans()):
        function = masks.and_masks(function, masks.packed_sequence_mask_function(ids))
    padding = draw(st.sampled_from([None, 0.0, 0.3]))
    return dict(
        batch_size=batch,
        q_length=queries,
        kv_length=past + queries + spare - dropped,
        q_offset=torch.tensor(past) if spare else past,
        kv_offset=dropped,
        mask_function=function,
        attention_mask=None if padding is None else torch.rand(batch, past + queries) >= padding,
        allow_is_causal_skip=function is masks.causal_mask_function and not spare,
    )


@settings(max_examples=300, derandomize=True, deadline=None)
@given(mask_arguments(), st.data())
def test_any_mask_with_any_offsets(arguments, data):
    batch, queries, keys = (arguments[x] for x in ("batch_size", "q_length", "kv_length"))
    expected = masks.eager_mask(**arguments)
    assert torch.equal(make_mask(**arguments) + 0, expected)

    mask, options = make_mask(**arguments), {}
    if queries > 2 and data.draw(st.booleans()):
        mask, expected, queries = mask[:, :, -4:, :], expected[:, :, -4:, :], 4
    visible = expected == 0
    if queries == keys and data.draw(st.booleans()):
        ends = data.draw(st.lists(st.integers(0, batch * keys), min_size=1, max_size=4))
        offsets = torch.tensor([0, *sorted(ends)], dtype=torch.int32)
        options = dict(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
        ids = sequence_ids(offsets, batch, keys)
        visible = visible & (ids[:, None, :, None] == ids[:, None, None, :])
    q, (k, v) = torch.randn(batch, 2, queries, 8), torch.randn(2, batch, 2, keys, 8)
    assert_near(attend(LAYER, q, k, v, mask, **options)[0], plain(q, k, v, visible))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.ones(6) + x,
        lambda x: 1 - x / 2,
        lambda x: x[:, 0, -1],
        lambda x: (x == 0).sum(-1),
        lambda x: torch.cat([x, x], -1),
        lambda x: torch.ones(6).masked_fill(mask=x < 0, value=0),
        lambda x: x.expand(2, 3, -1, -1).double(),
        lambda x: x.to(torch.float64),
        lambda x: x.to("cpu")[:, :, 1:3] * 1,
        lambda x: copy.deepcopy(x).clone(),
        lambda x: torch.tensor([*x.shape, x.size(2), x.dim(), len(x), x.is_floating_point()]),
    ],
)
def test_a_model_finds_the_mask_of_eager(use):
    torch.testing.assert_close(use(make_mask(1, 6, 6)), use(masks.eager_mask(1, 6, 6)))


@pytest.mark.parametrize("use", [lambda x: ~x, lambda x: x & torch.eye(6).bool().flip(0)])
def test_a_model_that_takes_the_mask_for_boolean_finds_that_of_sdpa(use):
    expected = masks.sdpa_mask(1, 6, 6, allow_is_causal_skip=False)
    assert torch.equal(use(make_mask(1, 6, 6)), use(expected))


def hide_in_place(mask):
    mask[..., 1:] = -torch.inf


def hide_through_a_view(mask):
    mask[:, :, 1:].narrow(3, 1, 5).fill_(-torch.inf)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("edit", [hide_in_place, hide_through_a_view])
@torch.inference_mode()
def test_a_models_edit_of_its_mask_counts(edit, compiled):
    def run(x):
        mask = make_mask(1, 6, 6)
        edit(mask)
        return attend(LAYER, x, x, x, mask)[0]

    x = torch.randn(1, 2, 6, 8)
    out = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x)
    assert_near(out, x[:, None, :, 0].expand_as(out))


def packed(device, *lengths):
    offsets = integers(device, 0, *lengths).cumsum(0, dtype=torch.int32)
    positions = torch.cat([torch.arange(x, device=device) for x in lengths])[None]
    tokens = torch.randint(3, 99, positions.shape, device=device)
    options = dict(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    return dict(input_ids=tokens, position_ids=positions), options


@pytest.mark.parametrize("case", ["chunks", "left padding", "prefix"])
def test_offsets_keep_a_pattern_that_they_cannot_express(case, device):
    model, eager = pair("llama4" if case == "chunks" else "llama", device)
    inputs, offsets = packed(device, 12)
    keys = torch.arange(12, device=device)
    if case == "left padding":
        inputs["attention_mask"] = (keys >= 3)[None].long()
    if case == "prefix":
        hidden = (keys > keys[:, None]) & (keys >= 6)
        inputs["attention_mask"] = -1e4 * hidden[None, None]
    expected = eager(**inputs).logits[:, 3:]
    assert_near(model(**inputs, **offsets).logits[:, 3:], expected, ROUNDINGS)


class Operations(TorchDispatchMode):
    """Notes the largest tensor, and how often a value is read from one."""

    largest = reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        self.largest = max([self.largest, *(x.untyped_storage().nbytes() for x in tensors)])
        self.reads += function is torch.ops.aten._local_scalar_dense.default
        return results


@pytest.mark.parametrize(
    "case",
    ["offsets", "offsets without a cache", "positions", "padding", "padded offsets", "nothing"],
)
@torch.no_grad()
def test_no_mask_of_every_query_and_key_is_built(case):
    length, settings = 2048, DECODER | dict(hidden_size=16, head_dim=8, sliding_window=100)
    config = transformers.MistralConfig(**settings, attn_implementation="rapt")
    inputs, offsets = packed("cpu", length // 2, length // 2)
    options = {
        "offsets": offsets,
        "offsets without a cache": offsets | dict(use_cache=False),
        "padding": dict(attention_mask=torch.arange(length)[None] > 5),
        "positions": dict(use_cache=False),
        "nothing": {},
    }
    options["padded offsets"] = offsets | options["padding"]
    with Operations() as seen:
        transformers.MistralModel(config)(**inputs, **options[case])
    assert seen.largest < length**2 / 4


@pytest.mark.parametrize("use_vmap", [False, True])
def test_nor_is_one_built_for_chunks_or_images(use_vmap):
    length = 2048
    x, tokens = torch.randn(1, 1, length, 8), torch.arange(length)[None]
    images = masks.blockwise_overlay((tokens // 100).where(tokens // 100 % 2 == 1, -1))
    chunks = masks.chunked_causal_mask_function(300, torch.tensor([5]))
    arguments = (1, length, length, 0, 0, masks.or_masks(chunks, images), tokens >= 5)
    with Operations() as seen:
        out, _ = attend(LAYER, x, x, x, make_mask(*arguments, use_vmap=use_vmap))
    assert seen.largest < length**2 / 4
    assert_near(out, plain(x, x, x, masks.sdpa_mask(*arguments)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "function", [lambda b, h, q, k: q.gcd(k) < 3, lambda b, h, q, k: q // 4 >= k // 4]
)
def test_a_function_of_the_models_own_whether_rapt_can_trace_it_or_not(function, compiled, device):
    def run(x):
        mask = make_mask(1, 9, 9, mask_function=function, use_vmap=True, device=device)
        return attend(LAYER, x, x, x, mask)[0]

    torch.compiler.reset()
    x = torch.randn(1, 2, 9, 64, device=device, dtype=dtype_for(device))
    out = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x)
    rows = torch.arange(9, device=device)
    assert_near(out, plain(*[x.double()] * 3, function(0, 0, rows[:, None], rows)))


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
@pytest.mark.parametrize("padded", [False, True])
def test_no_more_values_are_read_than_under_sdpa(name, padded):
    inputs, reads = padded_batch("left", "cpu"), []
    for implementation in ("rapt", "sdpa"):
        model = pair(name, torch.device("cpu"), implementation)[0]
        with Operations() as seen:
            model(inputs["input_ids"], attention_mask=inputs["attention_mask"] if padded else None)
        reads.append(seen.reads)
    assert reads[0] <= reads[1]


def test_compiled_packing_builds_no_mask(device):
    model, eager = pair("gemma2", device)
    inputs, offsets = packed(device, 9, 1, 13)
    graphs = []
    model.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    actual = model(**inputs, **offsets, use_cache=False).logits
    assert_near(actual, eager(**inputs, use_cache=False).logits, ROUNDINGS)
    assert "pack_mask" not in graphs[0]

    # Offsets that run backwards, and too few for the positions.
    for ends in ((0, 10, 9, 23), (0, 23, 23, 23)):
        offsets["cu_seq_lens_q"].copy_(integers(device, *ends))
        inputs["position_ids"].zero_()
        with pytest.raises(rapt.BadLengthsError):  # noqa: PT012
            model(**inputs, **offsets, use_cache=False)
            rapt.check_errors()
        with contextlib.suppress(rapt.BadLengthsError):  # A later layer may have met them too.
            rapt.check_errors()


@pytest.mark.parametrize("ends", [(4, 12), (0, 8, 4, 12), (0, 13)])
@pytest.mark.parametrize("name", ["llama", "llama4"])
def test_bad_offsets_raise(name, ends):
    offsets = integers("cpu", *ends)
    with pytest.raises(ValueError, match="cu_seq_lens_q must start at 0"):
        pair(name, torch.device("cpu"))[0](
            torch.ones(1, 12).long(), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets
        )


@pytest.mark.parametrize("name", ["sinks", "s_aux"])
def test_sinks_under_either_name(name):
    x = torch.ones(1, 1, 1, 4)
    out, _ = attend(LAYER, x, x, x, None, scaling=0.0, **{name: torch.zeros(1)})
    assert_near(out, x / 2)


@pytest.mark.parametrize("offsets", [None, torch.tensor([0, 3, 6])])
def test_a_sink_for_each_query(offsets):
    (q, k, v), sinks = torch.randn(3, 2, 2, 3, 8), torch.randn(2, 2, 3, 1, requires_grad=True)
    out, _ = attend(LAYER, q, k, v, None, sinks=sinks, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    expected = (torch.cat([q @ k.mT * 8**-0.5, sinks], 3).softmax(3)[..., :3] @ v).transpose(1, 2)
    assert_near(*((x, torch.autograd.grad(x.sum(), sinks)) for x in (out, expected)))


def test_a_caller_without_a_mask_gets_is_causal_and_the_window():
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    out, _ = attend(LAYER, q, k, v, None, is_causal=True, sliding_window=3)
    assert_near(out, plain(q, k, v, torch.ones(6, 6).tril().triu(-2).bool()))


def test_indices_choose_each_key_once_and_those_outside_none():
    q, k, v = torch.randn(3, 1, 2, 3, 8)
    indices = torch.tensor([[[2, -1, 3], [0, 1, 0], [1, 1, 2**32]]])
    out, _ = attend(LAYER, q, k, v, None, indices=indices, is_causal=False)
    assert_near(out, plain(q, k, v, torch.tensor([[0, 0, 1], [1, 1, 0], [0, 1, 0]]).bool()))


@pytest.mark.parametrize("key_heads", [1, 4])
@pytest.mark.parametrize("groups", [1, 2])
def test_lists_combine_with_a_pattern_and_offsets_as_lists_or_as_a_mask(groups, key_heads):
    for count in (3, 30):
        q, (k, v) = torch.randn(2, 4, 32, 8), torch.randn(2, 2, key_heads, 32, 8)
        indices, real = torch.randint(32, (2, groups, 32, count)), torch.rand(2, 32) > 0.2
        rule = masks.sliding_window_causal_mask_function(12)
        mask = make_mask(2, 32, 32, mask_function=rule, attention_mask=real)
        offsets = integers("cpu", 0, 10, 32, 64)
        out, _ = attend(
            LAYER, q, k, v, mask, indices=indices, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets
        )
        chosen = torch.zeros(2, groups, 32, 32).bool().scatter(3, indices, True)
        visible = chosen.repeat_interleave(4 // groups, 1) & ~~mask
        visible[0, :, 10:, :10] = False
        assert_near(out, plain(q, k.expand_as(q), v.expand_as(q), visible))


@pytest.mark.parametrize(
    "options",
    [
        dict(head_mask=torch.ones(2)),
        dict(an_argument_of_a_later_version=0),
        dict(block_indices=torch.zeros(1, 1, 4, 1).long()),
        dict(indices=torch.zeros(1, 3, 1).long()),
        dict(cu_seq_lens_q=torch.tensor([0, 4])),
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_argument_that_cannot_be_applied_raises(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pair("llama", torch.device("cpu"))[0](torch.ones(1, 4).long(), **options)


def test_arguments_with_no_bearing_on_attention_pass(request):
    model, tokens = pair("llama", torch.device("cpu"))[0], torch.ones(1, 4).long()
    IGNORED_ARGUMENTS.add("step")
    request.addfinalizer(lambda: IGNORED_ARGUMENTS.remove("step"))
    options = dict(token_type_ids=tokens, num_items_in_batch=3, head_mask=None, step=7)
    actual = model(tokens, labels=tokens, output_attentions=False, image_sizes=[8], **options)
    assert torch.equal(actual.logits, model(tokens).logits)


@pytest.mark.parametrize("packed", [False, True])
def test_the_weights_are_those_of_eager(packed, device):
    ours, eager = pair("llama", device)
    tokens = torch.arange(9, device=device)[None]
    options = dict(output_attentions=True, use_cache=False)
    if packed:
        options["position_ids"] = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=device)
    offsets = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), integers(device, 0, 4, 9))
    actual = ours(tokens, **options, **offsets if packed else {})
    assert_near(actual.attentions, eager(tokens, **options).attentions, ROUNDINGS)

    with pytest.raises(ValueError, match="head_mask"):
        ours(tokens, head_mask=tokens, **options)
    assert attend(LAYER, *torch.randn(3, 1, 2, 3, 8), None)[1] is None  # The request has ended.
