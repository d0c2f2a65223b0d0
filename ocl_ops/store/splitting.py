"""Deal samples out to subsets of given sizes."""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from numbers import Real
from typing import Any

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.errors import SettingError, whole_number


def split_sizes(shares: float | Sequence[float], count: int) -> Array:
    """Whole numbers that add up to `count`, each within 1 of its share."""
    parts = np.array([shares, 1 - shares] if isinstance(shares, Real) else shares, float)
    if parts.ndim != 1 or len(parts) < 2 or not (parts > 0).all() or abs(parts.sum() - 1) > 1e-6:
        raise SettingError(
            f"Give one share between 0 and 1, or several that add up to 1, not {shares!r}."
        )
    exact = (parts / parts.sum() * count).round(6)
    sizes: Array = exact.astype(np.int64)
    sizes[np.argsort(sizes - exact, kind="stable")[: count - sizes.sum()]] += 1
    return sizes


def class_strata(values: Sequence[Any]) -> list[Any]:
    """One value for each sample: the rarest, where it has several."""
    several = [
        set(np.ravel(v).tolist()) if isinstance(v, list | np.ndarray) else {v} for v in values
    ]
    counts = Counter(value for own in several for value in own)
    return [min(own, key=lambda v: (counts[v], str(v)), default=None) for own in several]


def assign_splits(
    sizes: Array, seed: int, strata: Sequence[Any] | None, groups: Sequence[Any] | None
) -> Array:
    """(N,) int64: the subset of each sample."""
    rng, count = np.random.default_rng(whole_number("seed", seed, 0)), int(sizes.sum())
    stratum = np.zeros(count, np.int64) if not strata else _numbered(strata)
    if groups:
        return _assign_groups(sizes, rng, stratum, _numbered(groups))
    # Turns that are spread evenly give any range of samples, and so any stratum, its shares.
    turns = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    homes = np.empty(count, np.int64)
    homes[_by_stratum(stratum, rng)] = np.repeat(np.arange(len(sizes)), sizes)[
        turns.argsort(kind="stable")
    ]
    return homes


def _assign_groups(sizes: Array, rng: np.random.Generator, stratum: Array, group: Array) -> Array:
    lengths = np.bincount(group)
    if len(lengths) < np.count_nonzero(sizes):
        raise SettingError(f"{len(lengths)} groups cannot fill {len(sizes)} subsets.")
    # A group counts as the rarest stratum in it.
    rarest_last = np.argsort(-np.bincount(stratum)[stratum], kind="stable")
    strata = np.empty(len(lengths), np.int64)
    strata[group[rarest_last]] = stratum[rarest_last]
    order = _by_stratum(strata, rng)

    homes, filled, shares = (
        np.empty(len(lengths), np.int64),
        np.zeros(len(sizes)),
        sizes / sizes.sum(),
    )
    for each, dealt in zip(order, lengths[order].cumsum(), strict=True):
        homes[each] = np.argmax(shares * dealt - filled)
        filled[homes[each]] += lengths[each]
    while _improve(homes, lengths, sizes, order):
        pass
    homes_of_samples: Array = homes[group]
    return homes_of_samples


def _improve(homes: Array, lengths: Array, sizes: Array, order: Array) -> bool:
    """Move one group, or swap two, if that brings two subsets nearer to their sizes."""
    filled = np.bincount(homes, lengths, len(sizes))
    for giver, taker in permutations(np.flatnonzero(sizes), 2):
        gives, takes = order[homes[order] == giver], order[homes[order] == taker]
        if len(gives) > 1 and not len(takes):  # No subset stays empty.
            homes[gives[lengths[gives].argmin()]] = taker
            return True
        gap = (filled - sizes)[giver] - (filled - sizes)[taker]
        given, returned = np.unique(lengths[gives]), np.append(0, np.unique(lengths[takes]))
        moved = given[:, None] - returned
        gains = moved * (gap - moved)  # Half of the fall in the sum of squared errors.
        gains[:, 0] *= len(gives) > 1
        if gains.max(initial=0) > 0:
            row, column = np.unravel_index(gains.argmax(), gains.shape)
            homes[gives[lengths[gives] == given[row]][0]] = taker
            homes[takes[lengths[takes] == returned[column]][:1]] = giver
            return True
    return False


def _by_stratum(stratum: Array, rng: np.random.Generator) -> Array:
    """A random order in which each stratum's members come together."""
    shuffled, places = rng.permutation(len(stratum)), rng.permutation(stratum.max(initial=0) + 1)
    return shuffled[np.argsort(places[stratum[shuffled]], kind="stable")]


def _numbered(values: Sequence[Any]) -> Array:
    numbers: dict[Any, int] = {}
    try:
        return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)
    except TypeError as error:
        raise SettingError(f"Each sample must be in one group, such as a name: {error}.") from None
