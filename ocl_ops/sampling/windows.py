"""Cut an epoch into windows: the samples that are in memory, and are shuffled, together."""

from typing import NamedTuple

import numpy as np

from ocl_ops.arrays import Array, edges_of

# Larger windows pad less and mix better; smaller ones take less memory, and start sooner.
WINDOW_ROWS = 6144
WINDOW_BYTES = 192 << 20
# Where neighbours in a store share their class, a window must draw on this many places in it.
_SORTED_WINDOW_ROWS, _SORTED_SLICES = 32768, 192


class RowRefs(NamedTuple):
    """What a sampler chose: (N,) rows, and which of its copies in the epoch each is, from 0.

    Rows are counted through all of a Stream's stores, one store after another.
    """

    rows: Array
    repeats: Array


class RowGroups(NamedTuple):
    """How the samples lie in their stores, which decides what is cheap to read together.

    Attributes:
        rows, bytes: (G,) those of each row group. Only the bytes that a window holds count.
        by_class: Whether neighbours share their class.
        remote: Whether reading a group twice is too slow.
    """

    rows: Array
    bytes: Array
    by_class: bool = False
    remote: bool = False


class Windows:
    """One epoch's windows. Each is made on request, so memory does not grow with the stores.

    A row group's samples and their copies are dealt into slices of about the group's size, and the
    slices into windows, so that each window draws evenly on all of the stores.

    Args:
        counts: (N,) how often each row comes; None for once.
        batch_size: All but the last window hold a multiple of it.
        seed: None keeps the stored order.
        drop_last: Leaves out the last of the shuffled rows, so that the last window does too.
    """

    def __init__(
        self,
        groups: RowGroups,
        counts: Array | None,
        batch_size: int,
        window_bytes: int,
        seed: tuple[int, ...] | None,
        *,
        drop_last: bool = False,
    ) -> None:
        self._counts, self._seed, self._first_rows = counts, seed, edges_of(groups.rows)
        totals = groups.rows if counts is None else np.add.reduceat(counts, self._first_rows[:-1])
        by_class = groups.by_class and seed is not None
        most_rows = _SORTED_WINDOW_ROWS if by_class else WINDOW_ROWS
        row_loads = np.maximum(1 / most_rows, groups.bytes / groups.rows / window_bytes)
        windows = int(np.ceil(totals @ row_loads))

        cuts = np.clip(np.rint(totals / groups.rows), 1, windows)
        if by_class and not groups.remote:
            cuts = np.maximum(cuts, np.ceil(totals / totals.sum() * windows * _SORTED_SLICES))
        self._cuts = np.minimum(cuts, totals).astype(np.int64)
        owners = np.repeat(np.arange(len(totals)), self._cuts)
        phases = np.arange(len(owners)) - edges_of(self._cuts)[owners]
        if seed is None:
            order = np.argsort(phases, kind="stable")
        else:
            order = _dealt(len(owners), windows, np.random.default_rng([*seed, 0]))
        self._owners, self._phases = owners, phases = owners[order], phases[order]
        lengths = -((phases - totals[owners]) // self._cuts[owners])
        self._slice_edges = edges_of(lengths)
        self._whole_edges = window_edges(lengths, lengths * row_loads[owners], batch_size)
        self.edges = np.array(self._whole_edges)
        if drop_last:
            self.edges = np.unique(self.edges - self.edges % batch_size)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, number: int) -> RowRefs:
        """A window's rows, shuffled."""
        start, stop = self._whole_edges[number : number + 2]
        first = int(np.searchsorted(self._slice_edges, start, side="right")) - 1
        last = int(np.searchsorted(self._slice_edges, stop))
        refs = np.concatenate([self._slice(index) for index in range(first, last)], axis=1)
        refs = refs[:, start - self._slice_edges[first] :][:, : stop - start]
        if self._seed is not None:
            refs = refs[
                :, np.random.default_rng([*self._seed, 1, number]).permutation(stop - start)
            ]
        return RowRefs(*refs[:, : self.edges[number + 1] - start])

    def _slice(self, index: int) -> Array:
        group = self._owners[index]
        rows = np.arange(*self._first_rows[group : group + 2])
        refs = np.zeros((2, len(rows)), np.int64)
        refs[0] = rows
        if self._counts is not None:
            counts = self._counts[rows]
            refs = np.repeat(refs, counts, axis=1)
            refs[1] = np.arange(refs.shape[1]) - np.repeat(edges_of(counts)[:-1], counts)
        return refs[:, self._phases[index] :: self._cuts[group]]


def window_edges(rows: Array, loads: Array, batch_size: int) -> list[int]:
    """Row numbers, from 0 to the end, that cut consecutive groups of rows into even windows.

    Group g has rows[g] rows and fills loads[g] of a window. All but the last window hold whole
    batches.
    """
    row_ends, load_ends = edges_of(rows), np.append(0, np.cumsum(loads))
    even_loads = np.linspace(0, load_ends[-1], int(np.ceil(load_ends[-1])) + 1)[1:-1]
    inner = np.interp(even_loads, load_ends, row_ends).astype(np.int64) // batch_size * batch_size
    return sorted({0, *inner.tolist(), int(row_ends[-1])})


def _dealt(count: int, hands: int, rng: np.random.Generator) -> Array:
    """range(count) shuffled, so that each of `hands` parts has one of every `hands` neighbours."""
    hands = min(hands, count)
    rounds = -(-count // hands)
    cards = rng.permuted(np.arange(rounds * hands).reshape(rounds, hands), axis=1)
    order = rng.permuted(cards.T, axis=1).ravel()
    dealt: Array = order[order < count]
    return dealt
