"""Which members of a tar make up each sample, and how a large tar is shared out."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.sources.containers.streams import Container
from ocl_ops.sources.folders import is_system_file
from ocl_ops.sources.webdataset.tar import Member, is_header, read_members

# A tar is read twice, for headers and for data. Up to this size it is fetched or unpacked once.
_HELD_BYTES = 256 << 20
_MOST_SCATTERED_PIECES, _MOST_SUFFIXES = 16, 1000


class Group(NamedTuple):
    """One sample's members, by what follows the first dot of their base names."""

    key: str
    members: dict[str, Member]


@dataclass(frozen=True)
class Piece:
    """Samples `first` to `last` of those between two offsets.

    Attributes:
        number: Of the first sample between the offsets, in the whole tar.
        labelled: Whether the tar has class labels, so that a sample must have one.
        repeated: For each of its samples, whether another has the same key.
    """

    file: Container
    start: int = 0
    stop: int | None = None
    number: int = 0
    first: int = 0
    last: int | None = None
    labelled: bool = False
    repeated: bytes = b""


class Share(NamedTuple):
    """A piece, its bytes, and the number in the whole tar after that of its last sample."""

    piece: Piece
    size: int
    end: int

    @property
    def numbers(self) -> range:
        return range(self.piece.number + self.piece.first, self.end)


class Shard(NamedTuple):
    """What a tar's headers show.

    Attributes:
        keys: (N,) uint64 hashes of the samples' keys.
        examples: For each suffix, the number of the first sample that has it.
    """

    shares: list[Share]
    keys: Array
    examples: dict[str, int]
    repairs: Counter[str]


@contextmanager
def open_groups(piece: Piece) -> Iterator[tuple[BinaryIO, list[Group]]]:
    """A stream to read the members from, and all samples between the piece's offsets.

    `look_through` has counted their repairs already.
    """
    file = piece.file
    with file.open(is_header) as stream:
        whole = not piece.start and piece.stop is None and piece.last is None
        held = whole and (not stream.seekable() or file.root.is_remote) and file.size < _HELD_BYTES
        copy = _in_memory(stream) if held else None
        if copy or stream.seekable():
            source = copy or stream
            members = read_members(source, file, piece.start, piece.stop)
            yield source, group_members(members, Counter())
            return
    with file.open(is_header) as headers, file.open(is_header) as stream:
        yield stream, group_members(read_members(headers, file), Counter())


def group_members(members: Iterable[Member], repairs: Counter[str]) -> list[Group]:
    """Neighbours with one key are a sample, and join an earlier one that lacks their suffixes."""
    runs: list[Group] = []
    by_name: dict[str, Member] = {}
    for member in members:
        if target := by_name.get(member.link):
            member = member._replace(offset=target.offset, size=target.size, fault=target.fault)
        by_name[member.name] = member
        folder, slash, base = member.name.rpartition("/")
        stem, _, suffix = base.partition(".")
        if not member.fault and is_system_file(member.name):
            continue
        if not suffix or (stem.startswith("__") and stem.endswith("__")):
            repairs["member that is part of no sample, skipped"] += 1
            continue
        key = folder + slash + stem
        if not runs or runs[-1].key != key or suffix in runs[-1].members:
            runs.append(Group(key, {}))
        runs[-1].members[suffix] = member

    groups: list[Group] = []
    latest: dict[str, Group] = {}
    for run in runs:
        if run.key in latest and latest[run.key].members.keys().isdisjoint(run.members):
            latest[run.key].members.update(run.members)
            repairs["member apart from the rest of its sample, regrouped"] += len(run.members)
        else:
            groups.append(run)
            latest[run.key] = run
    return groups


def look_through(file: Container, size: int) -> Shard:
    """Read a tar's headers, and cut it into pieces of about `size` bytes."""
    repairs: Counter[str] = Counter()
    with file.open(is_header) as stream:
        groups = group_members(read_members(stream, file), repairs)
        count = min(round(file.size / size), len(groups)) if stream.seekable() else 1
    examples: dict[str, int] = {}
    for number, group in enumerate(groups):
        if len(examples) < _MOST_SUFFIXES and not examples.keys() >= group.members.keys():
            examples = dict.fromkeys(group.members, number) | examples
    hashes = b"".join(blake2b(group.key.encode(), digest_size=8).digest() for group in groups)
    whole = Share(Piece(file), file.size, len(groups))
    shares = _shares(file, groups, count) if count > 1 else [whole]
    return Shard(shares, np.frombuffer(hashes, np.uint64), examples, repairs)


def _shares(file: Container, groups: list[Group], count: int) -> list[Share]:
    members = [member for group in groups for member in group.members.values()]
    scattered = any(a.offset >= b.offset or b.link for a, b in pairwise(members))
    count = min(count, _MOST_SCATTERED_PIECES) if scattered else count
    edges = [len(groups) * index // count for index in range(count + 1)]
    if scattered:  # Each task must read all headers.
        pieces = [Piece(file, first=first, last=last) for first, last in pairwise(edges)]
    else:
        starts = [0, *(next(iter(groups[edge].members.values())).start for edge in edges[1:-1])]
        spans = zip(starts, [*starts[1:], None], edges, strict=False)
        pieces = [Piece(file, *span) for span in spans]
    size = file.size // count
    return [Share(piece, size, end) for piece, end in zip(pieces, edges[1:], strict=True)]


def _in_memory(stream: BinaryIO) -> BinaryIO | None:
    """None, with a seekable stream still usable, if it is too large."""
    copy = io.BytesIO()
    while copy.tell() <= _HELD_BYTES and (data := stream.read(4 << 20)):
        copy.write(data)
    return copy if copy.tell() <= _HELD_BYTES else None
