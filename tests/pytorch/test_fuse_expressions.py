"""The pieces of `rapt.fuse` that depend on the code around them, and activations and heads."""

import copy
import math
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rapt
from rapt._fuse import heads

WIDTH = 32


def pieces(swaps):
    return {piece for piece, _ in swaps.swapped}


def pair(model, device="cpu"):
    with torch.no_grad():
        for weight in model.to(device).parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    ours = copy.deepcopy(model)
    return model, ours, pieces(rapt.fuse(ours))


def step(model, *inputs, autocast=True):
    inputs = [x.detach().requires_grad_() for x in inputs]
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        y = model(*inputs)
    leaves = [*inputs, *model.parameters()]
    return y, *torch.autograd.grad(y.float().square().sum(), leaves, materialize_grads=True)


def assert_alike(actual, expected, tolerance=0.03):
    for x, y in zip(actual, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert (x.float() - y.float()).norm() <= tolerance * y.float().norm()


def nodes(y):
    found, pending = set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [x for x, _ in node.next_functions]
    return found


def casts(y):
    """Those of activations. Autocast also casts each weight."""
    copies = (x for x in nodes(y) if x.name() == "ToCopyBackward0")
    return sum(not hasattr(x.next_functions[0][0], "variable") for x in copies)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.gate = nn.Linear(WIDTH, 3 * WIDTH), None

    def forward(self, x):
        batch, tokens, _ = x.shape
        gate = 1 if self.gate is None else self.gate(x)
        q, k, v = self.qkv(x).view(batch, tokens, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) * gate


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.norm, self.attention, self.same = norm(WIDTH), Attention(), nn.Identity()

    def forward(self, x):
        return x + self.attention(self.norm(x))


def shifted(x):
    return torch.roll(x, 1, 1).reshape(x.size(0), -1, x.shape[-1])


class Moved(Block):
    def forward(self, x):
        h = self.norm(x)
        h = self.attention(x=shifted(self.same(h)))
        return x + h


class Residual(Block):
    def forward(self, x):
        x = self.norm(x)
        return x + self.attention(x)


class OnOneBranch(Block):
    def forward(self, x):
        h = self.norm(x)
        y = self.attention(h)
        if self.training:
            h = x
        return y + h


class Returned(Block):
    def forward(self, x):
        h = self.norm(x)
        self.attention(h)
        return self.same(h)


class Stored(Block):
    def forward(self, x):
        self.last = h = self.norm(x)
        return self.attention(h)


class AskedItsType(Block):
    def forward(self, x):
        h = self.norm(x)
        return self.attention(h).to(h.dtype)


class WithoutAutocast(Block):
    def forward(self, x):
        h = self.norm(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.attention(h)


class Captured(Block):
    def forward(self, x):
        def later():
            return h

        h = self.norm(x)
        return self.attention(h) + later()


class InALoop(Block):
    def forward(self, x):
        h = x
        for _ in range(2):
            x = x + h
            h = self.norm(x)
            x = x + self.attention(h)
        return x


@pytest.mark.parametrize("kind", [Block, Moved])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_that_only_products_read_writes_their_type(kind, norm, device):
    model, ours, swapped = pair(kind(norm), device)
    x = torch.randn(2, 5, WIDTH, device=device)
    actual, expected = step(ours, x), step(model, x)
    assert swapped == {"cast", "unbind"}
    assert (casts(actual[0]), casts(expected[0])) == (0, 1)
    assert_alike(actual, expected)
    assert_alike(step(ours, x, autocast=False), step(model, x, autocast=False), 1e-5)
    with torch.autocast(device.type, torch.bfloat16):
        assert ours.norm(x).dtype == torch.float32


@pytest.mark.parametrize(
    "kind",
    [Residual, OnOneBranch, Returned, Stored, AskedItsType, WithoutAutocast, Captured, InALoop],
)
def test_a_norm_with_another_reader_is_left(kind):
    assert pair(kind())[2] == {"unbind"}


@pytest.mark.parametrize("change", ["hook", "pre-hook", "global hook", "adapter", "gate", "patch"])
def test_a_reader_that_comes_later_gets_float32(change, request):
    model, x, seen = pair(Block())[1], torch.randn(2, 5, WIDTH), []
    step(model, x)
    qkv = model.attention.qkv

    class Reader(nn.Module):
        def forward(self, x):
            seen.append(x.dtype)
            return F.linear(x, qkv.weight) if change != "gate" else 1

    def note(module, inputs, y):
        seen.extend([y.dtype] * (module is model.norm))

    match change:
        case "hook":
            model.norm.register_forward_hook(note)
        case "pre-hook":
            qkv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
        case "global hook":
            request.addfinalizer(nn.modules.module.register_module_forward_hook(note).remove)
        case "adapter":
            model.attention.qkv = Reader()
        case "gate":
            model.attention.gate = Reader()
        case "patch":
            qkv.forward = Reader().forward
    step(model, x)
    assert seen == [torch.float32]


def test_source_that_changed_after_its_import_is_not_trusted(tmp_path):
    text = "def forward(self, x):\n    h = self.norm(x)\n    return self.attention(h) + {}\n"
    (file := tmp_path / "changed.py").write_text(text.format("x"))
    for reader, swapped in (("x", {"cast", "unbind"}), ("h", {"unbind"})):
        exec(compile(text.format(reader), file, "exec"), scope := {})
        assert pair(type("Changed", (Block,), {"forward": scope["forward"]})())[2] == swapped


def test_a_swapped_module_is_still_found_by_its_class_and_freed():
    model = pair(Block())[1]
    step(model, x := torch.randn(2, 5, WIDTH))
    assert {Block: 1}[type(model)]
    assert type(model.norm) in (nn.LayerNorm,)
    assert casts(step(pickle.loads(pickle.dumps(model)), x)[0]) == 0
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_the_gradient_of_a_packed_projection_is_not_copied(device):
    layouts = []
    for model in pair(Attention(), device)[:2]:
        y = model(torch.randn(2, 5, WIDTH, device=device))
        for node in nodes(y):
            if node.name() == "ViewBackward0":
                node.register_prehook(
                    lambda dy: layouts.extend([dy[0].is_contiguous()] * (dy[0].dim() == 5))
                )
        y.sum().backward()
    assert layouts == [False, True]


def test_the_norm_before_a_packed_projection_is_not_kept(device, monkeypatch):
    model, inputs, linear = pair(Block(), device)[1], [], F.linear
    x = torch.randn(2, 5, WIDTH, device=device)
    expected = step(model, x)

    def watched(x, *rest):
        inputs.append(StorageWeakRef(x.untyped_storage()))
        return linear(x, *rest)

    monkeypatch.setattr(F, "linear", watched)
    with torch.autocast(device.type, torch.bfloat16):
        y = model(x)
    assert y.requires_grad
    assert inputs[0].expired()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # These keep it.
        assert all(map(torch.equal, step(model, x), expected))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_flop_counters(reentrant):
    for kind, count in ((Block, 1), (Modulated, 3)):
        model, ours, _ = pair(kind())
        inputs = [torch.randn(2, n, WIDTH, requires_grad=True) for n in (5, 1, 1)[:count]]
        with torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False):
            y = checkpoint(ours, *inputs, use_reentrant=reentrant)
        y.float().square().sum().backward()
        assert_alike([y, *(x.grad for x in (*inputs, *ours.parameters()))], step(model, *inputs))


class Activation(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant = variant

    def forward(self, x):
        match self.variant:
            case "erf":
                return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))
            case "silu" | "quick":
                return x * torch.sigmoid(x * (1.702 if self.variant == "quick" else 1))
            case "clamped":
                x = x.clamp(max=1e4)
        cubic = 0.045 if self.variant == "rounded" else 0.044715
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x.float().pow(3))))


