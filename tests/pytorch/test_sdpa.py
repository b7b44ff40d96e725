import itertools
import math

import pytest
import torch
from support import (
    assert_near,
    dtype_for,
    integers,
    normal,
    pytorch_sdpa,
    widened,
    with_gradients,
)
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import rapt

sdpa = rapt.scaled_dot_product_attention


def check(*arguments, **options):
    actual = with_gradients(sdpa, *arguments, **options)
    assert actual[0].dtype == arguments[0].dtype
    assert_near(actual, with_gradients(pytorch_sdpa, *widened(arguments), **widened(options)))


def inputs(device, q=(2, 4), k=None, v=None, rows=19, columns=23):
    k = q if k is None else k
    v = k if v is None else v
    shapes = (*q, rows, 64), (*k, columns, 64), (*v, columns, 64)
    return [normal(device, *shape) for shape in shapes]


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2)),
        ((2, 1, 2, 3, 2), (2, 1, 2, 3, 2), (2, 1, 2, 3, 2)),
        ((2, 4), (1, 4), (1, 4)),
        ((2, 4), (2, 1), (2, 1)),
        ((2, 1), (2, 4), (2, 4)),
        ((2, 4), (2, 1), (2, 4)),
        ((2, 4), (), (4,)),
        ((), (2, 4), (3, 2, 1, 1)),
    ],
    ids=str,
)
def test_leading_axes_broadcast(q, k, v, device):
    check(*inputs(device, q, k, v))


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [((2, 6), (2, 2), (2, 2)), ((2, 6), (2, 2), (2, 3)), ((6,), (3,), (3,)), ((2, 6), (2,), (2,))],
    ids=str,
)
def test_grouped_heads(q, k, v, device):
    check(*inputs(device, q, k, v), enable_gqa=True)


@pytest.mark.parametrize("shape", [(23,), (19, 23), (4, 1, 23), (2, 1, 19, 23)], ids=str)
@pytest.mark.parametrize("kind", ["boolean", "learned"])
def test_masks_broadcast(kind, shape, device):
    mask = normal(device, *shape)
    check(*inputs(device), mask > -0.5 if kind == "boolean" else mask)


@pytest.mark.parametrize("shape", [(), (19, 1)], ids=str)
def test_masks_that_hide_whole_rows(shape, device):
    check(*inputs(device), normal(device, *shape) > 0)


@pytest.mark.parametrize("shape", [(19, 23), (2, 1, 1, 1, 1, 23), (3, 1, 2, 19, 23)], ids=str)
def test_masks_of_many_batch_axes(shape, device):
    check(*inputs(device, (2, 3, 2, 2)), normal(device, *shape))


def test_a_program_exported_with_an_expanded_mask_takes_any_other(device):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return sdpa(q, k, v, mask)

    q, k, v = (x.detach() for x in inputs(device))
    mask = normal(device, 2, 4, 19, 23) > -1
    program = torch.export.export(Model(), (q, k, v, mask[:, :1, :1].expand_as(mask)))
    assert_near(program.module()(q, k, v, mask), pytorch_sdpa(*widened((q, k, v)), mask))


def test_an_expanded_bias_gets_a_gradient_in_every_element(device):
    check(
        *inputs(device), normal(device, 1, 1, 19, 23).detach().expand(2, 4, -1, -1).requires_grad_()
    )


def test_a_float32_mask_with_hidden_rows(device):
    mask = torch.zeros(19, 23, device=device).masked_fill(normal(device, 19, 23) > 0, -math.inf)
    mask[3] = -math.inf
    check(*inputs(device), mask)


@pytest.mark.parametrize(("rows", "columns"), [(19, 23), (23, 19), (1, 23)])
@pytest.mark.parametrize("scale", [None, 0.0, -0.3])
def test_is_causal_aligns_the_first_query_and_key(rows, columns, scale, device):
    check(*inputs(device, rows=rows, columns=columns), is_causal=True, scale=scale)


def test_a_mask_beside_is_causal_applies_both(device):
    q, k, v = inputs(device)
    mask = normal(device, 19, 23) > -1
    assert_near(sdpa(q, k, v, mask, is_causal=True), pytorch_sdpa(*widened((q, k, v)), mask.tril()))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("rows", "columns"), [(19, 23), (23, 19)])
def test_causal_bias_objects(rows, columns, device):
    q, k, v = inputs(device, rows=rows, columns=columns)
    everything = torch.ones(rows, columns, dtype=torch.bool, device=device)
    for make, diagonal in ((causal_upper_left, 0), (causal_lower_right, columns - rows)):
        expected = pytorch_sdpa(*widened((q, k, v)), everything.tril(diagonal))
        assert_near(sdpa(q, k, v, make(rows, columns)), expected)


@pytest.mark.parametrize(
    "sizes", [dict(rows=0), dict(columns=0), dict(q=(0, 4)), dict(q=(2, 0))], ids=str
)
def test_empty_inputs(sizes, device):
    q, k, v = inputs(device, **sizes)
    out, gradients = with_gradients(sdpa, q, k, v)
    assert_near((out, gradients), [torch.zeros_like(x) for x in (q, q, k, v)], roundings=0)


