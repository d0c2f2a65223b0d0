"""How this package compiles its loops. Import it, and modules that use it, only when needed."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first call, cache on disk, and run without the GIL."""
    options = {"fastmath": {"contract"}, "error_model": "numpy"}
    compiled: Callable[P, R] = numba.njit(nogil=True, cache=True, **options)(function)
    return compiled
