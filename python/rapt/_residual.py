"""How what rounding took from a 16-bit output travels with that tensor.

Gradients depend on differences between dout . v and dout . out, which a rounded output would swamp
where the values' mean is far from zero. So an output that comes with an LSE has an attribute that
restores it. That is the bytes of src/rules/residual.hpp, or where PyTorch's operations made the
output, the float32 tensor that they rounded.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _core, _lse
from rapt._call import Flat, check_tensors
from rapt._operation import Operation

TYPES = (torch.float16, torch.bfloat16)


def carrying(out: Tensor, residual: Tensor | None) -> Tensor:
    if out.dtype in TYPES and _lse.can_carry():
        if is_dynamo_compiling():
            out = out.view_as(out)  # It sets no attribute on an item of an operator's results.
        out._rapt_residual = residual, _lse.changes(out), out.device.type  # type: ignore[attr-defined]
    return out


def carried(out: Tensor) -> Tensor | None:
    """None unless `out` came from `carrying`, and has not been changed in place."""
    held: tuple[Tensor, int | None, str] | None = getattr(out, "_rapt_residual", None)
    if held is None:
        return None
    residual, changes, kind = held
    now = _lse.changes(out)
    changed = changes is not None and now is not None and now != changes
    # The order of the bytes is the back end's own, and `torch.load` can move a tensor to another.
    return None if changed or kind != out.device.type or out.dtype not in TYPES else residual


def is_bytes(residual: Tensor | None) -> bool:
    return residual is not None and residual.dtype == torch.uint8


def restored(out: Tensor, residual: Tensor | None) -> Tensor:
    """In float32 if there is a residual. The gradient passes through to `out`."""
    if residual is None:
        return out
    rounded = out.detach()
    if is_bytes(residual):
        exact = _RESTORE.call((rounded, residual))
    else:
        exact = residual.where(residual.to(out.dtype) == rounded, rounded)
    return out + remainder(exact, rounded)


def remainder(exact: Tensor, rounded: Tensor) -> Tensor:
    return (exact - rounded).nan_to_num(0, 0, 0)


def unrounded(out: Tensor) -> Tensor:
    """An output with the digits that rounding took, as a tensor that can be sliced, saved and sent.

    Args:
        out: The very tensor that `merge` returned, or `attention` with `return_lse=True`.

    Returns:
        A float32 tensor, with 15 or more significant bits. `merge` and `attention_backward` take it
        in place of `out`.
    """
    check_tensors((out,), ("out",))
    if (residual := carried(out)) is None and out.dtype in TYPES:
        raise ValueError(
            "out must be the tensor that merge or attention(..., return_lse=True) returned, but is "
            "a copy or a view of it, was changed in place, or was made from such a tensor or from "
            "paged or fp8 keys: call unrounded first, and then slice or copy its result"
        )
    return restored(out, residual)


class _Restore(Operation):
    name = "restore_output"
    table = ("Tensor out", "Tensor residual")

    def run(self, tensors: Flat, options: Flat) -> Tensor:
        """A merge of one part."""
        out, residual = tensors
        rows = out.flatten(0, -2)[:, None]
        lse = rows.new_zeros(1, len(rows), dtype=torch.float32)
        return _core.merge_forward((rows, lse, residual), False, True, True)[0].view(out.shape)

    def fake(self, tensors: Flat, options: Flat) -> Tensor:
        return tensors[0].new_empty(tensors[0].shape, dtype=torch.float32)

    def run_mapped(self, mapped: Flat, stacks: Flat, options: Flat, **keywords: bool) -> Tensor:
        return self.call_operator((stacks[0], stacks[1].contiguous().flatten()), options)


_RESTORE = _Restore()
