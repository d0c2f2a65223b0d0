"""Render batches in threads, a few ahead of the one in use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def run_ahead(calls: Iterable[Callable[[], T]], pool: Executor, count: int) -> Iterator[T]:
    """Each call's result, in order, with `count` more under way. `calls` runs in this thread."""
    started = map(pool.submit, calls)
    ahead = deque(islice(started, count))
    while ahead:
        ahead.extend(islice(started, 1))
        yield ahead.popleft().result()