def test_heads_of_size_zero_average_the_values(device):
    q, k, v = inputs(device)
    assert_near(sdpa(q[..., :0], k[..., :0], v), v.mean(-2, keepdim=True).expand_as(q))


def test_float64_uses_the_plain_formula_and_explain_says_so(device):
    q, k, v, bias = widened([*inputs(device), normal(device, 19, 23)])
    torch.testing.assert_close(
        with_gradients(sdpa, q, k, v, bias), with_gradients(pytorch_sdpa, q, k, v, bias)
    )
    assert "plain formula" in rapt.explain(q, k, v, layout="bhsd")


def test_dropout_follows_the_seed_and_scales_the_rest(device):
    q = torch.zeros(1, 2, 64, 64, dtype=dtype_for(device), device=device)
    v = torch.eye(64).to(q).expand_as(q)
    torch.manual_seed(1)
    first, second = sdpa(q, q, v, dropout_p=0.5), sdpa(q, q, v, dropout_p=0.5)
    torch.manual_seed(1)
    assert torch.equal(sdpa(q, q, v, dropout_p=0.5), first)
    assert not torch.equal(second, first)
    assert_near(first.unique(), torch.tensor([0, 2 / 64], device=device))


def test_results_keep_the_memory_order_of_the_query(device):
    q, k, v = inputs(device)
    assert sdpa(q, k, v).is_contiguous()
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    out, gradients = with_gradients(sdpa, q, k, v)
    assert all(x.transpose(1, 2).is_contiguous() for x in (out, *gradients))
    check(q, k, v)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_output_keeps_any_order_of_the_leading_axes(order, device):
    q, k, v = inputs(device)
    q = q.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)
    for mask in (None, normal(device, 19, 23) > -1):
        assert sdpa(q, k, v, mask).stride() == q.stride()
        check(q, k, v, mask)


@pytest.mark.parametrize("route", ["eager", "compiled", "mapped"])
@pytest.mark.parametrize("use", ["made_for_inference", "refilled"])
def test_backward_does_not_read_a_boolean_mask(use, route, device):
    q, k, v = inputs(device)
    shown = normal(device, 2, 1, 19, 23) > -0.5
    functions = dict(compiled=torch.compile(sdpa, backend="aot_eager"), mapped=torch.vmap(sdpa))

    def attend(q, k, v):
        with torch.inference_mode(use == "made_for_inference"):
            mask = shown.clone()
        out = functions.get(route, sdpa)(q, k, v, mask)
        with torch.inference_mode(use == "made_for_inference"):
            mask.fill_(True)
        return out

    expected = with_gradients(pytorch_sdpa, *widened((q, k, v)), shown)
    assert_near(with_gradients(attend, q, k, v), expected)


def test_backward_keeps_about_a_bit_for_each_distinct_element_of_a_boolean_mask(device):
    q, k, v = inputs(device, rows=128, columns=256)

    def saved_bytes(mask):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), print):
            sdpa(q, k, v, mask)
        return sum(sizes)

    mask = (normal(device, 128, 256) > 0).expand(2, 4, -1, -1)
    assert saved_bytes(mask) - saved_bytes(None) < 128 * 256 / 7


@pytest.mark.parametrize("shape", [(2, 1, 19, 23), (4, 1, 23), (19, 1)], ids=str)
def test_a_second_derivative_with_a_boolean_mask(shape, device):
    def gradient(function, q, *rest):
        return torch.autograd.grad(function(q, *rest).square().sum(), q, create_graph=True)[0]

    arguments = (*inputs(device), normal(device, *shape) > -0.5)
    expected = with_gradients(gradient, pytorch_sdpa, *widened(arguments))
    assert_near(with_gradients(gradient, sdpa, *arguments), expected, roundings=32)


def test_a_scale_in_a_tensor(device):
    q, k, v = inputs(device)
    assert torch.equal(sdpa(q, k, v, scale=torch.tensor(0.25)), sdpa(q, k, v, scale=0.25))
    with pytest.raises(TypeError, match="scale requires a gradient"):
        sdpa(q, k, v, scale=torch.tensor(0.25, requires_grad=True))


def test_a_lazily_negated_input(device):
    q, k, v = (x.detach() for x in inputs(device))
    negated = torch.stack([q, q], -1)[..., 0]._neg_view()
    assert_near(sdpa(negated, k, v), sdpa(-q, k, v))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("holes", [False, True])
