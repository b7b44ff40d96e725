"""Keeps a policy of selective checkpointing that saves PyTorch's attention saving Rapt's."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy

from rapt import _ops, _private

_RECOMPUTES = (False, CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def _saving_ours(policy: Callable[..., Any]) -> Callable[..., Any]:
    def decide(context: Any, operator: Any, *arguments: Any, **keywords: Any) -> Any:
        own = policy(context, operator, *arguments, **keywords)
        if operator is not _ops.FORWARD.operator or own not in _RECOMPUTES:
            return own
        for theirs, rest in _private.attention_operators():
            if (answer := policy(context, theirs, *arguments[:3], *rest)) not in _RECOMPUTES:
                return answer
        return own

    return decide


def _initialiser(mode: type[Any]) -> Callable[..., None]:
    original = mode.__init__

    @functools.wraps(original)
    def initialise(self: Any, policy_fn: Any, *rest: Any, **named: Any) -> None:
        original(self, _saving_ours(policy_fn), *rest, **named)

    return initialise


# Programs import `create_selective_checkpoint_contexts` by name, but it looks these classes up.
REPLACEMENTS = tuple(
    (mode, "__init__", _initialiser(mode)) for mode in _private.selective_checkpoint_modes()
)
