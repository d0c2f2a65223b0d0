"""Geometry as data: a small value that says where every pixel edge of a sample goes."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ocl_ops.arrays import Array, Size
from ocl_ops.errors import FieldError

# Most samples share one of a few sizes, and this work holds the GIL.
_remembered = lru_cache(maxsize=1024)

# The scale, shift, low and high of x -> clip(scale * x + shift, low, high).
Line = tuple[float, float, float, float]


class Span(NamedTuple):
    """Any number of crops, pads and flips along one axis, from `source` pixels to `length`.

    Edge x lands at `sign * x + offset`. Only `low:high` of the result shows the source; the rest
    is padding.
    """

    source: int
    length: int
    sign: int
    offset: int
    low: int
    high: int

    @classmethod
    def whole(cls, length: int) -> "Span":
        return cls(length, length, 1, 0, 0, length)

    @property
    def first(self) -> int:
        """The lowest source pixel that shows; `high - low` of them do."""
        return self.low - self.offset if self.sign > 0 else self.offset - self.high

    def crop(self, start: int, length: int) -> "Span":
        low = min(max(self.low - start, 0), length)
        high = min(max(self.high - start, 0), length)
        return Span(self.source, length, self.sign, self.offset - start, low, high)

    def flip(self) -> "Span":
        source, length, sign, offset, low, high = self
        return Span(source, length, -sign, length - offset, length - high, length - low)


class Filter(NamedTuple):
    """How a resize computes the image's pixels."""

    interpolation: str
    antialias: bool


class Geometry(NamedTuple):
    """Spans for each axis, with a resize between each one and the next.

    Resizes are kept apart, not multiplied out, so that a chain blurs as it would step by step.
    """

    rows: tuple[Span, ...]
    columns: tuple[Span, ...]
    filters: tuple[Filter, ...] = ()

    @staticmethod
    @_remembered
    def identity(size: Size) -> "Geometry":
        return Geometry((Span.whole(size[0]),), (Span.whole(size[1]),))

    @property
    def size(self) -> Size:
        """Height and width of the result."""
        return self.rows[-1].length, self.columns[-1].length

    def check_source(self, shape: tuple[int, ...], reduction: int = 1) -> None:
        """Refuse an (...,H,W,C) of another size, since the loops that draw it check no bounds."""
        size = -(-self.rows[0].source // reduction), -(-self.columns[0].source // reduction)
        if shape[-3:-1] != size:
            raise FieldError(
                f"A field shaped {shape} is recorded as {size}. Write the store again."
            )

    @property
    def hides_pixels(self) -> bool:
        """Whether a crop removes any part of the image."""
        return any(span.high - span.low < span.source for span in self.rows + self.columns)

    @_remembered
    def crop(self, top: int, left: int, size: Size) -> "Geometry":
        """Cut out a window. Where it reaches past the image, it pads."""
        rows = (*self.rows[:-1], self.rows[-1].crop(top, size[0]))
        columns = (*self.columns[:-1], self.columns[-1].crop(left, size[1]))
        return Geometry(rows, columns, self.filters)

    @_remembered
    def flip(self, *, vertical: bool = False) -> "Geometry":
        if vertical:
            return Geometry((*self.rows[:-1], self.rows[-1].flip()), self.columns, self.filters)
        return Geometry(self.rows, (*self.columns[:-1], self.columns[-1].flip()), self.filters)

    @_remembered
    def resize(self, size: Size, filter_: Filter) -> "Geometry":
        if size == self.size:
            return self
        rows, columns = (*self.rows, Span.whole(size[0])), (*self.columns, Span.whole(size[1]))
        return Geometry(rows, columns, (*self.filters, filter_))

    def move_boxes(self, boxes: Array) -> Array:
        """(K,4) x1,y1,x2,y2 -> (K,4) float32, clipped to the part of the image that shows."""
        return move_boxes(boxes, np.array(self.lines()))

    def lines(self) -> tuple[Line, Line]:
        """Where an x goes, and where a y does."""
        return _clipped_line(self.columns), _clipped_line(self.rows)

    def scales(self) -> tuple[float, float]:
        """What a step along x, and one along y, is multiplied by. A flip makes it negative."""
        return _clipped_line(self.columns)[0], _clipped_line(self.rows)[0]

    def move_points(self, points: Array, names: tuple[str, ...] = ()) -> Array:
        """(...,P,3) pixel numbers x and y, and visibility. A point that is cut off becomes 0."""
        scale, shift, low, high = np.array(self.lines()).T
        centres = (points[..., :2] + 0.5) * scale + shift
        moved = np.concatenate([centres - 0.5, points[..., 2:]], axis=-1).astype(np.float32)
        hidden = points[..., 2] == 0
        if self.hides_pixels:
            hidden |= ((centres < low) | (centres > high)).any(axis=-1)
        moved[hidden] = 0
        return moved.take(_mirror_images(names), -2) if names and scale.prod() < 0 else moved


def move_boxes(boxes: Array, lines: Array) -> Array:
    """(K,4) boxes along one Geometry's (2,4) `lines`, or each along its own of (K,2,4)."""
    scale, shift, low, high = (lines[..., None, :, part] for part in range(4))
    corners = np.minimum(np.maximum(boxes.reshape(-1, 2, 2) * scale + shift, low), high)
    moved: Array = np.where(scale < 0, corners[:, ::-1], corners)
    return moved.reshape(-1, 4).astype(np.float32)


@_remembered
def _mirror_images(names: tuple[str, ...]) -> list[int]:
    """For each name, the place of that with its side swapped: "left_eye", "LeftEye" or "eye_l"."""
    sides = {"left": "right", "right": "left", "l": "r", "r": "l"}
    words = [
        [w.lower() for w in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]", n)] for n in names
    ]
    swapped = [[sides.get(word, word) for word in own] for own in words]
    return [
        words.index(other) if other != words[place] and other in words else place
        for place, other in enumerate(swapped)
    ]


@_remembered
def _clipped_line(spans: tuple[Span, ...]) -> Line:
    length = spans[0].source
    scale, shift, ends = 1.0, 0.0, [0.0, float(length)]
    for span in spans:
        factor = span.sign * span.source / length
        scale, shift = scale * factor, shift * factor + span.offset
        ends = [min(max(end * factor + span.offset, span.low), span.high) for end in ends]
        length = span.length
    return scale, shift, min(ends), max(ends)
