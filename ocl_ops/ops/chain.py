"""Run operators on one sample, keeping track of each field's kind."""

import random
import sys
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_ops.errors import OclOpsError, OperatorError, SettingError
from ocl_ops.fields.kinds import CANONICAL, KEY, PLAIN, Kind, Kinds
from ocl_ops.fields.layout import conform
from ocl_ops.fields.runs import Runs
from ocl_ops.fields.types import Sample
from ocl_ops.ops.base import FieldOperator, Operator, as_samples, call_on_arrays


@dataclass(frozen=True)
class Chain:
    """Operators in order. `declared` holds the kinds that the user gave."""

    operators: Sequence[Callable[[Sample], Any]]
    declared: Mapping[str, Kind]
    seed: int = 0

    def __post_init__(self) -> None:
        for operator in self.operators:
            if isinstance(operator, FieldOperator):
                raise SettingError(
                    f"{operator!r} takes one field, not a sample. "
                    f"Use SimpleTransform({{field: {type(operator).__name__}()}})."
                )
            if isinstance(operator, type) or not callable(operator):
                raise SettingError(
                    f"{operator!r} is not an operator. Give a function of a sample or an "
                    "operator's instance; augmentations belong in Stream(augment=...)."
                )
            if type(operator).__module__.startswith("ocl_ops.augment"):
                raise SettingError(f"{operator!r} belongs in Stream(augment=...), not in apply.")

    def __call__(self, sample: Sample, kinds: Kinds) -> Iterator[tuple[Sample, Kinds]]:
        """The samples that come out, each as `conform` gives it."""
        kinds = _canonical_kinds(sample) | kinds | dict(self.declared)
        return self._run_from(0, sample, kinds, placeholders=())

    def _run_from(
        self, step: int, sample: Sample, kinds: Kinds, placeholders: tuple[Any, ...]
    ) -> Iterator[tuple[Sample, Kinds]]:
        if step == len(self.operators):
            yield conform(_without_placeholder_rows(sample, kinds, placeholders), kinds)
            return
        operator = self.operators[step]
        try:
            outputs, made = self._call(step, sample, kinds)
        except Exception as error:
            cause = error if isinstance(error, OclOpsError) else f"{type(error).__name__}: {error}"
            where = f"{_name_of(operator)} failed on sample {sample.get(KEY)!r}"
            failure = OperatorError(f"{where}: {cause}")
            failure.add_note(traceback.format_exc())  # Unlike the cause, a note leaves the task.
            raise failure from None

        # A renamed or duplicated field keeps its kind. Equal scalars can be one object by chance.
        inherited = {
            id(v): kinds[n] for n, v in sample.items() if n in kinds and not np.isscalar(v)
        }
        for output in _keyed(outputs, sample.get(KEY)):
            moved = {
                name: inherited[id(value)]
                for name, value in output.items()
                if id(value) in inherited and value is not sample.get(name)
            }
            stand_ins = placeholders
            if isinstance(operator, Operator) and operator.makes_placeholders:
                stand_ins += tuple(v for n, v in output.items() if sample.get(n) is None)
            # A dropped field's kind must not stick to a later field of the same name.
            remaining = {n: kind for n, kind in kinds.items() if n in output or n not in sample}
            next_kinds = _canonical_kinds(output) | remaining | moved | made
            yield from self._run_from(step + 1, output, next_kinds, stand_ins)

    def _call(self, step: int, sample: Sample, kinds: Kinds) -> tuple[list[Sample], Kinds]:
        operator = self.operators[step]
        declared: Kinds = {}
        if not isinstance(operator, Operator) or operator.runs_user_code:
            _seed_generators(f"{self.seed}/{step}/{sample.get(KEY)}")
            declared = dict(self.declared)
        if not isinstance(operator, Operator):
            return call_on_arrays(operator, sample), declared
        made = declared | operator.kinds_made(kinds)
        return as_samples(operator(sample)), made


def _canonical_kinds(sample: Sample) -> Kinds:
    return {name: CANONICAL[name] for name in sample if name in CANONICAL}


def _name_of(operator: object) -> str:
    return getattr(operator, "__name__", type(operator).__name__)


def _seed_generators(text: str) -> None:
    """Make the global generators depend on the sample alone, so that a retry changes nothing."""
    seed = zlib.crc32(text.encode())
    random.seed(text)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _keyed(outputs: list[Sample], parent: str | None) -> list[Sample]:
    """Give outputs their parent's key where they have none, and number those that share one."""
    keys = [output.get(KEY, parent) for output in outputs]
    uses = Counter(keys)
    return [
        output | {KEY: key if uses[key] == 1 else f"{key}_{index}"}
        for index, (output, key) in enumerate(zip(outputs, keys, strict=True))
    ]


def _without_placeholder_rows(
    sample: Sample, kinds: Kinds, placeholders: tuple[Any, ...]
) -> Sample:
    """A placeholder is no object: give it the rows of the real instance fields, often none."""
    if not placeholders:
        return sample
    fields = {
        name: value
        for name, value in sample.items()
        if value is not None
        and (name.startswith("instance_") or kinds.get(name, PLAIN).per_instance)
    }
    stand_ins = [name for name in fields if any(fields[name] is each for each in placeholders)]
    count = next((len(value) for name, value in fields.items() if name not in stand_ins), 0)
    sample = dict(sample)
    for name in stand_ins:
        if kinds[name].role == "masks":
            sample[name] = Runs.full((count, *sample[name].shape[1:]), 0)
            if name == "instance_mask" and count:
                sample["instance_has_mask"] = np.zeros(count, bool)
        else:  # There is no such thing as an empty box, so real objects make this an error.
            sample[name] = sample[name][:0]
    return sample
