"""Run-length masks, and the few primitives that all mask algebra is built from."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ocl_ops.fields.kinds import IGNORE
from ocl_ops.fields.run_kernels import bound_runs, cut_runs, fill_runs, find_run_starts
from ocl_ops.fields.tensors import as_array
from ocl_ops.fields.types import Array


@dataclass(frozen=True, slots=True, eq=False)
class Runs:
    """An (...,H,W,1) array, equal to `np.repeat(values, lengths).reshape(shape)`.

    A plane is one (H,W,1) part. No run is empty or crosses from one plane to the next, but
    neighbouring runs may hold the same value.

    Attributes:
        lengths: (N,) uint32.
        values: (N,), of the array's dtype.
    """

    shape: tuple[int, ...]
    lengths: Array
    values: Array

    @classmethod
    def of(cls, mask: Any) -> "Runs":
        """Encode an (...,H,W,1) array or tensor. Runs pass through."""
        if isinstance(mask, Runs):
            return mask
        array = np.ascontiguousarray(as_array(mask))
        if array.ndim < 3 or array.shape[-1] != 1:
            raise ValueError(f"expected a mask shaped (...,H,W,1), not {array.shape}")
        planes = array.reshape(prod(array.shape[:-3]), prod(array.shape[-3:]))
        starts = find_run_starts(as_bits(planes))
        lengths = np.diff(starts, append=array.size).astype(np.uint32)
        return cls(array.shape, lengths, array.reshape(-1)[starts])

    @classmethod
    def full(cls, shape: tuple[int, ...], value: Any, dtype: Any = np.uint8) -> "Runs":
        """Planes that hold one value throughout."""
        count = prod(shape[:-3])
        lengths = np.full(count, prod(shape[-3:]), np.uint32)
        return cls(shape, lengths, np.full(count, value, dtype))

    @classmethod
    def from_spans(
        cls, shape: tuple[int, ...], starts: Array, lengths: Array, values: Array
    ) -> "Runs":
        """Zeros, but for these runs: flat starts in any order, not overlapping."""
        planes = np.arange(prod(shape[:-3]) + 1) * prod(shape[-3:])
        edges = _sorted_union(planes, starts, starts + lengths)
        filled = np.zeros(len(edges) - 1, values.dtype)
        filled[np.searchsorted(edges, starts)] = values
        return cls(shape, np.diff(edges).astype(np.uint32), filled)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.lengths.nbytes + self.values.nbytes

    @property
    def area(self) -> int:
        """Pixels in one plane."""
        return self.shape[-3] * self.shape[-2]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.zeros(self.shape, self.dtype)
        bits = as_bits(self.values)
        kept = np.flatnonzero(bits)
        fill_runs(as_bits(array.reshape(-1)), self.starts()[kept], self.lengths[kept], bits[kept])
        return array.astype(dtype or self.dtype, copy=False)

    def like(self, given: object) -> "Runs | Array":
        """This mask in the form that an operator was given: runs for runs, otherwise an array."""
        return self if isinstance(given, Runs) else np.asarray(self)

    def starts(self) -> Array:
        """(N,) int64: each run's first position in the flattened array."""
        starts: Array = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        return starts

    def planes(self) -> Array:
        """(N,) int64: each run's plane, counting over all leading axes."""
        return self.starts() // self.area

    def relabel(self, values: Array) -> "Runs":
        """The same runs with other (N,) values."""
        return Runs(self.shape, self.lengths, values)

    def reshape(self, *leading: int) -> "Runs":
        """The same planes under other leading axes."""
        return Runs((*leading, *self.shape[-3:]), self.lengths, self.values)

    def take(self, planes: Array) -> "Runs":
        """(K,) plane numbers -> (K,H,W,1). The number -1 gives a plane of zeros."""
        owners = np.append(-1, self.planes())
        lengths = np.append(np.uint32(self.area), self.lengths)
        values = np.append(np.zeros(1, self.dtype), self.values)
        firsts = np.searchsorted(owners, planes)
        counts = np.searchsorted(owners, planes, side="right") - firsts
        chosen = np.arange(counts.sum()) + np.repeat(firsts - np.cumsum(counts) + counts, counts)
        return Runs((len(planes), *self.shape[-3:]), lengths[chosen], values[chosen])

    def split(self, targets: Array, count: int) -> "Runs":
        """(...,H,W,1) -> (...,count,H,W,1). Run n moves to plane targets[n], if that is >= 0."""
        kept = np.flatnonzero(targets >= 0)
        frames, positions = np.divmod(self.starts()[kept], self.area)
        starts = (frames * count + targets[kept]) * self.area + positions
        shape = (*self.shape[:-3], count, *self.shape[-3:])
        return Runs.from_spans(shape, starts, self.lengths[kept], self.values[kept])

    def flatten(self) -> "Runs":
        """(...,K,H,W,1) -> (...,H,W,1): the largest value at each pixel, or zeros if K is 0."""
        return self._paint_largest_last(self.values)

    def largest_planes(self) -> "Runs":
        """(...,K,H,W,1) -> (...,H,W,1): the plane with the largest value, the lowest on ties."""
        count = self.shape[-4]
        return self._paint_largest_last((self.planes() % count).astype(np.min_scalar_type(count)))

    def _paint_largest_last(self, labels: Array) -> "Runs":
        values = self.values[::-1]  # So that, among equal values, the lowest plane comes last.
        order = np.argsort(values, kind="stable")
        if len(order) and values[order[0]] >= 0:  # Zeros can only win over negatives.
            order = order[np.searchsorted(values, 0, "right", order) :]
        order = len(values) - 1 - order
        planes, positions = np.divmod(self.starts()[order], self.area)
        starts = planes // max(self.shape[-4], 1) * self.area + positions
        canvas = np.zeros((*self.shape[:-4], *self.shape[-3:]), labels.dtype)
        fill_runs(as_bits(canvas.reshape(-1)), starts, self.lengths[order], as_bits(labels[order]))
        return Runs.of(canvas)

    def overlay(self, plane: "Runs") -> tuple["Runs", Array]:
        """Cut these runs wherever one other plane changes; also give its value under each."""
        lengths, own, other = cut_runs(self.lengths, plane.lengths, prod(self.shape[:-3]))
        return Runs(self.shape, lengths, self.values[own]), plane.values[other]

    def majority(self, class_map: "Runs") -> tuple[Array, "Runs"]:
        """Per plane, the class under most of its non-zero pixels: (P,), the lowest on ties.

        Classes 0 and 255 do not count, and a plane with no other gets 0. Also gives these planes
        as bool, true on the pixels that counted.
        """
        cut, under = self.overlay(class_map)
        counted = (cut.values != 0) & (under != 0) & (under != IGNORE)
        choices, choice = np.unique(under[counted], return_inverse=True)
        votes = np.zeros((prod(self.shape[:-3]), len(choices) + 1), np.int64)
        np.add.at(votes, (cut.planes()[counted], choice + 1), cut.lengths[counted].astype(np.int64))
        return np.insert(choices, 0, 0)[votes.argmax(axis=1)], cut.relabel(counted)

    def bounds(self) -> Array:
        """(...,4) int64 x1,y1,x2,y2 pixel edges around each plane's non-zero pixels; 0 if none."""
        boxes = np.zeros((*self.shape[:-3], 4), np.int64)
        bound_runs(boxes.reshape(-1, 4), self.lengths, self.values != 0, *self.shape[-3:-1])
        return boxes


def as_bits(array: Array) -> Array:
    """View as unsigned integers of the same width, so that four kernels serve every dtype."""
    return array.view(f"u{array.itemsize}")


def _sorted_union(*positions: Array) -> Array:
    merged = np.sort(np.concatenate(positions))
    distinct: Array = merged[np.diff(merged, prepend=-1) != 0]
    return distinct
