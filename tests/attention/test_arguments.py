"""A likely slip raises an error that names the argument, and changes nothing."""

import math

import pytest
import torch
from cases import BF16, FP8, Case, check

import rapt


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


PAGED = dict(k=zeros(5, 4, 2, 64), v=zeros(5, 4, 2, 64), page_table=integers(0, 1, 2, 3).view(2, 2))
FP8_CACHE = dict(k=zeros(2, 8, 2, 64, dtype=FP8), v=zeros(2, 8, 2, 64, dtype=FP8))

# Changes to a call with B = 2, S = 8, H = 4, Hk = 2 and D = 64, and what the error must say.
VALUE_ERRORS = [
    (dict(q=zeros(8, 64)), r"q has shape \(8, 64\)"),
    (dict(q=zeros(16, 4, 64)), "cu_seqlens_q"),
    (dict(q=zeros(2, 8, 3, 64)), "k has 2 heads.*3"),
    (dict(q=zeros(3, 8, 4, 64)), "k has a batch"),
    (dict(k=zeros(2, 8, 2, 32)), "k has head size 32.*64"),
    (dict(v=zeros(2, 9, 2, 64)), r"v has shape \(2, 9, 2, 64\)"),
    (dict(v=zeros(2, 8, 2, 1025)), "v has head size 1025.*1024"),
    (dict(v=zeros(2, 8, 2, 0)), "v has head size 0"),
    (dict(layout="sbhd"), "layout.*sbhd"),
    (dict(window=(-1, 0)), "window.*-1.*None"),
    (dict(window=(0, -1)), "window.*-1.*None"),
    (dict(scale=math.nan), "scale is nan"),
    (dict(softcap=0), "softcap is 0"),
    (dict(softcap=-1.5), "softcap is -1.5"),
    (dict(dropout_p=1.5), "dropout_p is 1.5"),
    (dict(dropout_p=-0.1), "dropout_p is -0.1"),
    (dict(dropout_p=0.1, dropout_key=zeros(2, dtype=torch.int64)), "dropout_key has shape"),
    (dict(mask=zeros(8, 8, dtype=torch.bool)), r"mask has shape \(8, 8\)"),
    (dict(mask=zeros(2, 2, 8, 8, dtype=torch.bool)), r"mask has shape \(2, 2, 8, 8\)"),
    (dict(bias=zeros(4, 8, 8)), r"bias has shape \(4, 8, 8\)"),
    (dict(bias=(zeros(1, 1, 8, 8), zeros(1, 1, 8, 9))), r"bias\[1\] has shape"),
    (dict(bias=(zeros(1, 1, 8, 8),) * 3), "bias.*3"),
    (dict(alibi_slopes=zeros(2)), "alibi_slopes has shape"),
    (dict(sinks=zeros(2, 4)), "sinks has shape"),
    (dict(cu_seqlens_q=integers(0, 8, 16)), r"q has shape.*\(T, H, D\)"),
    (dict(q=zeros(16, 4, 64), cu_seqlens_q=integers(0, 16)), "batch.*cu_seqlens_q"),
    (dict(seqlens_k=integers(8)), "seqlens_k has shape"),
    (dict(q_offset=integers(0, 0, 0)), "q_offset has shape"),
    (dict(causal=True, seqlens_k=integers(3, 8)), "seqlens_q.*q_offset"),
    (PAGED, "page_table.*gradients"),
    (PAGED | dict(page_table=integers(0, 1)), r"page_table has shape \(2,\)"),
    (PAGED | dict(page_table=integers(0, 1, 2).view(3, 1)), r"page_table has shape \(3, 1\)"),
    (PAGED | dict(k=zeros(20, 2, 64)), r"k has shape.*\(pool, page size"),
    (PAGED | dict(k=zeros(5, 0, 2, 64)), "page size of at least 1"),
    (PAGED | dict(v=zeros(6, 4, 2, 64)), r"v has shape \(6, 4, 2, 64\)"),
    (PAGED | dict(cu_seqlens_k=integers(0, 8, 16)), "cu_seqlens_k.*seqlens_k"),
    (FP8_CACHE | dict(descale=(None, torch.ones(2, 4), None)), r"k_descale.*\(2, 4\).*\(2, 2\)"),
]

