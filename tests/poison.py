"""The allocator that the tests put in the place of `rapt._core.new_empty_strided`."""

import math


def new_poisoned(like, *arguments, **options):
    """Fills an output or a workspace with NaN. 0xFF is NaN in any type."""
    tensor = like.new_empty_strided(*arguments, **options)
    return tensor.fill_(math.nan if tensor.is_floating_point() else 0xFF)
