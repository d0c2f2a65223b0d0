"""How large a batch may be, and the size that it is padded to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil, prod, sqrt
from typing import Any

import numpy as np

from ocl_ops.arrays import Array, Size, edges_of
from ocl_ops.augment.settings import whole_numbers
from ocl_ops.errors import SettingError, whole_number
from ocl_ops.sampling.bucketing import Batches, bucket, check_limits

_MOST_POOLS, _SMALLEST_POOL = 16, 128
_EPOCHS_TRIED, _FEW_SAMPLES, _DEVIATIONS = 12, 2500, 4


@dataclass(frozen=True)
class Padding:
    """`packed` lays all objects' masks end to end, rather than padding each sample's."""

    multiple: int = 1
    shapes: Sequence[Size] = ()
    packed: bool = False

    def __post_init__(self) -> None:
        whole_number("pad_to_multiple", self.multiple)
        given = (whole_numbers("each of shapes", shape, counts=(2,)) for shape in self.shapes)
        shapes = sorted({self.round_up((h, w)) for h, w in given}, key=lambda s: (prod(s), s))
        object.__setattr__(self, "shapes", tuple(shapes))

    def round_up(self, size: Size) -> Size:
        return size[0] + -size[0] % self.multiple, size[1] + -size[1] % self.multiple

    def canvas(self, size: Size) -> Size:
        """The height and width that an image of this size is padded to."""
        if not self.shapes:
            return self.round_up(size)
        for shape in self.shapes:
            if shape[0] >= size[0] and shape[1] >= size[1]:
                return shape
        raise SettingError(
            f"None of the shapes {list(self.shapes)} holds {size}, as (height, width). Add one "
            "that does, or resize in `augment`."
        )

    def canvases(self, extents: Array, keys: Any) -> Array:
        """`canvas` for (N,3) frames, heights and widths. An error names the sample by `keys`."""
        padded = np.maximum(extents, 1).astype(np.int64)
        sizes = padded[:, 1:]
        if self.shapes:
            holds: Any = (sizes[:, None] <= np.array(self.shapes)).all(axis=2)
            for sample in np.flatnonzero(~holds.any(axis=1))[:1]:
                try:
                    self.canvas(tuple(sizes[sample].tolist()))
                except SettingError as error:
                    raise SettingError(f"Sample {str(keys[sample])!r}: {error}") from None
            sizes[:] = np.array(self.shapes)[holds.argmax(axis=1)]
        elif self.multiple > 1:
            sizes += -sizes % self.multiple
        return padded

    def rows(self, objects: int) -> int:
        """With fixed shapes a power of two, so that the number of objects has few values too."""
        return 1 << max(objects - 1, 0).bit_length() if self.shapes else objects


@dataclass(frozen=True)
class Budget:
    """Limits on a padded batch. A sample that is over them by itself goes alone."""

    batch_size: int | None
    max_pixels: int | None = None
    max_mask_pixels: int | None = None
    padding: Padding = Padding()  # Frozen, so it can be shared.
    bucket: bool = True

    def __post_init__(self) -> None:
        check_limits(self.batch_size, self.max_pixels)
        if self.max_mask_pixels is not None:
            whole_number("max_mask_pixels", self.max_mask_pixels)

    @property
    def fills_batches(self) -> bool:
        """Whether all batches of a window but one hold `batch_size` samples, whatever they are."""
        return not (self.max_pixels or self.max_mask_pixels or len(self.padding.shapes) > 1)

    def batches(
        self,
        canvases: Array,
        planes: Array,
        rng: np.random.Generator | None,
        *,
        recurs: bool = False,
        copies: Array | None = None,
    ) -> Batches:
        """A window's batches as they are to come: shuffled by `rng`, or else the largest first.

        Args:
            canvases: (N,3) frames, heights and widths.
            planes: (N,) counts of masks.
            copies: (N,) the number of each among the window's copies of its sample, if it has any.
        """
        pools = [np.arange(len(canvases))]
        if copies is not None and rng and self.bucket and (canvases != canvases[0]).any():
            pools = self._copies_apart(canvases, copies, rng)
        if len(self.padding.shapes) > 1:  # Two shapes together might fit in none.
            pairs = product(pools, self.padding.shapes)
            pools = [pool[(canvases[pool, 1:] == shape).all(axis=1)] for pool, shape in pairs]
        limits, parts = (self.batch_size, self.max_pixels, rng), []
        for pool in filter(len, pools):
            found = bucket(canvases[pool], *limits, by_shape=self.bucket, recurs=recurs)
            parts.append((pool[found.order], found.lengths))
        order, lengths = map(np.concatenate, zip(*parts, strict=True))
        batches = Batches(order, edges_of(lengths))
        if self.max_mask_pixels:
            batches = Batches.of(
                [
                    part
                    for each in batches.split()
                    for part in self._uncrowded(each, canvases, planes)
                ]
            )
        if rng is None:
            pixels = batches.padded_pixels(canvases)
            return batches.take(np.argsort(-pixels, kind="stable")) if self.bucket else batches
        if (np.diff(batches.order) == 1).all():
            return batches  # Neighbours stay together, as a mosaic's cache of images needs.
        order = rng.permutation(len(batches.lengths))
        if self.fills_batches:  # With the short one last, the others' places are known.
            order = order[np.argsort(-batches.lengths[order], kind="stable")]
        return batches.take(order)

    def _copies_apart(
        self, canvases: Array, copies: Array, rng: np.random.Generator
    ) -> list[Array]:
        """Pools to bucket one by one, since a sample's copies would fill a batch of like shapes."""
        count, whole = len(copies), self.batch_size or 1
        usual = round(1 + 2 * copies.mean())
        pools = max(min(usual, _MOST_POOLS, count // max(_SMALLEST_POOL, 4 * whole)), 1)
        if pools == 1:
            return [np.arange(count)]
        firsts = canvases @ rng.integers(1 << 30, size=3) >> 8
        order = np.argsort((firsts + copies) % pools, kind="stable")
        return np.split(order, np.arange(1, pools) * count // pools // whole * whole)

    def _uncrowded(self, batch: Array, canvases: Array, planes: Array) -> list[Array]:
        """Cut a batch where its masks would pass their budget, with like counts together."""
        assert self.max_mask_pixels
        room = self.max_mask_pixels // canvases[batch].max(axis=0).prod()
        rest, parts = batch[np.argsort(planes[batch], kind="stable")], []
        while len(rest):
            padded = np.arange(1, len(rest) + 1) * [self.padding.rows(int(k)) for k in planes[rest]]
            needed = planes[rest].cumsum() if self.padding.packed else padded
            cut = max(int(np.count_nonzero(needed <= room)), 1)
            parts.append(rest[:cut])
            rest = rest[cut:]
        return parts


def epochs_to_try(samples: int) -> int:
    """For `steps_with_margin`: several where that is quick, and otherwise one."""
    return _EPOCHS_TRIED if samples <= _FEW_SAMPLES else 1


def steps_with_margin(epochs: Sequence[Array], windows: int) -> int:
    """A number of batches that hardly any epoch passes, from some epochs' lengths of batches."""
    counts, first = np.array(list(map(len, epochs))), np.sort(epochs[0])
    if len(epochs) > 1:
        varies = any(not np.array_equal(first, np.sort(each)) for each in epochs)
        return (
            max(int(counts.max()), ceil(float(counts.mean() + _DEVIATIONS * counts.std()))) + varies
        )
    # A sample takes 1/length of a step, and all the spread in that may be drawn anew. Bucketing
    # adds about one batch of deviation to each window.
    variance = (first * (1 / first - len(first) / first.sum()) ** 2).sum() + windows
    return len(first) + ceil(_DEVIATIONS * sqrt(2 * variance))