TYPE_ERRORS = [
    (dict(q=None), "q must be a tensor"),
    (dict(q=zeros(2, 8, 4, 64, dtype=torch.int32)), "q has dtype int32"),
    (dict(v=zeros(2, 8, 2, 64, dtype=torch.float16)), "v has dtype float16.*bfloat16"),
    (dict(window=3), "window.*3"),
    (dict(window=(1.5, 0)), "window.*1.5"),
    (dict(scale="1"), "scale"),
    (dict(mask=zeros(1, 1, 8, 8)), "mask has dtype bfloat16.*bias"),
    (dict(bias=zeros(1, 1, 8, 8, dtype=torch.bool)), "bias has dtype bool.*mask"),
    (dict(bias=zeros(1, 1, 8, 8, dtype=torch.float64)), "bias.*float64"),
    (dict(seqlens_k=zeros(2)), "seqlens_k has dtype bfloat16"),
    (dict(seqlens_k=[8, 8]), "seqlens_k must be a tensor"),
    (dict(dropout_p=0.1, dropout_key=integers(1)), "dropout_key has dtype int32"),
    (PAGED | dict(page_table=zeros(2, 2)), "page_table has dtype bfloat16"),
    (FP8_CACHE, "float8_e4m3.*gradients"),
    (dict(k=FP8_CACHE["k"]), "v has dtype bfloat16.*float8_e4m3"),
    (dict(q=zeros(2, 8, 4, 64, dtype=FP8)), "k has dtype bfloat16.*float8_e4m3"),
    (dict(k=zeros(2, 8, 2, 64, dtype=torch.float8_e5m2)), "k is torch.float8_e5m2"),
    (FP8_CACHE | dict(q=torch.zeros(2, 8, 4, 64)), "q has dtype float32"),
    (FP8_CACHE | dict(descale=torch.ones(3)), "descale must be a triple"),
    (FP8_CACHE | dict(descale=(None, 0.5, None)), "k_descale must be a tensor"),
    (FP8_CACHE | dict(descale=(None, None, zeros(1))), "v_descale has dtype bfloat16"),
    (dict(descale=(torch.ones(1),) * 3), "descale is given.*bfloat16"),
]


def moved(value, device):
    if isinstance(value, tuple):
        return tuple(moved(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize(
    ("error", "slips"),
    [(ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS)],
    ids=["value", "type"],
)
def test_slips(error, slips, device, subtests):
    arguments = Case(b=2, sq=8, h=4, hk=2).arguments(device)
    for changes, message in slips:
        for mode in [torch.enable_grad] + [torch.no_grad] * ("gradients" not in message):
            with subtests.test(message), mode(), pytest.raises(error, match=message):
                rapt.attention(
                    **arguments | {name: moved(x, device) for name, x in changes.items()}
                )
    check(arguments)


def test_a_call_without_gradients_means_the_same(device):
    """It reaches the kernels through `try_forward`, with nothing saved."""
    case = Case(b=3, sq=20, sk=30, q_side="gaps", k_side="gaps", window=(9, 2), q_offset=4)
    case = case.but(scale=0.2, softcap=3.0, mask="qk", bias="hk", alibi="h", sinks=True)
    arguments = case.but(dropout_p=0.1, deterministic=True).arguments(device)
    with torch.no_grad():
        check(arguments, dout=None)
        check(arguments | dict(window=[9, None], causal=True), dout=None)


def test_the_other_functions_take_the_options_of_attention():
    q = torch.randn(1, 8, 2, 16)
    out, lse = rapt.attention(q, q, q, causal=True, return_lse=True)

    def backward(**options):
        return rapt.attention_backward(q, q, q, q, out, lse, **options)

    assert all(map(torch.equal, backward(causal=True, return_lse=True), backward(causal=True)))
    for function in (backward, lambda **options: rapt.explain(q, q, q, **options)):
        with pytest.raises(TypeError, match="is_causal is not an option of attention"):
            function(is_causal=True)


def test_merge_names_what_is_no_tensor():
    with pytest.raises(TypeError, match=r"lses\[1\] must be a tensor"):
        rapt.merge([zeros(1, 8, 2, 16)] * 2, [zeros(1, 2, 8), None])


def test_an_expanded_mask_of_the_wrong_size(device):
    mask = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, 7, 8)
    with pytest.raises(ValueError, match=r"mask has shape \(1, 1, 7, "):
        rapt.attention(**Case(sq=8).arguments(device), mask=mask)


@pytest.mark.parametrize("name", ["k", "bias", "seqlens_k"])
def test_mixed_devices(name, gpu):
    arguments = Case(bias="hqk", k_side="used").arguments(gpu)
    with pytest.raises(ValueError, match=f"{name}.*cpu"):
        rapt.attention(**arguments | {name: arguments[name].cpu()})
