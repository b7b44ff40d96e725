"""Attention as a workload: Rapt's call, and a check that is cheap at any size."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt import accuracy, reference
from rapt.bench import peers
from rapt.bench.shape import AttentionShape
from rapt.bench.workload import Forward, Workload

_SAMPLED_SEQUENCES = 2
_SAMPLED_ROWS = 256


class AttentionWorkload(Workload):
    """Results are checked on a sample: the last rows of the last sequences, for one key head.

    The check's `dout` is zero outside the sample. The gradients inside then follow from the sample
    alone, and those outside must be zero.
    """

    def __init__(self, device: torch.device, **fields: Any) -> None:
        self.shape = shape = AttentionShape(**fields)
        self.arguments = shape.arguments(device)
        q = self.arguments["q"]
        self.inputs = list(accuracy.learned(self.arguments).values())
        self.dout = q.new_empty((*q.shape[:-1], shape.dv) if self.inputs else 0)
        if self.inputs:
            self.dout.normal_()
        self.key = torch.tensor([0x5EED], device=device)

        density = self.arguments["mask"].float().mean().item() if shape.mask else 1
        flops = 2 * shape.h * shape.band_area() * density
        self.flops = {
            "forward": flops * (shape.d + shape.dv),
            "training": flops * (4 * shape.d + 3 * shape.dv),
        }

        self.sequences = range(shape.b)[-_SAMPLED_SEQUENCES:]
        self.heads = range(shape.h)[-(shape.h // shape.hk) :]
        self.rows = range(shape.s) if shape.shortest else range(shape.s)[-_SAMPLED_ROWS:]

    def forward(self, contender: str) -> Forward:
        if contender == "rapt":
            return partial(rapt.attention, **self.arguments)
        if contender not in peers.PEERS:
            raise NotImplementedError("not an attention kernel")
        return peers.PEERS[contender](self.shape, self.arguments)

    def compile(self) -> None:
        rapt.explain(**self.arguments)
        if self.shape.inference:
            self._append_a_token()

    def _append_a_token(self) -> None:
        """A server also fills its cache. The kernel for that depends on the two types alone."""
        q, k = self.arguments["q"], self.arguments["k"]
        caches = k.new_empty(2, 1, 1, 1, self.shape.d)
        lengths = k.new_zeros(1, dtype=torch.int32)
        # fp8 queries give a bfloat16 output, so the new keys of such a model may have either type.
        for dtype in (q.dtype, torch.bfloat16) if q.dtype.itemsize == 1 else (q.dtype,):
            rapt.append_kv(*caches, *torch.zeros_like(caches, dtype=dtype), seqlens_k=lengths)

    def _sample(self, name: str, x: Tensor) -> Tensor:
        """The sampled part of the argument `name`, or of a tensor shaped like it."""
        sequences, heads, rows = self.sequences.start, self.heads.start, self.rows.start
        if name in ("bias", "mask"):
            starts = zip(x.shape, (sequences, heads, rows, 0), strict=True)
            return x[tuple(slice(start if size > 1 else 0, None) for size, start in starts)]
        if name != "q":
            heads, rows = self.shape.hk - 1, 0
        if self.shape.shortest:
            return x[sum(self.shape.lengths()[:sequences]) :, heads:]
        return x[sequences:, rows:, heads:]

    @cached_property
    def _expected(self) -> dict[str, accuracy.Expected]:
        sample = {name: x for name, x in self.arguments.items() if name != "deterministic"}
        first = self.sequences.start
        for name in sample.keys() & {"seqlens_k", "page_table"}:
            sample[name] = sample[name][first:]
        if self.shape.fp8:
            sample["descale"] = [x if x is None else x[first:, -1:] for x in sample["descale"]]
        for name in sample.keys() & {"q", "k", "v", "bias", "mask"}:
            if self.shape.page and name in ("k", "v"):
                rows = reference.gather_pages(sample[name][:, :, -1:], sample["page_table"])
                sample[name] = rows[:, : self.shape.sk]
            else:
                sample[name] = self._sample(name, sample[name])
        sample.pop("page_table", None)
        sample.pop("q_offset", None)  # It restates the default, which also suits the last rows.
        if self.shape.shortest:
            offsets = sample["cu_seqlens_q"][first:]
            sample["cu_seqlens_q"] = sample["cu_seqlens_k"] = offsets - offsets[0]
        if self.shape.dropout:
            axes = (self.sequences, self.heads, self.rows, self.shape.sk)
            sample["keep"] = reference.dropout_keep(self.key, self.shape.dropout, *axes)
        return accuracy.expect(sample, self._sample("q", self.dout) if self.inputs else None)

    def check(self, contender: str, forward: Forward) -> list[str]:
        if contender == "rapt":
            forward = partial(rapt.attention, **self.arguments, dropout_key=self.key)
        results = {"out": forward()}
        if self.inputs:
            dout = torch.zeros_like(self.dout)
            self._sample("q", dout).copy_(self._sample("q", self.dout))
            gradients = torch.autograd.grad(results["out"], self.inputs, dout)
            results.update(zip(accuracy.learned(self.arguments), gradients, strict=True))

        wrong = [f"{name}: not finite" for name, x in results.items() if not x.isfinite().all()]
        samples = {}
        for name, x in results.items():
            samples[name] = self._sample("q" if name == "out" else name[1:], x)
            if name != "out" and x.count_nonzero() != samples[name].count_nonzero():
                wrong.append(f"{name}: not zero where dout is")
        if self.shape.dropout and contender != "rapt":  # A peer's dropout pattern is its secret.
            return wrong
        return wrong + accuracy.mismatches(samples, self._expected)
