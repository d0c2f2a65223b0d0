"""What built-in operators promise, and how other callables get the same treatment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from ocl_ops.arrays import Sample, is_tensor
from ocl_ops.fields import Boxes
from ocl_ops.fields.kinds import DETACHED, Kind, Kinds
from ocl_ops.fields.validation import COMPACT

_MUTABLE = (np.ndarray, list, dict, set, bytearray)


class Operator(ABC):
    """A function of a sample that takes arrays and compact fields alike, and changes neither."""

    # Its new fields only stand in for absent ones, and describe no object.
    makes_placeholders = False

    @abstractmethod
    def __call__(self, sample: Sample) -> Sample | list[Sample] | None: ...

    def in_chain(self, sample: Sample, kinds: Kinds) -> Sample | list[Sample] | None:
        """What `apply` calls. It may keep compact what a direct call must decode."""
        return self(sample)

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        """The kinds of the fields that it writes. Raises FieldError if `kinds` do not suit it."""
        return {}

    @property
    def runs_user_code(self) -> bool:
        """Whether it may make fields whose kind only the user knows."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether it may draw from the global generators."""
        return self.runs_user_code


class FieldOperator(ABC):
    """A function of one field, array or compact. `SimpleTransform` lifts it to samples."""

    is_random = False

    @abstractmethod
    def __call__(self, value: Any) -> Any: ...

    def kind_made(self, name: str, kind: Kind | None) -> Kind | None:
        """The result's kind, if known. Raises FieldError if field `name` does not suit it."""
        return kind


def with_other_first_axis(kind: Kind | None) -> Kind | None:
    """The kind of a field whose first axis was added or removed, and so counts no objects."""
    if isinstance(kind, Boxes):
        return DETACHED
    return kind and replace(kind, per_instance=False)


def names_of(given: str | Iterable[str]) -> tuple[str, ...]:
    """One field name or several."""
    return (given,) if isinstance(given, str) else tuple(given)


def steps_of(transform: Any) -> list[Any]:
    """The callables inside a torchvision Compose, so that each can take its own fast path."""
    if type(transform).__name__ == "Compose" and hasattr(transform, "transforms"):
        return [step for inner in transform.transforms for step in steps_of(inner)]
    return [transform]


def as_samples(result: Any) -> list[Sample]:
    """What an operator returned, as a list of samples."""
    if type(result) is dict:
        return [dict(result)]
    outputs = [] if result is None else [result] if isinstance(result, Mapping) else result
    if isinstance(outputs, Iterable) and not isinstance(outputs, str | np.ndarray):
        outputs = list(outputs)
        if all(isinstance(output, Mapping) for output in outputs):
            return [dict(output) for output in outputs]
    raise TypeError(
        f"it returned {type(result).__name__}, not a sample dict, a list of them or None. "
        "Wrap a function of one field in SimpleTransform"
    )


def call_on_arrays(function: Callable[[Sample], Any], sample: Sample) -> list[Sample]:
    """Call a function that knows only NumPy arrays, on copies that it may write to.

    A field that comes back with the same values, under any name, is the original object again.
    That is how JPEG bytes and kinds get through a user's function.
    """
    before = {
        name: np.asarray(value) if isinstance(value, COMPACT) else value
        for name, value in sample.items()
        if isinstance(value, (*COMPACT, *_MUTABLE)) or is_tensor(value)
    }
    given = sample | {name: private_copy(value) for name, value in before.items()}
    origins = {id(given[name]): name for name in before}
    outputs = as_samples(function(dict(given)))
    for output in outputs:
        for name, value in output.items():
            origin = origins.get(id(value), name)
            if origin in before and _unchanged(value, before[origin]):
                output[name] = sample[origin]
    return outputs


def private_copy(value: Any) -> Any:
    """A field for a user's code, which may write to it without changing any other sample's."""
    if isinstance(value, (*COMPACT, np.ndarray)):
        return np.array(value)
    if is_tensor(value):
        return value.clone()
    return deepcopy(value) if isinstance(value, _MUTABLE) else value


def _unchanged(value: Any, original: Any) -> bool:
    if type(value) is not type(original):
        return False
    if isinstance(value, list):
        return all(isinstance(item, str) for item in (*value, *original)) and value == original
    if not hasattr(value, "dtype") or value.dtype != original.dtype:
        return False
    return bool(value.equal(original) if is_tensor(value) else np.array_equal(value, original))
