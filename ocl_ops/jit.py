"""How this package compiles its loops. Import it, and modules that use it, only when needed."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")


def _number_functions_apart() -> None:
    """Numba names compiled functions by a count from 1, and links cached ones by those names.

    Where several processes filled the cache, one's `min` could then be called for another's `max`.
    """
    with suppress(AttributeError):  # A Numba that names them otherwise must still work.
        numba.core.bytecode.FunctionIdentity._unique_ids = count(int.from_bytes(os.urandom(6)))


_number_functions_apart()
os.register_at_fork(after_in_child=_number_functions_apart)


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first call, cache on disk where that is possible, and run without the GIL."""
    return _compiled(function, nogil=True)


def short_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """As `kernel`, but it keeps the GIL: getting that back takes longer than a few microseconds."""
    return _compiled(function, nogil=False)


def _compiled(function: Callable[P, R], *, nogil: bool) -> Callable[P, R]:
    jit = partial(numba.njit, function, nogil=nogil, fastmath={"contract"}, error_model="numpy")
    try:
        return cast(Callable[P, R], jit(cache=True))
    except RuntimeError:  # Numba has found no folder that it may write to.
        return cast(Callable[P, R], jit())
