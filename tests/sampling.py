"""Parameters that a GPU takes only with --stress, since each costs it a compilation."""

import pytest


def param(*values, stress, **options):
    return pytest.param(*values, marks=[pytest.mark.stress] * bool(stress), **options)


def crossed(firsts, seconds):
    """Every pair. Without --stress a GPU takes the fewest pairs that still have every value."""
    period = min(len(firsts), len(seconds))
    return [
        param(first, second, stress=(i - j) % period)
        for i, first in enumerate(firsts)
        for j, second in enumerate(seconds)
    ]
