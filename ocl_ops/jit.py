"""How this package compiles its loops. Import it, and modules that use it, only when needed."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first call, cache on disk, and run without the GIL."""
    options = {"fastmath": {"contract"}, "error_model": "numpy"}
    compiled: Any = numba.njit(nogil=True, **options)(function)
    compiled._cache = _QuickCache(function)  # As `cache=True` does.
    return cast(Callable[P, R], compiled)


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads compiled code without first importing Numba's whole compiler, and SciPy with it."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return super().load_overload(sig, _Unrefreshed(target_context))


class _Unrefreshed:
    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def refresh(self) -> None:
        """Numba refreshes the real context itself before it compiles anything."""
