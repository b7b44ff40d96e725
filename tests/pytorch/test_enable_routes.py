"""The other ways to PyTorch's attention: early imports, its registry, `varlen_attn`, policies."""

import contextlib
import functools
import inspect
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_near,
    check_routed,
    counting_calls,
    enabled_afresh,
    integers,
    normal,
    pytorch_sdpa,
    widened,
    with_gradients,
)
from torch.nn import attention as registry
from torch.nn.attention import varlen
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import rapt

STOCK = F.scaled_dot_product_attention
PARAMETERS = inspect.signature(varlen_attn).parameters
CAUSAL = {"is_causal": True} if "is_causal" in PARAMETERS else {"window_size": (-1, 0)}


def early_module(monkeypatch, source):
    module = types.ModuleType("early")
    exec("from torch.nn.functional import scaled_dot_product_attention\n" + source, vars(module))
    monkeypatch.setitem(sys.modules, "early", module)
    return module


def test_a_name_that_was_imported_early_follows_the_switch(device, monkeypatch):
    source = "from torch import Tensor\ndef attend(x): return scaled_dot_product_attention(x, x, x)"
    module, x = early_module(monkeypatch, source), normal(device, 1, 2, 9, 64)
    check_routed(lambda: with_gradients(module.attend, x))
    with rapt.enable():
        out = checkpoint(module.attend, x, use_reentrant=False)
    with counting_calls() as calls:
        out.sum().backward()
    assert len(calls) == 1
    assert module.scaled_dot_product_attention is STOCK


@pytest.mark.filterwarnings("ignore:Rapt leaves")
def test_a_subclass_keeps_the_name_by_which_it_recognises_calls(monkeypatch):
    source = """
import torch
class Watching(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func is scaled_dot_product_attention
"""
    x = torch.randn(1, 2, 9, 8)
    watching = x.as_subclass(early_module(monkeypatch, source).Watching)
    with rapt.enable():
        assert F.scaled_dot_product_attention(watching, x, x) is True


@contextlib.contextmanager
def activated():
    if not hasattr(registry, "restore_flash_attention_impl"):
        pytest.skip("this PyTorch cannot undo an activation")
    registry.activate_flash_attention_impl("RAPT")
    try:
        yield
    finally:
        registry.restore_flash_attention_impl()


def test_importing_registers_and_does_not_activate():
    assert "RAPT" in registry.list_flash_attention_impls()
    assert registry.current_flash_attention_impl() is None


def test_the_registry_serves_every_name(device):
    x = normal(device, 1, 2, 9, 64)

    def run():
        with torch.inference_mode():
            inferred = STOCK(x, x, x, x[..., :9].detach().clone())
        trained = with_gradients(STOCK, x, x * 2, x * 3, is_causal=True, scale=0.05)
        return inferred, trained, F.scaled_dot_product_attention(x, x, x)

    with counting_calls() as calls:
        with activated():
            actual = run()
        expected = run()
    assert len(calls) == 3
    assert F.scaled_dot_product_attention is STOCK
    assert_near(actual, expected, roundings=16)


@pytest.mark.filterwarnings("ignore")
def test_the_registry_leaves_to_pytorch_what_enable_does():
    class Model(torch.nn.Module):
        def forward(self, x):
            return STOCK(x, x, x)

    x, before = torch.randn(1, 2, 9, 8, dtype=torch.float64), rapt.report()
    with activated():
        outs = [STOCK(x, x, x), F.scaled_dot_product_attention(x, x, x)]
        program = torch.export.export(Model(), (x.float(),)).run_decompositions({})
    assert all(torch.equal(out, STOCK(x, x, x)) for out in outs)
    assert (rapt.report() - before).fallbacks.total() == 2
    assert "aten.scaled_dot_product_attention" in program.graph_module.code


def packed_reference(q, k, v, q_starts, k_starts, window, scale=None):
    outs = []
    for i in range(len(q_starts) - 1):
        rows, keys = slice(*q_starts[i : i + 2]), slice(*k_starts[i : i + 2])
        parts = [x.transpose(0, 1) for x in (q[rows], k[keys], v[keys])]
        sq, sk = parts[0].shape[1], parts[1].shape[1]
        ahead = torch.arange(sk) - torch.arange(sq)[:, None] - (sk - sq)
        mask = ((ahead >= -window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))
        outs.append(pytorch_sdpa(*parts, mask.to(q.device), scale=scale).transpose(0, 1))
    return torch.cat(outs)


