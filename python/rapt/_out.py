"""`attention(..., out=)`: the output goes to a tensor of the caller's."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rapt import _core, _lse, _ops
from rapt._call import Flat, Tensors, check_tensors
from rapt._operation import direct_route


def forward_into(out: Tensor, tensors: Flat, options: Flat, return_lse: bool) -> Flat:
    """As `_ops.forward`. Where a compiler or a mode has to see the call, it ends in a copy."""
    if direct_route((*tensors, out)) is False:
        results = _core.forward_into(tensors, options, _lse.TERMS if return_lse else 0, out)
        torch.autograd.graph.increment_version(out)
    else:
        everything, names = (out, *tensors), ("out", *Tensors._fields)
        check_tensors(everything, names, required=4)
        for name, x in zip(names, everything, strict=True):
            if x is not None and x.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} requires a gradient, but attention with out= has none; call it under "
                    "torch.no_grad() or torch.inference_mode()"
                )
        results = _ops.forward(tensors, options, return_lse)
        for name, error in (("device", ValueError), ("dtype", TypeError), ("shape", ValueError)):
            given, wanted = getattr(out, name), getattr(results[0], name)
            if given != wanted:
                raise error(f"out has {name} {given}, but must have {wanted}")
        results = (out.copy_(results[0]), *results[1:])
    if not is_compiling():
        # An inference tensor has no version by which to tell that these describe its old values.
        out.__dict__.pop("_rapt_residual", None)
    return results
