"""Compiled loops that load Numba on their first call, not on import."""

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def compile_now(function: Callable[P, R]) -> Callable[P, R]:
    """Hand a function to Numba: cached on disk, and run without the GIL."""
    import numba

    options = {"fastmath": {"contract"}, "error_model": "numpy"}
    compiled: Callable[P, R] = numba.njit(nogil=True, cache=True, **options)(function)
    return compiled


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Like `compile_now`, but deferred; such a function cannot be called from compiled code."""
    compiled = cache(lambda: compile_now(function))

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return compiled()(*args, **kwargs)

    return call
