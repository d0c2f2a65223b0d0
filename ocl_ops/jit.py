"""How this package compiles its loops. Import it, and modules that use it, only when needed."""

from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first call, cache on disk where that is possible, and run without the GIL."""
    jit = partial(numba.njit, function, nogil=True, fastmath={"contract"}, error_model="numpy")
    try:
        return cast(Callable[P, R], jit(cache=True))
    except RuntimeError:  # Numba has found no folder that it may write to.
        return cast(Callable[P, R], jit())