@pytest.mark.parametrize("variant", ["tanh", "erf", "silu", "quick", "clamped", "rounded"])
def test_an_activation_is_one_kernel_only_if_it_is_that_function(variant, device):
    model, ours, swapped = pair(Activation(variant))
    matches = variant in ("tanh", "erf", "silu")
    assert swapped == ({"activation"} if matches else set())
    x = 3 * torch.randn(4, 50, device=device)
    assert_alike(step(ours, x.bfloat16()), step(model, x.bfloat16()))
    assert_alike(actual := step(ours, x, autocast=False), step(model, x, autocast=False), 1e-5)
    assert (len(nodes(actual[0])) == 2) == matches


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.act = Activation("tanh")

    def forward(self, x):
        return self.down(self.act(self.up(x)))


def test_an_activation_before_a_product_stays_in_16_bits(device):
    model, ours, _ = pair(Mlp(), device)
    x = torch.randn(4, WIDTH, device=device)
    assert_alike(actual := step(ours, x), step(model, x))
    assert casts(actual[0]) == 0


@pytest.mark.parametrize("bias", [False, True])
def test_an_odd_head_is_padded_and_returns_ordinary_logits(bias, device, monkeypatch):
    monkeypatch.setattr(heads, "DEVICES", (device.type,))
    for name in ("LEAST_INPUTS", "LEAST_OUTPUTS", "LEAST_ROWS"):
        monkeypatch.setattr(heads, name, 8)
    model, ours, swapped = pair(nn.Linear(WIDTH, 77, bias), device)
    x = torch.randn(2, 5, WIDTH, device=device)
    assert_alike(actual := step(ours, x), step(model, x))
    assert swapped == {"head"}
    assert actual[0].is_contiguous()
    assert "ConstantPadNdBackward0" in {x.name() for x in nodes(actual[0])}
    assert all(map(torch.equal, step(ours, x, autocast=False), step(model, x, autocast=False)))
    assert ours(input=x).shape == (2, 5, 77)


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)

    def forward(self, x, scale, shift):
        return (self.norm(x.float()) * (1 + scale) + shift).type_as(x)