def test_jagged_nested_tensors(causal, holes, device):
    q, k, v = normal(device, 30, 2, 64), normal(device, 40, 2, 64), normal(device, 40, 2, 64)
    q_offsets, k_offsets = (2 * holes, 7, 7, 30), (0, 20, 25, 40)
    q_lengths, k_lengths = ((5, 0, 20), (20, 1, 9)) if holes else ((7, 0, 23), (20, 5, 15))

    def nested(x, offsets, lengths):
        lengths = integers(device, *lengths).long() if holes else None
        offsets = integers(device, *offsets).long()
        return torch.nested.nested_tensor_from_jagged(x, offsets, lengths).transpose(1, 2)

    def together(q, k, v):
        query = nested(q, q_offsets, q_lengths)
        out = sdpa(query, *(nested(x, k_offsets, k_lengths) for x in (k, v)), is_causal=causal)
        assert out.shape == query.shape
        return out.transpose(1, 2).values()

    def one_by_one(q, k, v):
        out = torch.zeros_like(q)
        for row, rows, column, columns in zip(
            q_offsets, q_lengths, k_offsets, k_lengths, strict=False
        ):
            parts = q[row : row + rows], k[column : column + columns], v[column : column + columns]
            parts = (x.transpose(0, 1) for x in parts)
            out[row : row + rows] = pytorch_sdpa(*parts, is_causal=causal).transpose(0, 1)
        return out

    assert_near(with_gradients(together, q, k, v), with_gradients(one_by_one, *widened((q, k, v))))


@pytest.mark.parametrize("function", ["sdpa", "attention"])
def test_autocast_takes_mixed_types_and_returns_gradients_in_each(function, device):
    def attend(*tensors):
        return sdpa(*tensors) if function == "sdpa" else rapt.attention(*tensors, layout="bhsd")

    q, k, v = (x.float() for x in inputs(device))
    v = v.bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        out, gradients = with_gradients(attend, q, k, v)
    assert [x.dtype for x in (out, *gradients)] == [v.dtype, q.dtype, k.dtype, v.dtype]
    assert_near(
        (out, [x.bfloat16() for x in gradients]),
        with_gradients(attend, q.bfloat16(), k.bfloat16(), v),
    )
    with pytest.raises(TypeError, match="v has dtype bfloat16"):
        attend(q, k, v)


def test_slips(device, subtests):
    q, k, v = inputs(device)
    jagged = torch.nested.as_nested_tensor([q[0, 0], k[0, 0]], layout=torch.jagged)
    slips = [
        (TypeError, "must be tensors", (q, k, None), {}),
        (TypeError, "attn_mask must be a tensor", (q, k, v, 0.1), {}),
        (TypeError, "attn_mask has dtype torch.int32", (q, k, v, integers(device, 1)), {}),
        (ValueError, "attn_mask has shape", (q, k, v, q[None, ..., :23]), {}),
        (ValueError, "attn_mask has shape", (q, k, v, (q[0, 0, 0, :1] > 0).expand(7)), {}),
        (ValueError, "at least 2 axes", (q[0, 0, 0], k, v), {}),
        (ValueError, "enable_gqa", (q, k[:, :2], v[:, :2]), {}),
        (ValueError, "must divide", (q, k[:, :3], v[:, :3]), dict(enable_gqa=True)),
        (ValueError, "head size", (q, k[..., :8], v), {}),
        (ValueError, "dropout_p", (q, k, v, None, 1.5), {}),
        (ValueError, "dropout_p", (*widened((q, k, v)), None, -0.5), {}),
        (ValueError, "is_causal", (q, k, v, causal_upper_left(19, 23)), dict(is_causal=True)),
        (ValueError, "for 5 queries", (q, k, v, causal_lower_right(5, 23)), {}),
        (ValueError, "all must be", (jagged, k, v), {}),
        (ValueError, "attn_mask must be None", (jagged, jagged, jagged, q), {}),
    ]
    for error, message, arguments, options in slips:
        with subtests.test(message), pytest.raises(error, match=message):
            sdpa(*arguments, **options)


@pytest.mark.parametrize("heads", [1, 4], ids=["shared", "expanded"])
def test_a_float_mask_skips_the_tiles_that_it_hides(heads, device):
    """A tile that was read would bring its NaN values into the result, as 0 x NaN."""
    columns = 4200 if device.type == "cuda" else 1100  # A GPU does not look in a small call.
    q, k, v = inputs(device, rows=70, columns=columns)
    mask = torch.randn(2, 1, 70, columns, device=device, dtype=q.dtype)
    mask[..., 100:] = -math.inf
    mask = mask.expand(2, heads, 70, columns)
    expected = with_gradients(pytorch_sdpa, *widened((q, k, v, mask)))
    v.detach()[:, :, 512:] = math.nan
    assert_near(with_gradients(sdpa, q, k, v, mask), expected)


def test_a_small_call_does_not_look_for_the_tiles_that_a_float_mask_hides(gpu, monkeypatch):
    q, k, v = inputs(gpu, rows=70, columns=1100)
    mask = torch.randn(2, 1, 70, 1100, device=gpu, dtype=q.dtype)
    mask[..., 100:] = -math.inf
    expected = with_gradients(pytorch_sdpa, *widened((q, k, v, mask)))
    monkeypatch.setattr("rapt._sdpa._kept_for_backward", None)
    assert_near(with_gradients(sdpa, q, k, v, mask), expected)
