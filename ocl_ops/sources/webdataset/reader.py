"""WebDataset tars as a Ray Dataset."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import numpy as np
from ray.data import Dataset

from ocl_ops.engine.source import read_containers
from ocl_ops.errors import BadSample, SourceError
from ocl_ops.fields.kinds import BOXES, CANONICAL, Kind, Kinds, parse_kinds
from ocl_ops.fields.runs import Runs
from ocl_ops.fields.types import Sample
from ocl_ops.ops.boxes import convert_boxes
from ocl_ops.sources.containers.finding import Paths, find_containers, in_split, piece_bytes, survey
from ocl_ops.sources.containers.fitting import Fitting, first_good
from ocl_ops.sources.containers.streams import Container
from ocl_ops.sources.webdataset.members import Decoder, kind_of_picture, parse_suffix, refusal
from ocl_ops.sources.webdataset.sample import Part, Scanner, decode_parts, read_parts
from ocl_ops.sources.webdataset.shards import Group, Piece, Shard, look_through, open_groups
from ocl_ops.sources.webdataset.tar import is_tar

Tried = tuple[str, list[Part]]

_SAMPLES_TRIED, _BYTES_TRIED = 16, 2 << 20
_MOST_PICTURES = 256  # Of different names, in a dataset.
# As OCLF's converters write them.
_OCLF_BOXES = {
    "instance_bbox": replace(BOXES, box_format="xywh"),
    "stuff_bbox": replace(BOXES, box_format="xywh"),
    "objects.bbox": replace(BOXES, box_format="yxyx", box_units="unit"),
}


def read_webdataset(
    paths: Paths,
    *,
    split: str | None = None,
    allow_pickle: bool = False,
    kinds: Mapping[str, Kind | str] | None = None,
) -> Dataset:
    """A sample for each key, with a field for each member: `image`, `label` or its own name.

    Args:
        paths: A tar, folder, glob or brace range, or a list of them. Tars may be compressed.
        split: Keep the tars that have this word in their name or folder, such as "train".
        allow_pickle: Load pickled members, which can run any code.
        kinds: As for `apply`, for fields whose kind their name and shape do not give away.
    """
    declared = parse_kinds(kinds)
    files = in_split(find_containers(paths, is_tar, "tar"), split)
    where = str(files[0]) if len(files) == 1 else str(files[0].root)
    sizes = piece_bytes(files)
    shards = survey(look_through, [(file, max(sizes[file.name], 1)) for file in files])
    if not allow_pickle:
        _refuse_pickles(files, shards)

    _refuse_dotted_names(shards, where)
    tried = first_good(_first_samples(shards), lambda read: read(), where)
    decoder = Decoder(_picture_kinds(tried) | declared, allow_pickle)
    samples = first_good(tried, lambda each: decode_parts(decoder, *each), where)
    if texts := _json_kinds(tried, samples):
        decoder = replace(decoder, kinds=texts | decoder.kinds)
        samples = first_good(tried, lambda each: decode_parts(decoder, *each), where)
    fitting = Fitting.of(samples, _box_kinds(shards, samples) | decoder.kinds, where)

    repairs = sum((shard.repairs for shard in shards), Counter[str]())
    count = sum(len(shard.keys) for shard in shards)
    scan = Scanner(decoder, fitting)
    return read_containers("WebDataset", _pieces(shards), scan, fitting.kinds, repairs, count=count)


def _refuse_pickles(files: Sequence[Container], shards: Sequence[Shard]) -> None:
    for file, shard in zip(files, shards, strict=True):
        for suffix in shard.examples:
            if parse_suffix(suffix).type in ("pickle", "torch"):
                raise refusal(f"{file}, member *.{suffix},")


def _refuse_dotted_names(shards: Sequence[Shard], where: str) -> None:
    """Where no two samples name their picture alike, the dots are part of the files' names."""
    count = sum(len(shard.keys) for shard in shards)
    suffixes = {suffix for shard in shards for suffix in shard.examples}
    pictures = [
        s for s in sorted(suffixes) if parse_suffix(s).type == "image" and not parse_suffix(s).bare
    ]
    firsts = {
        (n, shard.examples[s])
        for n, shard in enumerate(shards)
        for s in shard.examples.keys() & pictures
    }
    if len(pictures) > _MOST_PICTURES or len(pictures) >= len(firsts) > max(count / 2, 2):
        raise SourceError(
            f"{where} has members such as *.{pictures[0]}, whose names have dots before the "
            "extension. A key ends at the first dot, so rename them, or unpack the tar."
        )


