"""Swaps the cross-entropy of transformers' language models for one that copies no logits."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedModel

from rapt._call import Flat
from rapt._cross_entropy import cross_entropy
from rapt._fuse import classes, probing

_ALLOWED = probing.ARITHMETIC | {
    *("shape", "size", "device", "getitem", "view", "reshape", "pad", "cross_entropy")
}


def _takes(logits: Any, labels: Any) -> bool:
    """Whether these are ordinary logits, with the index of a class for each row."""
    if type(logits) is not Tensor or type(labels) is not Tensor or labels.dtype != torch.int64:
        return False
    if not probing.is_ordinary((logits, labels)) or not probing.is_supported(logits):
        return False
    return logits.dim() > 1 and 0 < logits.numel() == labels.numel() * logits.shape[-1]


class _LossFunction:
    """Stands in for a model's `loss_function`. With `shifts`, each token predicts the next."""

    def __init__(self, original: Any, shifts: bool, kernel: Any = cross_entropy) -> None:
        self.original, self.shifts, self.kernel = original, shifts, kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = None if is_dynamo_compiling() or len(args) > 3 else self.run(*args, **kwargs)
        return self.original(*args, **kwargs) if loss is None else loss

    def run(
        self,
        logits: Any = None,
        labels: Any = None,
        vocab_size: Any = None,
        *,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **unused: Any,
    ) -> Tensor | None:
        is_shifted = self.shifts and shift_labels is not None
        target = shift_labels if is_shifted else labels
        if not _takes(logits, target) or logits.shape[-1] != vocab_size:
            return None
        if self.shifts and not is_shifted:
            target = nn.functional.pad(target[..., 1:], (0, 1), value=ignore_index)
        count = num_items_in_batch
        loss = self.kernel(
            logits.flatten(0, -2),
            target.flatten().to(logits.device),
            ignore_index=ignore_index,
            reduction="mean" if count is None else "sum",
        )
        if count is None:
            return loss
        return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _float32_loss(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), target, **options)


@probing.isolated()
def _matches(function: Any, shifts: bool) -> bool:
    ours, mode = _LossFunction(function, shifts, _float32_loss), probing.Restricted(_ALLOWED)
    leaf, labels = probing.samples((2, 5, 11))[0], torch.arange(10).view(2, 5)
    padded = labels.masked_fill(labels % 4 == 2, -100)
    cases: list[tuple[Tensor, dict[str, Any]]] = [
        (padded, {}),
        (padded, {"num_items_in_batch": 3}),
        (padded, {"num_items_in_batch": torch.tensor(13), "shift_labels": padded.flip(1)}),
        (labels, {"ignore_index": 3}),
    ]
    for (target, options), dtype in itertools.product(cases, probing.FLOATS):
        logits = (8 * leaf).to(dtype)
        theirs = mode.run(function, logits, target, vocab_size=11, **options)
        expected: Any = ours.run(logits, target, 11, **options)
        if not probing.agree([theirs], [expected], [leaf]) or theirs.dtype != expected.dtype:
            return False
    return True


@functools.cache
def _stand_in(function: Any) -> _LossFunction | str:
    try:
        shifts = next((x for x in (True, False) if _matches(function, x)), None)
    except probing.MismatchError:
        shifts = None
    return probing.DIFFERENT if shifts is None else _LossFunction(function, shifts)


def _swap_function(model: PreTrainedModel) -> str:
    function = model.loss_function
    if isinstance(function, _LossFunction):
        return ""
    if not getattr(function, "__module__", "").startswith("transformers.loss."):
        return (
            "its loss_function is not transformers' own, and may depend on more than a probe sees"
        )
    if isinstance(found := _stand_in(function), str):
        return found
    model.loss_function = found
    return ""


_result_types: dict[Flat, torch.dtype] = {}


class _CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not (
            self.weight is None
            and _takes(input, target)
            and (input.dim(), target.dim(), input.device) == (2, 1, target.device)
        ):
            return super().forward(input, target)
        key = (input.dtype, probing.setting_of(input))
        if key not in _result_types:
            with probing.unobserved():
                example = nn.functional.cross_entropy(input.new_zeros(1, 1), target.new_zeros(1))
            _result_types[key] = example.dtype
        return cross_entropy(
            input,
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        ).to(_result_types[key])


def _loss_classes(kind: Any) -> list[str]:
    return [name for name, x in classes.globals_used(kind).items() if x is nn.CrossEntropyLoss]


def _forward_of(kind: Any) -> Callable[..., Any]:
    stand_ins = dict.fromkeys(_loss_classes(kind), _CrossEntropyLoss)
    return classes.rebound(kind.forward, stand_ins) or kind.forward


def swap(model: nn.Module) -> Iterator[classes.Finding]:
    for module in model.modules():
        if not isinstance(module, PreTrainedModel):
            continue
        kind = classes.own_class(module)
        names = classes.names_used(kind)
        if "loss_function" in names:
            yield "loss", module, _swap_function(module)
        elif _loss_classes(kind) and module.get_output_embeddings() is not None:
            yield "loss", module, classes.install_rebound(module, _forward_of)
        elif _loss_classes(kind):
            yield "loss", module, "it has no language-model head, so there is little to gain"
        elif names & {"CrossEntropyLoss", "cross_entropy"}:
            yield "loss", module, "it does not call loss_function or CrossEntropyLoss by that name"
