import warnings

import pytest
import torch
import torch.nn.functional as F
from processes import python
from support import assert_near, counting_calls, dtype_for, normal, with_gradients
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import rapt
from rapt import _core, _routing

STOCK = torch._C._nn.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fresh():
    _routing._noticed.clear()
    _routing._plan_refusal.cache_clear()
    yield
    rapt.disable()


def on_the_math_back_end(x, **options):
    """On the CPU, PyTorch has no fused kernel for values with a head size of their own."""
    return F.scaled_dot_product_attention(x, x, x[..., :4], **options)


def check_routed(run, calls_expected=1):
    """`run` gives the same with Rapt as without, and reaches Rapt only while it is enabled."""
    with counting_calls() as calls:
        expected = run()
        with rapt.enable():
            actual = run()
        run()
    assert len(calls) == calls_expected
    assert_near(actual, expected, roundings=16)


def check_left_to_pytorch(run, reason):
    """`run` gives the same bits with Rapt as without, and one notice however often it runs."""
    torch.manual_seed(1)
    expected = run()
    with counting_calls() as calls, rapt.enable(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        run()
        torch.manual_seed(1)
        actual = run()
    notices = [str(warning.message) for warning in seen if "Rapt" in str(warning.message)]
    assert len(notices) == 1
    assert reason in notices[0]
    assert not calls
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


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


def test_the_function_is_routed(device):
    q, k = normal(device, 2, 2, 9, 64), normal(device, 2, 2, 12, 64)
    check_routed(
        lambda: with_gradients(F.scaled_dot_product_attention, q, k, value=k * 1, is_causal=True)
    )
    check_routed(lambda: F.scaled_dot_product_attention(q, k, k, causal_lower_right(9, 12)))
    with device:
        check_routed(lambda: F.scaled_dot_product_attention(q, k, k))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("option", ["none", "dropout", "bias"])
def test_the_output_has_the_strides_that_pytorch_gives(option, transposed, device):
    x = normal(device, 2, 16, 3, 64).transpose(1, 2) if transposed else normal(device, 2, 3, 16, 64)
    options = dict(dropout=dict(dropout_p=0.5), bias=dict(attn_mask=normal(device, 1, 3, 16, 16)))
    with rapt.enable(), counting_calls() as calls:
        out = F.scaled_dot_product_attention(x, x, x, **options.get(option, {}))
    assert calls
    assert out.stride() == STOCK(x, x, x, **options.get(option, {})).stride()


def test_an_output_that_pytorch_does_not_keep_may_be_overwritten():
    x = torch.randn(2, 9, 64, requires_grad=True)
    check_routed(lambda: with_gradients(lambda x: on_the_math_back_end(x).add_(1), x))


def test_a_first_call_may_come_from_inside_a_transform(device):
    x = normal(device, 3, 2, 9, 64)
    gradient = torch.func.grad(lambda q: F.scaled_dot_product_attention(q, x[0], x[1]).sum())
    check_routed(lambda: torch.vmap(gradient)(x))


@pytest.mark.parametrize("training", [False, True], ids=["fast_path", "training"])
@pytest.mark.parametrize("masks", ["none", "padding", "both"])
@pytest.mark.parametrize("kind", ["attention", "post_norm", "pre_norm"])
def test_modules_are_routed(kind, masks, training, device):
    sizes = dict(batch_first=True, dropout=0.0, device=device, dtype=dtype_for(device))
    if kind == "attention":
        module = nn.MultiheadAttention(128, 2, **sizes)
    else:
        options = dict(norm_first=True, activation="gelu") if kind == "pre_norm" else {}
        module = nn.TransformerEncoderLayer(128, 2, 32, **options, **sizes)
    module.train(training)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)
    future = torch.ones(9, 9, dtype=torch.bool, device=device).triu(1)
    padding, future = None if masks == "none" else padding, future if masks == "both" else None

    def forward(x):
        if kind == "attention":
            return module(x, x, x, padding, need_weights=False, attn_mask=future)[0]
        return module(x, future, padding)

    x = normal(device, 2, 9, 128)
    with torch.set_grad_enabled(training):
        check_routed(lambda: with_gradients(forward, x) if training else forward(x))


@pytest.mark.parametrize("training", [False, True])
def test_calls_that_need_weights_stay_with_pytorch(training):
    module, x = (
        nn.MultiheadAttention(16, 2, batch_first=True).train(training),
        torch.randn(2, 9, 16),
    )
    with torch.no_grad():
        check_routed(lambda: module(x, x, x), calls_expected=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_nests_its_input_still_zeroes_the_padding():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 9, 16)
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    with torch.no_grad():
        check_left_to_pytorch(lambda: encoder(x, src_key_padding_mask=padding), "nested")


@pytest.mark.parametrize("training", [False, True])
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


def test_forward_mode_derivatives():
    x = torch.randn(2, 9, 8)
    check_left_to_pytorch(lambda: torch.func.jvp(on_the_math_back_end, (x,), (x,)), "forward-mode")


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
