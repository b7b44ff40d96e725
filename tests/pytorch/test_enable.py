import contextlib
import functools
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from processes import python
from support import (
    assert_near,
    check_left_to_pytorch,
    check_routed,
    counting_calls,
    dtype_for,
    enabled_afresh,
    normal,
    with_gradients,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import rapt
from rapt import _core, _pytorch_choice, _routing

STOCK = torch._C._nn.scaled_dot_product_attention


def on_the_math_back_end(x, **options):
    """On the CPU, PyTorch has no fused kernel for values with a head size of their own."""
    return F.scaled_dot_product_attention(x, x, x[..., :4], **options)


def test_importing_rapt_changes_nothing():
    script = """
import sys, torch
before = dict(vars(torch.nn.functional)), torch._native_multi_head_attention
import rapt
assert before == (vars(torch.nn.functional), torch._native_multi_head_attention)
assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
"""
    python("-c", script)


def test_blocks_nest_and_restore():
    with rapt.enable():
        with rapt.enable():
            pass
        held = F.scaled_dot_product_attention
        assert held is not STOCK
    assert F.scaled_dot_product_attention is STOCK
    with counting_calls() as calls:
        held(*[torch.ones(1, 1, 2, 8)] * 3)
    assert not calls


def test_a_block_undoes_only_its_own_enable():
    with rapt.enable():
        rapt.enable()
    try:
        assert F.scaled_dot_product_attention is not STOCK
    finally:
        rapt.disable()
    assert F.scaled_dot_product_attention is STOCK


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_repeated_on_rapt_after_the_block(reentrant, device):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    gradients = []
    for function in (attend, functools.partial(checkpoint, attend, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x = normal(device, 1, 2, 9, 64)
        with rapt.enable():
            out = function(x)
        out.sum().backward()
        gradients.append(x.grad)
    assert_near(*gradients)
    assert F.scaled_dot_product_attention is STOCK


@contextlib.contextmanager
def paused_thread(work):
    """Runs `work(pause)` in a thread, which waits in `pause` for as long as the block lasts."""
    arrived, released = threading.Event(), threading.Event()

    def pause():
        arrived.set()
        assert released.wait(60)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work, pause)
        try:
            assert arrived.wait(60)
            yield
        finally:
            released.set()
        result.result()


def test_a_block_outlasts_that_of_another_thread():
    def work(pause):
        with rapt.enable():
            pause()

    with contextlib.ExitStack() as mine:
        with paused_thread(work):
            mine.enter_context(rapt.enable())
        assert F.scaled_dot_product_attention is not STOCK
    assert F.scaled_dot_product_attention is STOCK


@pytest.mark.filterwarnings("ignore:Rapt leaves")
def test_a_subclass_in_one_thread_does_not_take_rapt_from_another():
    x = torch.randn(1, 2, 9, 8)

    def work(pause):
        class Slow(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                pause()
                return func is F.scaled_dot_product_attention

        assert F.scaled_dot_product_attention(x.as_subclass(Slow), x, x) is True

    with rapt.enable(), paused_thread(work), counting_calls() as calls:
        F.scaled_dot_product_attention(x, x, x)
    assert len(calls) == 1
    assert F.scaled_dot_product_attention is STOCK
    assert type(F) is types.ModuleType


def test_the_function_is_routed(device):
    q, k = normal(device, 2, 2, 9, 64), normal(device, 2, 2, 12, 64)
    check_routed(
        lambda: with_gradients(F.scaled_dot_product_attention, q, k, value=k * 1, is_causal=True)
    )
    check_routed(lambda: F.scaled_dot_product_attention(q, k, k, causal_lower_right(9, 12)))
    with device:
        check_routed(lambda: F.scaled_dot_product_attention(q, k, k))


def test_a_first_call_may_come_from_inside_a_transform(device):
    _routing._plan_refusal.cache_clear()
    x = normal(device, 3, 2, 9, 64)
    gradient = torch.func.grad(lambda q: F.scaled_dot_product_attention(q, x[0], x[1]).sum())
    check_routed(lambda: torch.vmap(gradient)(x))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.slow
def test_compiled_code_follows_the_switch(training, device):
    module = nn.MultiheadAttention(128, 2, batch_first=True).to(device, dtype_for(device))
    module.train(training)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def model(x):
        y = module(x, x, x, need_weights=False)[0].unflatten(2, (2, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)

    torch.compiler.reset()
    x = normal(device, 3, 9, 128)
    with torch.set_grad_enabled(training):
        check_routed(lambda: with_gradients(model, x) if training else model(x), calls_expected=2)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_that_the_library_refuses_goes_to_pytorch(compiled, monkeypatch):
    def refuse(*arguments):
        raise NotImplementedError("no kernel for this")

    def model(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    monkeypatch.setattr(_core, "explain", refuse)
    function = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    x = torch.randn(1, 2, 9, 8)
    check_left_to_pytorch(lambda: function(x), "no kernel for this")


@pytest.mark.parametrize(("dtype", "head_size"), [(torch.float32, 64), (torch.bfloat16, 512)])
def test_float32_and_wide_heads_are_routed(dtype, head_size, device):
    x = normal(device, 1, 2, 200, head_size, dtype=dtype)
    check_routed(lambda: F.scaled_dot_product_attention(x, x, x))


def test_a_head_size_past_the_limit_goes_to_pytorch(device):
    x = normal(device, 1, 2, 9, 1032)
    check_left_to_pytorch(lambda: F.scaled_dot_product_attention(x, x, x), "1024")


def test_other_types_and_devices_go_to_pytorch():
    x = torch.randn(1, 2, 9, 8, dtype=torch.float64)
    check_left_to_pytorch(lambda: F.scaled_dot_product_attention(x, x, x), "float64")
    y = x.to("meta", torch.float32)
    check_left_to_pytorch(lambda: F.scaled_dot_product_attention(y, y, y).shape, "meta")


def test_arguments_that_only_pytorch_accepts():
    x = torch.randn(2, 9, 8)
    check_left_to_pytorch(lambda: on_the_math_back_end(x, dropout_p=-0.5), "arguments")


def test_errors_stay_those_of_pytorch():
    x = torch.randn(1, 2, 9, 8)
    with rapt.enable(), pytest.raises(RuntimeError, match="same dtype"):
        F.scaled_dot_product_attention(x, x, x.bfloat16())


def test_asking_for_the_math_back_end():
    x = torch.randn(1, 2, 9, 8)
    with sdpa_kernel(SDPBackend.MATH):
        check_left_to_pytorch(lambda: F.scaled_dot_product_attention(x, x, x), "math")


def test_a_repeated_call_does_not_ask_for_the_back_end_again(device, monkeypatch):
    ask = mock.Mock(wraps=_pytorch_choice.sdp_choice)
    monkeypatch.setattr(_pytorch_choice, "sdp_choice", ask)
    x = normal(device, 1, 2, 9, 64)
    F.scaled_dot_product_attention(x, x, x)  # On a GPU, PyTorch's first call sets its priorities.

    def asks(q=x, **options):
        ask.reset_mock()
        for _ in range(2):
            F.scaled_dot_product_attention(q, x, x, **options)
        return ask.call_count

    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with enabled_afresh():
        assert [asks(), asks(x * 2), asks(scale=0.5)] == [1, 0, 0]
        for q in (x.detach(), x[:, :, :5], x.transpose(1, 2).contiguous().transpose(1, 2)):
            assert asks(q) == 1
        assert asks(is_causal=True) == asks(enable_gqa=True) == asks(dropout_p=0.5) == 1
        assert asks(attn_mask=x[..., :9] > 0) == asks(attn_mask=x[..., :9].detach().clone()) == 1
        orders = (sdpa_kernel(order, set_priority=True) for order in (fused, fused[::-1]))
        for context in (torch.no_grad(), sdpa_kernel(fused[0]), *orders):
            with context:
                assert asks() == 1
        with sdpa_kernel(SDPBackend.MATH), counting_calls() as calls:
            asks()
        assert not calls


@pytest.mark.parametrize("training", [False, True])
def test_a_repeated_call_reads_its_own_mask(device, training):
    x = normal(device, 1, 2, 9, 64).requires_grad_(training)
    biases = normal(device, 2, 1, 2, 9, 9).detach()
    masks = [*biases, *(biases > -1), *biases[:, 0, 0]]
    masks += [bias.clone().requires_grad_() for bias in biases if training]

    def run():
        attend = F.scaled_dot_product_attention
        attend = functools.partial(with_gradients, attend) if training else attend
        return [attend(x, x, x, mask) for mask in masks]

    check_routed(run, len(masks))


def test_the_default_device_is_not_asked_about_each_tensor(monkeypatch):
    x, seen = torch.randn(1, 2, 9, 8), []
    with rapt.enable(), counting_calls() as calls, torch.device("cpu"):
        F.scaled_dot_product_attention(x, x, x)
        mode = torch.utils._device.DeviceContext
        handle = mode.__torch_function__
        monkeypatch.setattr(mode, "__torch_function__", lambda *a: seen.append(a) or handle(*a))
        F.scaled_dot_product_attention(x, x, x)
        assert (len(seen), len(calls)) == (0, 2)
        assert torch.overrides.has_torch_function((x,))


def test_a_repeated_call_follows_its_scale_and_autocast(device):
    x = normal(device, 1, 2, 9, 64)

    def attend(q, scale):
        return F.scaled_dot_product_attention(q, q, q, scale=scale)

    def run():
        results = [with_gradients(attend, x, scale) for scale in (None, 0.03, None)]
        for dtype in (torch.float16, torch.bfloat16):
            with torch.autocast(device.type, dtype), torch.no_grad():
                results += [attend(q, 0.03) for q in (x, x, x.half(), x.half())]
            assert {out.dtype for out in results[-4:]} == {dtype}
        return results

    check_routed(run, 11)


def test_nested_forward_mode_derivatives():
    def tangent(x):
        return torch.func.jvp(on_the_math_back_end, (x,), (x,))[1]

    x = torch.randn(2, 9, 8)
    check_left_to_pytorch(lambda: torch.func.jvp(tangent, (x,), (x,)), "forward-mode")


def test_functionalization():
    x = torch.randn(2, 9, 8)
    check_left_to_pytorch(
        lambda: torch.func.functionalize(on_the_math_back_end)(x), "functionalize"
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_keys_with_a_dense_query(device):
    q = normal(device, 1, 2, 1, 64).detach()
    k = torch.nested.nested_tensor([normal(device, n, 2, 64).detach() for n in (3, 5)])

    def run():
        try:
            out = F.scaled_dot_product_attention(q, k.transpose(1, 2), k.transpose(1, 2))
        except RuntimeError as error:  # The CPU has no kernel for it.
            return str(error)
        return [x.tolist() for x in out.unbind()]

    expected = run()
    with rapt.enable(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert run() == expected


def test_is_causal_on_jagged_tensors_of_unequal_lengths(gpu):
    def jagged(*lengths):
        parts = [normal(gpu, length, 2, 64).detach() for length in lengths]
        return torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)

    q, k = jagged(3, 5), jagged(9, 7)
    check_left_to_pytorch(
        lambda: F.scaled_dot_product_attention(q, k, k, is_causal=True).values(), "is_causal"
    )


@pytest.mark.parametrize("major", [8, 9, 10, 11, 12])
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION])
def test_cudnn_keeps_its_calls_where_it_has_faster_instructions(backend, major, monkeypatch):
    monkeypatch.setattr(_pytorch_choice, "sdp_choice", lambda *_, **__: backend.value)
    monkeypatch.setattr(_routing, "verdicts", {})
    monkeypatch.setattr(_routing, "shortcuts", {})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(_pytorch_choice, "_has_tcgen05", _pytorch_choice._has_tcgen05.__wrapped__)
    x = torch.randn(1, 2, 9, 8)
    if backend == SDPBackend.CUDNN_ATTENTION and major in (10, 11):
        check_left_to_pytorch(lambda: F.scaled_dot_product_attention(x, x, x), "cuDNN")
    else:
        check_routed(lambda: F.scaled_dot_product_attention(x, x, x))


def test_a_subclass_still_recognises_multi_head_attention():
    handled = {F.multi_head_attention_forward: (torch.tensor(42), None)}

    class Intercepting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.multi_head_attention_forward:
                return handled[func]
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.randn(9, 2, 16).as_subclass(Intercepting)
    with rapt.enable():
        assert nn.MultiheadAttention(16, 2)(x, x, x)[0] == 42


def test_a_subclass_still_recognises_the_call():
    class Intercepting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention and func is STOCK:
                return torch.tensor(42)
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.randn(1, 2, 9, 8).as_subclass(Intercepting)
    check_left_to_pytorch(lambda: F.scaled_dot_product_attention(x, x, x), "Intercepting")


def test_dtensors_go_to_pytorch():
    from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = distribute_tensor(torch.randn(2, 9, 8), init_device_mesh("cpu", (1,)), [Replicate()])
        check_left_to_pytorch(lambda: F.scaled_dot_product_attention(x, x, x).to_local(), "DTensor")
    finally:
        torch.distributed.destroy_process_group()


def test_another_replacement_is_left_in_place(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", print)
    with pytest.warns(UserWarning, match="already replaced"), rapt.enable():
        assert F.scaled_dot_product_attention is print


def test_a_wrapper_that_puts_rapt_back_does_not_jam_the_switch(monkeypatch):
    with rapt.enable():
        held = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", held)
    x = torch.randn(1, 2, 9, 8)
    check_routed(lambda: F.scaled_dot_product_attention(x, x, x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def forward(self, x):
        return F.scaled_dot_product_attention(self.layer(x), x, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", ["script", "trace", "export"])
def test_saved_programs_do_not_depend_on_rapt(tool):
    if tool != "export" and not hasattr(torch.jit, tool):
        pytest.skip("this PyTorch has no TorchScript")
    block, x = Block(), torch.randn(2, 9, 16)
    with rapt.enable():
        if tool == "export":
            program = torch.export.export(block, (x,)).module()
        else:
            program = torch.jit.script(block) if tool == "script" else torch.jit.trace(block, x)
    with counting_calls() as calls:
        assert_near(program(x), block(x))
    assert not calls
