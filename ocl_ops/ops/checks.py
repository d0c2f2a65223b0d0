"""Operators that change nothing, but refuse what has the wrong form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_ops.arrays import Sample, as_array
from ocl_ops.errors import FieldError
from ocl_ops.ops.base import FieldOperator, Operator


@dataclass
class CheckFormat(FieldOperator):
    """Require a shape and, with `one_hot`, a single 1 among 0s along `class_dim`."""

    shape: Sequence[int]
    one_hot: bool = False
    class_dim: int = 0

    def __call__(self, value: Any) -> Any:
        _check_shape("The value", value, self.shape)
        if self.one_hot:
            array = as_array(value)
            ones = array == 1
            binary = np.count_nonzero(ones) == np.count_nonzero(array != 0)
            # With a 1 in every place, and no more 1s than places, there is exactly one in each.
            marked = ones.any(axis=self.class_dim)
            if not (binary and marked.all() and np.count_nonzero(ones) == marked.size):
                raise FieldError(f"The value is not one-hot along axis {self.class_dim}.")
        return value


@dataclass
class CheckShape(Operator):
    """Require field `key` to have this shape, in which None stands for any length."""

    key: str
    shape: Sequence[int | None]

    def __call__(self, sample: Sample) -> Sample:
        _check_shape(f"Field {self.key!r}", sample[self.key], self.shape)
        return dict(sample)


def _check_shape(subject: str, value: Any, expected: Sequence[int | None]) -> None:
    found = tuple(np.shape(value))
    pairs = zip(found, expected, strict=False)
    if len(found) != len(expected) or any(want not in (have, None) for have, want in pairs):
        raise FieldError(f"{subject} has shape {found}, but {tuple(expected)} was expected.")