@pytest.mark.parametrize("case", ["full", "causal", "window", "compiled"])
def test_varlen_attn(case, device):
    options, window = {"full": ({}, (-1, -1)), "window": ({"scale": 0.2}, (3, 1))}.get(
        case, (CAUSAL, (-1, 0))
    )
    if case == "window":
        if "window_size" not in PARAMETERS:
            pytest.skip("this PyTorch has no windows")
        options["window_size"] = window
    starts = [0, 5, 12], [0, 9, 16]
    offsets = [integers(device, *x) for x in starts]
    q, k, v = normal(device, 12, 2, 64), normal(device, 16, 2, 64), normal(device, 16, 2, 64)

    def attend(q, k, v):
        return varlen_attn(q, k, v, *offsets, 7, 9, **options)

    if case == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with rapt.enable(), counting_calls() as calls, torch.autocast(device.type, torch.bfloat16):
        actual = with_gradients(attend, q, k, v)
    assert len(calls) == 1
    assert actual[0].dtype == q.dtype
    inputs = widened((q, k, v))
    assert_near(
        actual, with_gradients(packed_reference, *inputs, *starts, window, options.get("scale"))
    )


def test_varlen_attn_gives_what_pytorch_does(gpu):
    q, k = normal(gpu, 12, 2, 64), normal(gpu, 16, 2, 64)
    offsets = integers(gpu, 0, 5, 12), integers(gpu, 0, 9, 16)
    aux = AuxRequest(lse=True)
    with rapt.enable():
        actual = varlen_attn(q, k, k, *offsets, 7, 9, return_aux=aux, **CAUSAL)
    expected = varlen_attn(q, k, k, *offsets, 7, 9, return_aux=aux, **CAUSAL)
    torch.testing.assert_close(actual, expected, rtol=4e-3, atol=4e-3)


def test_varlen_attn_returns_the_lse_and_keeps_the_memory_order():
    q, offsets = torch.randn(2, 12, 8).transpose(0, 1), integers("cpu", 0, 12)
    with rapt.enable():
        out, lse = varlen_attn(q, q, q, offsets, offsets, 12, 12, return_aux=AuxRequest(lse=True))
    assert out.stride() == q.stride()
    assert_near(lse, (torch.einsum("qhd,khd->hqk", q, q) / 8**0.5).logsumexp(-1))


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="needs a later PyTorch")
def test_varlen_attn_out_with_pages_and_groups():
    q, pool, out = torch.randn(3, 4, 8), torch.randn(3, 16, 2, 8), torch.empty(3, 4, 8)
    cache = dict(seqused_k=integers("cpu", 20), block_table=integers("cpu", 2, 0)[None])
    arguments = (q, pool, pool, integers("cpu", 0, 3), None, 3, 20)
    with rapt.enable():
        assert varlen.varlen_attn_out(out, *arguments, enable_gqa=True, **cache, **CAUSAL) is out
        with pytest.raises(ValueError, match="enable_gqa"):
            varlen_attn(*arguments, **cache)
    k = pool[[2, 0]].flatten(0, 1)[:20].repeat_interleave(2, 1)
    assert_near(out, packed_reference(q, k, k, [0, 3], [0, 20], (-1, 0)))


def test_varlen_attn_leaves_other_calls_to_pytorch():
    q, offsets = torch.empty(12, 2, 8, device="meta"), integers("meta", 0, 12)
    with enabled_afresh() as notices:
        assert varlen_attn(q, q, q, offsets, offsets, 12, 12).shape == q.shape
    assert ["varlen_attn" in x and "meta" in x for x in notices] == [True]
    assert varlen_attn.__code__.co_filename == varlen.__file__


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
@pytest.mark.parametrize("saved", ["_scaled_dot_product_efficient_attention", "mm"])
def test_a_policy_that_saves_pytorchs_attention_saves_ours(saved, backend, device):
    operators = [getattr(torch.ops.aten, saved).default]
    contexts = functools.partial(create_selective_checkpoint_contexts, operators)

    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x, x).cos()

    def model(x):
        return checkpoint(attend, x, use_reentrant=False, context_fn=contexts)

    torch.compiler.reset()
    function = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    x = normal(device, 1, 2, 9, 64)
    with rapt.enable(), counting_calls() as calls:
        actual = with_gradients(function, x)
    assert len(calls) == (2 if saved == "mm" else 1)
    assert_near(actual, with_gradients(attend, x), roundings=16)
