"""From a piece of a tar to its samples. This is the part that runs in tasks."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import BinaryIO, NamedTuple

from ocl_ops.arrays import Sample
from ocl_ops.errors import BadSample, SourceError
from ocl_ops.fields.kinds import KEY
from ocl_ops.limits import check_bytes
from ocl_ops.sources.containers.schema import InferredSchema
from ocl_ops.sources.containers.streams import Container, inflate
from ocl_ops.sources.files import naming
from ocl_ops.sources.webdataset.members import Decoder, parse_suffix
from ocl_ops.sources.webdataset.shards import Group, Piece, open_groups


class Part(NamedTuple):
    """A member's bytes, with its field's name, its type, and its place for messages."""

    name: str
    type: str
    data: bytes
    where: str


def read_parts(
    stream: BinaryIO, file: Container, group: Group, known: Collection[str] = ()
) -> Iterator[Part]:
    """Where members would fill one field, the others keep their extensions: `jpg` and `png`.

    So does one that is a `known` field's name, or a mask would stand in for its missing image.
    """
    names: dict[str, str] = {}
    for text in sorted(group.members, key=lambda text: (parse_suffix(text).bare, text.lower())):
        name = parse_suffix(text).name
        names[text] = text if text in known or name in names.values() else name
    size = 0
    for text, member in group.members.items():
        suffix, where = parse_suffix(text), f"{file}, member {member.name}"
        if member.fault:
            raise BadSample(member.fault, member.link, where)
        stream.seek(member.offset)
        with naming(where):
            data = stream.read(member.size)
            data = inflate(data) if suffix.gzipped else data
            check_bytes(size := size + len(data))
        yield Part(names[text], suffix.type, data, where)


def decode_parts(decoder: Decoder, key: str, parts: Iterable[Part]) -> Sample:
    sample = {KEY: key}
    for part in parts:
        with naming(part.where):
            fields = decoder(*part)
        for name, value in fields.items():
            if value is not None:
                sample[f"{part.name}.{name}" if name in sample else name] = value
    return sample


@dataclass(frozen=True)
class Scanner:
    decoder: Decoder
    fitting: InferredSchema

    def __call__(self, piece: Piece) -> Iterator[Callable[[Counter[str]], Sample]]:
        with open_groups(piece) as (stream, groups):
            for number, group in islice(enumerate(groups, piece.number), piece.first, piece.last):
                yield partial(self._load, stream, piece, number, group)

    def _load(
        self, stream: BinaryIO, piece: Piece, number: int, group: Group, repairs: Counter[str]
    ) -> Sample:
        where = f"{piece.file}, sample {group.key}"
        parts = read_parts(stream, piece.file, group, self.decoder.kinds)
        sample = decode_parts(self.decoder, group.key, parts)
        if piece.repeated[number - piece.number - piece.first]:
            if self.fitting.picture and self.fitting.picture not in sample:
                raise SourceError(
                    f"{where} has no image, and another sample has its key, so they seem to be "
                    "one that was cut in two. Put all of a sample's members in one tar."
                )
            sample[KEY] = f"{piece.file.name}/{number:06}/{group.key}"
            repairs["key that several samples have, given its file and number"] += 1
        if piece.labelled and "label" not in sample:
            raise BadSample("missing label", "other samples in its tar have one", where)
        return self.fitting(sample, repairs, where)
