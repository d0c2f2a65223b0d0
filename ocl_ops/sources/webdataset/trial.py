"""Learn what the members hold from a few samples, on the driver."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil
from typing import BinaryIO

import numpy as np

from ocl_ops.arrays import Sample
from ocl_ops.codecs.run_length import RunLengthMask
from ocl_ops.errors import BadSample
from ocl_ops.fields.kinds import BOXES, CANONICAL, Kind, Kinds
from ocl_ops.ops.boxes import convert_boxes
from ocl_ops.sources.containers.streams import Container
from ocl_ops.sources.containers.trial import first_good, infer_schema
from ocl_ops.sources.webdataset.members import Decoder, kind_of_picture, parse_suffix
from ocl_ops.sources.webdataset.sample import Part, Scanner, decode_parts, read_parts
from ocl_ops.sources.webdataset.shards import Group, Shard, open_groups

Tried = tuple[str, list[Part]]

_SAMPLES_TRIED, _BYTES_TRIED = 16, 2 << 20
# As OCLF's converters write them.
_OCLF_BOXES = {
    "instance_bbox": replace(BOXES, box_format="xywh"),
    "stuff_bbox": replace(BOXES, box_format="xywh"),
    "objects.bbox": replace(BOXES, box_format="yxyx", box_units="unit"),
}


def learn_scanner(
    shards: Sequence[Shard], declared: Kinds, where: str, *, allow_pickle: bool
) -> Scanner:
    tried = first_good(_first_samples(shards), lambda read: read(), where)
    decoder = Decoder(_picture_kinds(tried) | declared, allow_pickle)
    samples = first_good(tried, lambda each: decode_parts(decoder, *each), where)
    if texts := _json_kinds(tried, samples):
        decoder = replace(decoder, kinds=texts | decoder.kinds)
        samples = first_good(tried, lambda each: decode_parts(decoder, *each), where)
    fitting = infer_schema(samples, _box_kinds(shards, samples) | decoder.kinds, where)
    return Scanner(decoder, fitting)


def _first_samples(shards: Sequence[Shard]) -> Iterator[Callable[[], Tried]]:
    """To learn the kinds from: a few samples, and for each suffix the first that has it."""
    seen: set[str] = set()
    count = size = 0
    for shard in shards:
        wanted = {number for suffix, number in shard.examples.items() if suffix not in seen}
        seen.update(shard.examples)
        spread = range(0)
        if count < _SAMPLES_TRIED and size < _BYTES_TRIED:
            end = shard.shares[0].end
            spread = range(0, end, ceil(end / (_SAMPLES_TRIED - count)) or 1)
        count += len(spread)
        for share in shard.shares:
            piece = share.piece
            if not (numbers := sorted(n for n in {*spread, *wanted} if n in share.numbers)):
                continue
            with open_groups(piece) as (stream, groups):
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
    names = {part.name for _, parts in tried for part in parts if part.type == "json"}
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
    if _masks_show_corners(samples):  # OCLF's name is also this package's own.
        kinds["instance_bbox"] = CANONICAL["instance_bbox"]
    return kinds


def _masks_show_corners(samples: Sequence[Sample]) -> bool:
    """Whether `instance_bbox` fits the masks far better as x1,y1,x2,y2 than as x,y,w,h."""
    as_corners = as_sizes = 0.0
    for sample in samples:
        boxes, masks = (np.asarray(sample.get(f"instance_{n}", [])) for n in ("bbox", "mask"))
        if masks.ndim == 4 and masks.shape[-1] == 1 and boxes.shape == (len(masks), 4):
            bounds = RunLengthMask.of(masks).bounds()
            as_corners += np.abs(boxes - bounds).sum()
            as_sizes += np.abs(convert_boxes(boxes, "xywh", "xyxy") - bounds).sum()
    return bool(8 * as_corners < as_sizes)