def _first_samples(shards: Sequence[Shard]) -> Iterator[Callable[[], Tried]]:
    """To learn the kinds from: a few samples, and for each suffix the first that has it."""
    seen: set[str] = set()
    count = size = 0
    for shard in shards:
        wanted = {number for suffix, number in shard.examples.items() if suffix not in seen}
        seen.update(shard.examples)
        left, first_end = _SAMPLES_TRIED - count, shard.pieces[0][2]
        enough = left <= 0 or size >= _BYTES_TRIED
        spread = () if enough else range(0, first_end, -(-first_end // left) or 1)
        count += len(spread)
        for piece, _, end in shard.pieces:
            numbers = sorted(n for n in {*spread, *wanted} if piece.number + piece.first <= n < end)
            if not numbers:
                continue
            with open_groups(piece, Counter()) as (stream, groups):
                for number in numbers:
                    if number in wanted or size < _BYTES_TRIED or number in spread[:2]:
                        group = groups[number - piece.number]
                        size += sum(member.size for member in group.members.values())
                        yield partial(_tried, stream, piece.file, group)


def _tried(stream: BinaryIO, file: Container, group: Group) -> Tried:
    return group.key, list(read_parts(stream, file, group))


def _picture_kinds(tried: Sequence[Tried]) -> Kinds:
    kinds: Kinds = {}
    for name, type_, data, _ in (part for _, parts in tried for part in parts):
        if type_ == "image" and name not in kinds:
            with suppress(BadSample):
                kinds[name] = kind_of_picture(name, data)
    return kinds


def _json_kinds(tried: Sequence[Tried], samples: Sequence[Sample]) -> Kinds:
    """JSON that is not an array or a list of strings in every sample stays text in all."""
    names = {name for _, parts in tried for name, type_, _, _ in parts if type_ == "json"}
    kinds = {}
    for name in sorted(names):
        values = [each[name] for each in samples if np.size(each.get(name, []))]
        layouts = {(type(value), getattr(value, "ndim", 0)) for value in values}
        if name == "json" or len(layouts) != 1 or (str, 0) in layouts:
            kinds[name] = Kind(dtype="str")
    return kinds


def _box_kinds(shards: Sequence[Shard], samples: Sequence[Sample]) -> Kinds:
    names = {parse_suffix(suffix).name for shard in shards for suffix in shard.examples}
    kinds = {name: kind for name, kind in _OCLF_BOXES.items() if name in names.union(*samples)}
    # OCLF's name is also this package's own. Masks tell which is meant.
    gaps = np.zeros(2)
    for sample in samples:
        boxes, masks = (np.asarray(sample.get(f"instance_{n}", [])) for n in ("bbox", "mask"))
        if masks.ndim == 4 and masks.shape[-1] == 1 and boxes.shape == (len(masks), 4):
            read = np.stack([boxes, convert_boxes(boxes, "xywh", "xyxy")])
            gaps += np.abs(read - Runs.of(masks).bounds()).sum(axis=(1, 2))
    return kinds | ({"instance_bbox": CANONICAL["instance_bbox"]} if 8 * gaps[0] < gaps[1] else {})


def _pieces(shards: Sequence[Shard]) -> list[tuple[Piece, int]]:
    keys = np.concatenate([shard.keys for shard in shards])
    ends = np.cumsum([len(shard.keys) for shard in shards])
    ordered = np.sort(keys)
    twice = np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]])
    pieces = []
    for shard, repeated in zip(shards, np.split(twice, ends[:-1]), strict=True):
        suffixes = map(parse_suffix, shard.examples)
        labelled = any((each.name, each.type) == ("label", "integer") for each in suffixes)
        for piece, size, end in shard.pieces:
            own = repeated[piece.number + piece.first : end].tobytes()
            pieces.append((replace(piece, labelled=labelled, repeated=own), size))
    return pieces
