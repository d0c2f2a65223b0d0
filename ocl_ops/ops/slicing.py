"""Operators that cut a sample into several. Fields that are not listed are repeated in each.

`shuffle_buffer_size` is accepted and has no effect, since a Stream does the shuffling.
"""

import os
import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ocl_ops.arrays import Sample, as_array, as_tensor, is_tensor
from ocl_ops.errors import SettingError, whole_number
from ocl_ops.fields.clips import length_of, select
from ocl_ops.fields.kinds import KEY
from ocl_ops.ops.base import Operator, names_of


class _AlongAnAxis(Operator):
    fields: str | Sequence[str]
    dim: int

    def _length(self, sample: Sample) -> int:
        lengths = {name: length_of(sample[name], self.dim) for name in names_of(self.fields)}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"the fields must be equally long on axis {self.dim}, not {lengths}")
        return max(lengths.values())

    def _part(self, sample: Sample, number: int, index: int | slice) -> Sample:
        parts = {name: select(sample[name], index, self.dim) for name in names_of(self.fields)}
        return sample | parts | {KEY: f"{sample[KEY]}_{number}"}


@dataclass
class SampleSlices(_AlongAnAxis):
    """A sample for each of n positions along `dim`, without that axis; -1 takes them all.

    The choice depends on the key and `seed`. With `per_epoch` it also depends on $EPOCH, so that
    successive epochs go through all positions.
    """

    n_slices_per_input: int
    fields: str | Sequence[str]
    dim: int = 0
    seed: int = 39480234
    per_epoch: bool = False
    shuffle_buffer_size: int = 1000

    def __post_init__(self) -> None:
        if self.n_slices_per_input != -1:
            whole_number("n_slices_per_input", self.n_slices_per_input)

    def __getstate__(self) -> dict[str, Any]:
        # Ray's workers do not see the driver's environment, so a copy takes the epoch along.
        return vars(self) | {"_epoch": self._epoch_text()}

    def __call__(self, sample: Sample) -> list[Sample]:
        length, key = self._length(sample), str(sample[KEY])
        count = length if self.n_slices_per_input == -1 else self.n_slices_per_input
        if count > length:
            raise ValueError(f"cannot take {count} slices from {length}")
        seed = self.seed + (int(key) if key.isdecimal() else zlib.crc32(key.encode()))
        if self.per_epoch and count:
            chosen = self._this_epochs(length, count, seed)
        else:
            chosen = random.Random(seed).sample(range(length), count)
        return [self._part(sample, index, index) for index in chosen]

    def _epoch_text(self) -> str:
        return vars(self).get("_epoch") or os.environ.get("EPOCH", "")

    def _this_epochs(self, length: int, count: int, seed: int) -> list[int]:
        if not self._epoch_text().isdecimal():
            raise SettingError("per_epoch needs the epoch's number in the variable EPOCH")
        cycle, turn = divmod(int(self._epoch_text()), -(-length // count))
        order = np.random.RandomState((seed + cycle) % 2**32).permutation(length)
        return [int(order[(turn * count + step) % length]) for step in range(count)]


@dataclass
class SplitConsecutive(_AlongAnAxis):
    """A sample for each chunk of `n_consecutive` along `dim`. `drop_last` omits a short tail."""

    n_consecutive: int
    fields: str | Sequence[str]
    dim: int = 0
    shuffle_buffer_size: int = 1000
    drop_last: bool = True

    def __post_init__(self) -> None:
        whole_number("n_consecutive", self.n_consecutive)

    def __call__(self, sample: Sample) -> list[Sample]:
        step = self.n_consecutive
        starts = range(0, self._length(sample) - (step - 1 if self.drop_last else 0), step)
        return [self._part(sample, at // step, slice(at, at + step)) for at in starts]


@dataclass
class SampleConsecutive(_AlongAnAxis):
    """One of SplitConsecutive's whole chunks, drawn with Python's global generator."""

    n_consecutive: int
    fields: str | Sequence[str]
    dim: int = 0

    def __post_init__(self) -> None:
        whole_number("n_consecutive", self.n_consecutive)

    def __call__(self, sample: Sample) -> Sample:
        step, length = self.n_consecutive, self._length(sample)
        if length < step:
            raise ValueError(f"cannot take {step} consecutive entries from {length}")
        chunk = random.randrange(length // step)
        return self._part(sample, chunk, slice(chunk * step, (chunk + 1) * step))

    @property
    def is_random(self) -> bool:
        return True


@dataclass
class SpatialSlidingWindow(Operator):
    """A sample for each window of (...,H,W,C) fields, row by row, keyed "<key>_<x>_<y>".

    Sizes are (x, y), and `padding`, with zeros, is (left, top, right, bottom). A field whose last
    axis is not 1 or 3 gains one. The windows must fit the padded image exactly.
    """

    window_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    fields: str | Sequence[str]
    expected_n_windows: int | None = None

    def __call__(self, sample: Sample) -> list[Sample]:
        padded = {name: self._pad(sample[name]) for name in names_of(self.fields)}
        sizes = {name: array.shape[-3:-1] for name, array in padded.items()}
        if len(set(sizes.values())) != 1:
            raise ValueError(f"the fields must have one height and width, not {sizes} once padded")
        (height, width), (w, h) = max(sizes.values()), self.window_size
        origins = list(product(range(0, height, self.stride[1]), range(0, width, self.stride[0])))
        if origins[-1][0] + h > height or origins[-1][1] + w > width:
            raise AssertionError(
                f"the window at {origins[-1][::-1]} passes the edge of {(width, height)}, as (x, y)"
            )
        if self.expected_n_windows not in (None, len(origins)):
            raise ValueError(f"expected {self.expected_n_windows} windows, not {len(origins)}")

        windows = []
        for y, x in origins:
            window = sample | {KEY: f"{sample[KEY]}_{x - self.padding[0]}_{y - self.padding[1]}"}
            for name, array in padded.items():
                part = array[..., y : y + h, x : x + w, :]
                window[name] = as_tensor(part) if is_tensor(sample[name]) else part
            windows.append(window)
        return windows

    def _pad(self, value: Any) -> Any:
        array = as_array(value)
        array = array if array.ndim > 2 and array.shape[-1] in (1, 3) else array[..., None]
        left, top, right, bottom = self.padding
        margins = [*[(0, 0)] * (array.ndim - 3), (top, bottom), (left, right), (0, 0)]
        return np.pad(array, margins) if any(self.padding) else array
