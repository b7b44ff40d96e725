"""The log-sum-exp (LSE) as three terms, and how they travel with the float32 tensor.

One float loses a row's log-sum beside a huge maximum: at -1e9 its spacing is 64. So a call that
returns an LSE gets the three terms of src/rules/lse.hpp, on a last axis: the rounded LSE, what must
be added to that to give the maximum, and the log-sum. The last is not finite where it is unknown.
The caller gets a view of the first term, with the whole in an attribute.

The gradient of the terms is that of their sum. It flows through the first alone.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from rapt import _private
from rapt._call import check_tensors
from rapt._dtensor import is_dtensor
from rapt._operation import direct_route

TERMS = 3


def changes(x: Tensor) -> int | None:
    """PyTorch's count of changes in place, where it keeps one."""
    return None if is_compiling() or x.is_inference() else _private.version(x)


def can_carry() -> bool:
    """PyTorch 2.11 fails on a result of a subgraph whose attribute holds a tensor."""
    return not (is_dynamo_compiling() and _private.is_in_subgraph())


def _carrying(lse: Tensor, terms: Tensor) -> Tensor:
    if can_carry():
        lse._rapt_terms = terms, changes(lse)  # type: ignore[attr-defined]
    return lse


def rounded(terms: Tensor) -> Tensor:
    """The LSE as callers see it, from which `carried_terms` gets the terms back."""
    if is_dtensor(terms):
        return terms  # Each rank has rounded its own.
    lse = terms.select(-1, 0)
    if not (torch.is_grad_enabled() or _private.is_in_forward_ad()):
        lse = lse.detach()  # Autograd forbids some in-place changes to a view made in this mode.
    return _carrying(lse, terms)


def carried_terms(lse: Tensor) -> Tensor | None:
    """None unless `lse` came from `rounded`, and has not been changed in place."""
    carried: tuple[Tensor, int | None] | None = getattr(lse, "_rapt_terms", None)
    if carried is None:
        return None
    terms, count = carried
    if count is None or is_compiling():
        # Without a count: the other terms of an unchanged row round away beside the first.
        rest = terms.detach()[..., 1:]
        unchanged = rest.sum(-1).abs() <= 2**-22 * lse.detach().abs() + 2**-14
        rest = rest.where(unchanged[..., None], torch.nan)
    elif changes(lse) != count:
        return None
    elif direct_route((lse, terms)) is False and lse.data_ptr() == terms.data_ptr():
        return terms  # No gradient is recorded, and `lse` is their first term itself.
    else:
        rest = terms.detach()[..., 1:]
    # The gradient must pass through `lse` itself, which may have hooks or a history of its own.
    return torch.cat([lse[..., None], rest], -1)


def most_exact(lse: Tensor) -> Tensor:
    """Its terms if it carries them, else `lse` itself."""
    return lse if (terms := carried_terms(lse)) is None else terms


def empty_terms(rows: list[int], device: torch.device) -> Tensor:
    """Laid out as the extension does it, with each term contiguous."""
    order = (len(rows), *range(len(rows)))
    return torch.empty_permuted((*rows, TERMS), order, dtype=torch.float32, device=device)


def with_empty_rows_as(lse: Tensor, infinity: float) -> Tensor:
    """A copy, with the same terms, that marks rows with no key by this infinity, not the other."""
    copy = lse.masked_fill(lse == -infinity, infinity)
    terms = carried_terms(lse)
    return copy if terms is None else _carrying(copy, terms)


def with_other_terms(lse: Tensor, value: float) -> Tensor:
    """Terms for an LSE that is exact (`value` is 0), or only known as rounded (NaN)."""
    return torch.nn.functional.pad(lse[..., None], (0, TERMS - 1), value=value)


def lse_terms(lse: Tensor) -> Tensor:
    """An LSE with all its digits, as a tensor that can be sliced, copied and sent.

    Args:
        lse: The very tensor that `attention` or `merge` returned.

    Returns:
        Three terms whose sum is the LSE, on a further last axis. `merge` and `attention_backward`
        take them in place of `lse`.
    """
    check_tensors((lse,), ("lse",))
    if (terms := carried_terms(lse)) is None:
        raise ValueError(
            "lse must be the tensor that attention or merge returned, but is a copy or a view of "
            "it, or was changed in place: call lse_terms first, and then slice or copy its result"
        )
    return terms.clone(memory_format=torch.contiguous_format)
