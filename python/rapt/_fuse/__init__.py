"""`rapt.fuse`: puts Rapt's operations in place of a model's hand-written ones."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from rapt._fuse import activations, expressions, heads, local_rotation, norms, rotation
from rapt._fuse.classes import Finding


@dataclass(frozen=True, repr=False)
class Swaps:
    """What `fuse` did, by the piece and the name of its module. Printed, it is a table."""

    swapped: dict[tuple[str, str], str] = field(default_factory=dict)  # To the module's class.
    left: dict[tuple[str, str], str] = field(default_factory=dict)  # To the class and the reason.

    def __repr__(self) -> str:
        lines = _table("Swapped", self.swapped) or ["Nothing was swapped."]
        return "\n".join(lines + _table("Left", self.left))


def _table(title: str, notes: dict[tuple[str, str], str]) -> list[str]:
    rows = [(piece, note) for (piece, _), note in notes.items()]
    lines = [f"{rows.count(row):6}  {row[0]:10} {row[1]}" for row in dict.fromkeys(rows)]
    return [f"{title}:", *lines] if lines else []


def _swap(model: nn.Module) -> Iterator[Finding]:
    yield from norms.swap(model)
    yield from rotation.swap(model)
    yield from local_rotation.swap(model)
    yield from activations.swap(model)
    yield from heads.swap(model)
    if has_transformers := "transformers.modeling_utils" in sys.modules:
        from rapt._fuse import attention, loss

        yield from loss.swap(model)
    yield from expressions.swap(model)  # A module takes one swap, and those above gain more.
    if has_transformers:
        yield from attention.swap(model)


def fuse(model: nn.Module) -> Swaps:
    """Runs a model's attention, norms, rotation and loss on Rapt, in place, and with fewer casts.

    A piece is swapped only if a probe shows that it computes the same function. The state dict
    stays as it is, and no other model changes. Print the result to see what was left, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    names = {module: name for name, module in model.named_modules()}
    swaps = Swaps()
    for piece, module, reason in _swap(model):
        key, kind = (piece, names[module]), type(module).__name__
        if reason:
            swaps.left[key] = f"{kind}: {reason}"
        else:
            swaps.swapped[key] = kind
    return swaps
