"""From a span of a file to its samples. This is the part that runs in tasks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ocl_ops.arrays import Sample
from ocl_ops.fields.kinds import KEY
from ocl_ops.sources.containers.schema import InferredSchema
from ocl_ops.sources.containers.streams import Container
from ocl_ops.sources.files import naming
from ocl_ops.sources.tfrecord.example import Example
from ocl_ops.sources.tfrecord.features import Feature
from ocl_ops.sources.tfrecord.records import Span, read_records

# From a record, the repairs to count in, and the record's place for messages.
Layout = Callable[[Example, Counter[str], str], Sample]


@dataclass(frozen=True)
class Listed:
    """The layout of records whose features are each a field."""

    features: Sequence[Feature]

    def __call__(self, example: Example, repairs: Counter[str], where: str) -> Sample:
        sample: Sample = {}
        for feature in self.features:
            sample |= feature.read(example, repairs, where)
        return sample


def scan(
    layout: Layout, fitting: InferredSchema, span: Span
) -> Iterator[Callable[[Counter[str]], Sample]]:
    for number, record in read_records(span):
        yield partial(load, layout, fitting, span.file, number, record)


def load(
    layout: Layout,
    fitting: InferredSchema | None,
    file: Container,
    number: int,
    record: bytes,
    repairs: Counter[str],
) -> Sample:
    where = f"{file}, record {number}"
    with naming(where):
        fields = layout(Example(record), repairs, where)
    sample = {KEY: f"{file.name}/{number:06}"} | {n: v for n, v in fields.items() if v is not None}
    return fitting(sample, repairs, where) if fitting else sample
