"""Operators that run other callables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ocl_ops.fields.kinds import Kind, Kinds
from ocl_ops.fields.layout import COMPACT
from ocl_ops.fields.types import Sample
from ocl_ops.ops.base import FieldOperator, Operator, call_on_arrays


@dataclass
class SimpleTransform(Operator):
    """Replace each named field by the result of its own callable."""

    transforms: Mapping[str, Callable[[Any], Any]]
    batch_transform: bool = False

    def __call__(self, sample: Sample) -> Sample:
        return sample | {
            name: _transform_field(transform, sample[name])
            for name, transform in self.transforms.items()
        }

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        made = {
            name: transform.kind_made(name, kinds.get(name))
            for name, transform in self.transforms.items()
            if isinstance(transform, FieldOperator)
        }
        return {name: kind for name, kind in made.items() if kind}

    @property
    def runs_user_code(self) -> bool:
        return not all(isinstance(each, FieldOperator) for each in self.transforms.values())


def _transform_field(transform: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(transform, FieldOperator) or not isinstance(value, COMPACT):
        return transform(value)
    [result] = call_on_arrays(lambda one: {"": transform(one[""])}, {"": value})
    return result[""]
