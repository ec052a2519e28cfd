"""Keeping torch's idle threads from taking the cores of other programs."""

import os

_SPINS = 3000


def spin_briefly() -> None:
    """Have a waiting thread sleep after microseconds, not milliseconds, unless the user has chosen.

    GNU OpenMP reads this once, when torch loads it.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
