"""The programs and state dicts in stored/, which every later version must load.

Run as a script, it saves those that are missing. A stored file is never replaced: its folder names
the version that wrote it.
"""

import zipfile
from pathlib import Path

import torch

import rapt
from rapt.compat.apex.layer_norm import FastLayerNorm

STORED = Path(__file__).with_name("stored")


def values(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def integers(*items):
    return torch.tensor(items, dtype=torch.int32)


def qkv(*rows):
    return values(*rows, 4, 8), values(*rows, 2, 8), values(*rows, 2, 8)


def every_option(q, k, v, bias, second_bias, sinks, slopes, mask, key, lengths):
    scores = dict(bias=(bias, second_bias), sinks=sinks, alibi_slopes=slopes, softcap=3.0)
    hidden = dict(mask=rapt.pack_mask(mask), window=(3, 1), q_offset=1, seqlens_k=lengths)
    dropout = dict(dropout_p=0.25, dropout_key=key, deterministic=True)
    return rapt.attention(q, k, v, scale=0.4, return_lse=True, **scores, **hidden, **dropout)


def every_option_inputs():
    learned = (*qkv(2, 5), values(1, 4, 5, 5), values(2, 1, 1, 5), values(4))
    fixed = (values(4).abs(), values(2, 1, 5, 5) > -1, torch.tensor([7]), integers(5, 3))
    return (*(x.requires_grad_() for x in learned), *fixed)


def packed(q, k, v, offsets, lengths, positions):
    sides = dict(cu_seqlens_q=offsets, cu_seqlens_k=offsets, seqlens_q=lengths)
    return (rapt.attention(q, k, v, causal=True, q_offset=positions, **sides),)


def packed_inputs():
    return (*qkv(9), integers(0, 4, 9), integers(3, 5), integers(1, 0))


def backward(q, k, v, bias, sinks, slopes, mask, dout, dlse):
    options = dict(layout="bhsd", bias=bias, sinks=sinks, alibi_slopes=slopes, mask=mask)
    out, lse = rapt.attention(q, k, v, return_lse=True, **options)
    return rapt.attention_backward(dout, q, k, v, out, lse, dlse=dlse, **options)


def backward_inputs():
    q, k, v = (x.transpose(1, 2).contiguous() for x in qkv(2, 5))
    learned = (x.requires_grad_() for x in (values(1, 4, 5, 5), values(4)))
    fixed = (values(2, 4).abs(), values(2, 1, 5, 5) > -1, values(2, 4, 5, 8), values(2, 4, 5))
    return (q, k, v, *learned, *fixed)


def cache(q, k, v, k_cache, v_cache, table, lengths, cos, sin, descale):
    both = dict(page_table=table, descale=(None, descale, descale))
    rotary = dict(rotary_cos=cos, rotary_sin=sin, q=q)
    lengths, q = rapt.append_kv(k_cache, v_cache, k, v, seqlens_k=lengths, **both, **rotary)
    return rapt.attention(q, k_cache, v_cache, seqlens_k=lengths, causal=True, **both), lengths


def cache_inputs():
    new = (x.bfloat16() for x in qkv(2, 2))
    caches = (values(4, 4, 2, 8, dtype=torch.float8_e4m3fn) for _ in range(2))
    pages = (integers(2, 0, 1, 3).view(2, 2), integers(5, 0))
    return (*new, *caches, *pages, values(8, 2), values(8, 2), values(2).abs() + 1)


def rows(x, weight, bias, mask, dy):
    y = rapt.softmax(x, mask, scale=0.5, causal=True)
    z, statistics = torch.ops.rapt.norm_forward(x, weight, bias, True, 1e-5)
    return (
        rapt.rms_norm(rapt.layer_norm(y, 6, weight, bias), 6, weight),
        z,
        torch.ops.rapt.softmax_backward(y, dy, 0.5, True),
        *torch.ops.rapt.norm_backward(x, weight, bias, statistics, dy, True, False, True, True),
    )


def rows_inputs():
    return values(3, 6), values(6), values(6), values(3, 6) > -1, values(3, 6)


def sliced_cache(k_cache, v_cache, k, lengths):
    return (rapt.append_kv(k_cache, v_cache, k, -k, seqlens_k=lengths),)


def sliced_cache_inputs():
    return (*values(2, 2, 4, 2, 8), values(2, 1, 2, 8), integers(1, 3))


# Each function, with what makes its inputs. The last is stored after `run_decompositions`.
PROGRAMS = {
    "every_option": (every_option, every_option_inputs),
    "packed": (packed, packed_inputs),
    "backward": (backward, backward_inputs),
    "cache": (cache, cache_inputs),
    "rows": (rows, rows_inputs),
    "sliced_cache": (sliced_cache, sliced_cache_inputs),
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def save_program(name, path):
    function, make_inputs = PROGRAMS[name]
    program = torch.export.export(Model(function), make_inputs())
    if function is sliced_cache:
        program = program.run_decompositions()
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        node.meta.pop("from_node", None)
    torch.export.save(program, path)
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)


def save_layer_norm(path):
    """Of the apex stand-ins, only this one has parameters."""
    module = FastLayerNorm(6)
    module.weight.detach().copy_(torch.arange(1, 7))
    module.bias.detach().copy_(-torch.arange(6))
    torch.save(module.state_dict(), path)


if __name__ == "__main__":
    folder = STORED / rapt.__version__
    folder.mkdir(parents=True, exist_ok=True)
    for name in PROGRAMS:
        if not (path := folder / f"{name}.pt2").exists():
            save_program(name, path)
    if not (path := folder / "fast_layer_norm.pt").exists():
        save_layer_norm(path)
