"""A cached property without the lock that Python 3.11 gives each one."""

import functools
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    """All instances share that lock, so threads would queue on it, and a fork could copy it held.

    Two threads may each compute the value, which is the same.
    """

    if not TYPE_CHECKING:  # The parent's signatures stand.

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value
