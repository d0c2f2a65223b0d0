"""How large a batch may be, and the size that it is padded to."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from ocl_ops.arrays import Array, Size
from ocl_ops.augment.settings import whole_numbers
from ocl_ops.errors import SettingError, whole_number
from ocl_ops.sampling.bucketing import check_limits, group_by_shape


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

    def __post_init__(self) -> None:
        check_limits(self.batch_size, self.max_pixels)
        if self.max_mask_pixels is not None:
            whole_number("max_mask_pixels", self.max_mask_pixels)

    @property
    def fills_batches(self) -> bool:
        """Whether all batches of a window but one hold `batch_size` samples, whatever they are."""
        return not (self.max_pixels or self.max_mask_pixels or self.padding.shapes)

    def group(self, canvases: Array, planes: Array) -> list[Array]:
        """Batches of indices, from (N,3) frames, heights and widths, and (N,) mask planes."""
        kinds = np.zeros(len(canvases), int)
        if self.padding.shapes:  # Two shapes together might fit in none.
            kinds = np.unique(canvases[:, 1:], axis=0, return_inverse=True)[1].ravel()
        batches = []
        for kind in sorted(set(kinds.tolist())):
            members = np.flatnonzero(kinds == kind)
            found = group_by_shape(canvases[members], self.batch_size, self.max_pixels)
            batches += [members[batch] for batch in found]
        if not self.max_mask_pixels:
            return batches
        return [part for batch in batches for part in self._uncrowded(batch, canvases, planes)]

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
