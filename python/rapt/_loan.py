"""The lists that describe a function's mask, while a caller has them and could write to them."""

import torch

from rapt._call import Flat
from rapt._private import storage_users


class Loan:
    """Once its lists are edited they decide the mask, as in PyTorch. Only their values can tell."""

    def __init__(self, lists: Flat) -> None:
        self.lists = lists
        self._as_lent = [x.clone() for x in lists if x is not None]
        self._own_users = self._users()

    def lend(self) -> Flat:
        return tuple(x if x is None else x.detach() for x in self.lists)

    def is_over(self) -> bool:
        """Whether nothing else has their memory any more."""
        return self._users() == self._own_users

    def differs_from(self, lists: Flat) -> torch.Tensor:
        pairs = zip(self._as_lent, lists, strict=False)
        return torch.stack([(x != y).any() for x, y in pairs]).any()

    def deciding_lists(self) -> Flat:
        """For code that cannot wait for the device. Without an edit, they list every block."""
        edited = self.differs_from(self.lists)
        counts, indices, full_counts, full_indices = self.lists
        every = torch.arange(indices.shape[-1], dtype=indices.dtype, device=indices.device)
        partial = (counts.where(edited, indices.shape[-1]), indices.where(edited, every))
        return *partial, None if full_counts is None else full_counts * edited, full_indices

    def _users(self) -> list[int]:
        return [storage_users(x) for x in self.lists if x is not None]