class Adaptive(Modulated):
    def forward(self, x, scale, shift):
        return self.norm(x) * (1 + scale[:, :]) + shift


def calls(name, action):
    before = rapt.report()
    result = action()
    return result, sum(n for (x, _), n in (rapt.report() - before).calls.items() if x == name)


@pytest.mark.parametrize("kind", [Modulated, Adaptive])
@pytest.mark.parametrize(
    ("rows", "fuses"), [((2, 1), True), ((1, 5), False), ((2, 5), False), ((3, 1, 1), False)]
)
def test_modulation(kind, rows, fuses, device):
    model, ours, swapped = pair(kind(), device)
    x = torch.randn(2, 5, WIDTH, device=device, dtype=torch.bfloat16)
    inputs = x, *torch.randn(2, *rows, WIDTH, device=device)
    actual, count = calls("norm_forward", lambda: step(ours, *inputs, autocast=False))
    assert (swapped, count) == ({"modulation"}, fuses)
    assert_alike(actual, step(model, *inputs, autocast=False))


class Processor:
    def __call__(self, x, tables):
        def turn(x, freqs_cos, freqs_sin):
            a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
            cos, sin = freqs_cos[..., 0::2], freqs_sin[..., 1::2]
            out = torch.empty_like(x)
            out[..., 0::2] = a * cos - b * sin
            out[..., 1::2] = a * sin + b * cos
            return out

        return turn(x, *tables)


class Backwards:
    def __call__(self, x, tables):
        def turn(x, cos, sin):
            a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
            cos, sin = cos[..., ::2], sin[..., ::2]
            return torch.stack([a * cos + b * sin, b * cos - a * sin], -1).flatten(-2)

        return turn(x, *tables)


class Layer(nn.Module):
    def __init__(self, processor):
        super().__init__()
        self.processor = processor

    def forward(self, x, *tables):
        return self.processor(x, tables)


@pytest.mark.parametrize("kind", [Processor, Backwards])
def test_a_rotation_inside_a_processor(kind, device):
    model = Layer(kind())
    rapt.fuse(ours := Layer(model.processor))
    x = torch.randn(2, 5, 3, 16, device=device, dtype=torch.bfloat16)
    inputs = x, *torch.randn(2, 1, 5, 1, 16, device=device)
    actual, count = calls("rotary_forward", lambda: step(copy.deepcopy(ours), *inputs))
    expected, others = calls("rotary_forward", lambda: step(model, *inputs))
    assert (count, others) == (kind is Processor, 0)
    assert_alike(actual, expected)


def test_a_misaligned_weight_runs_the_norm_of_the_model():
    model, ours, _ = pair(Block())
    weight = torch.frombuffer(bytearray(4 * WIDTH + 1), dtype=torch.float32, offset=1)
    ours.norm.weight.data = weight.copy_(model.norm.weight.detach())
    assert_alike(step(ours, x := torch.randn(2, 5, WIDTH)), step(model, x))


@pytest.mark.parametrize(("kind", "count"), [(Block, 1), (Mlp, 1), (Modulated, 3)])
def test_the_compiler_gets_the_code_of_the_model(kind, count):
    graphs = []

    def backend(module, _):
        graphs.append([str(x.target) for x in module.graph.nodes if x.op.startswith("call")])
        return module

    for model in pair(kind())[:2]:
        with torch.autocast("cpu", torch.bfloat16):
            torch.compile(model, backend=backend, fullgraph=True)(*torch.ones(count, 2, 1, WIDTH))
        torch.compiler.reset()
    assert graphs[0] == graphs[1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_torchscript_gets_the_code_of_the_model():
    model, ours, swapped = pair(nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, norm_first=True))
    x = torch.randn(2, 5, WIDTH)
    assert swapped == {"cast"}
    assert torch.equal(torch.jit.script(ours.norm2)(x), model.norm2(x))
