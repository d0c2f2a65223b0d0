"""TFRecord files as a Ray Dataset."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any

from ray.data import Dataset

from ocl_ops.engine.source import read_containers
from ocl_ops.errors import SourceError
from ocl_ops.fields.kinds import Kinds
from ocl_ops.sources.containers.finding import (
    Paths,
    find_containers,
    in_split,
    piece_bytes,
    place_of,
)
from ocl_ops.sources.containers.streams import Container
from ocl_ops.sources.containers.trial import first_good, infer_schema
from ocl_ops.sources.survey import survey
from ocl_ops.sources.tfrecord.described import parse_features
from ocl_ops.sources.tfrecord.detection import IMAGE, Detection
from ocl_ops.sources.tfrecord.example import Example
from ocl_ops.sources.tfrecord.records import Span, cut, holds_records, read_records
from ocl_ops.sources.tfrecord.sample import Layout, Listed, load, scan
from ocl_ops.sources.tfrecord.tfds import FEATURES_FILE, read_features

_FILES_TRIED, _RECORDS_TRIED, _BYTES_TRIED = 4, 32, 2 << 20


def read_tfrecords(
    paths: Paths, features: Mapping[str, Any] | None = None, *, split: str | None = None
) -> Dataset:
    """Records of `tf.train.Example`, with their checksums verified.

    Args:
        paths: A file, folder, glob or brace range, or a list of them. Files may be compressed.
        features: Feature -> its dtype, (dtype, shape), or a dict of "dtype", "shape", "name",
            "kind" and "class_names". The Object Detection API's records need none, nor do those
            with TensorFlow Datasets' `features.json` beside them.
        split: Keep the files that have this word in their name or folder, such as "train".
    """
    every_split = find_containers(paths, holds_records, "TFRecord")
    files = in_split(every_split, split)
    where = place_of(files)
    tried = list(_first_records(files))
    examples = first_good((record for _, _, record in tried), Example, where)
    layout, declared = _layout(every_split, files, features, examples)
    loaders = (partial(load, layout, None, *each) for each in tried)
    samples = first_good(loaders, lambda loader: loader(Counter()), where)
    fitting = infer_schema(samples, declared, where)

    sizes = piece_bytes(files)
    large = [(file, sizes[file.name]) for file in files if sizes[file.name] < file.size]
    spans = [(Span(file), file.size) for file in files if sizes[file.name] >= file.size]
    spans += [span for pieces in survey(cut, large, slow=True) for span in pieces]
    scanner = partial(scan, layout, fitting)
    return read_containers("TFRecord", spans, scanner, fitting.kinds, _absent_shards(files))


def _first_records(files: Sequence[Container]) -> Iterator[tuple[Container, int, bytes]]:
    """A few records from a few files, to learn the layout from."""
    filled = [file for file in files if file.size]
    chosen = filled[:: ceil(len(filled) / _FILES_TRIED) or 1]
    for file in chosen:
        most_records, most_bytes = _RECORDS_TRIED / len(chosen), _BYTES_TRIED / len(chosen)
        size = 0
        for number, record in read_records(Span(file)):
            yield file, number, record
            size += len(record)
            if number + 1 >= most_records or (number > 0 and size >= most_bytes):
                break


def _layout(
    every_split: Sequence[Container],
    files: Sequence[Container],
    given: Mapping[str, Any] | None,
    examples: Sequence[Example],
) -> tuple[Layout, Kinds]:
    root = files[0].root
    folders = sorted({file.name.rpartition("/")[0] for file in files})
    described = [root / name for name in folders if (root / name).is_file(FEATURES_FILE)]
    if given is not None:
        features = parse_features(given, examples)
    elif described and len(folders) > 1:
        raise SourceError(
            f"{root} holds several datasets or versions: {', '.join(folders[:8])}. Name one."
        )
    elif described:
        features = read_features(described[0], examples)
    elif any(IMAGE in example for example in examples):
        detection = Detection.of(every_split, examples)
        return detection, detection.kinds
    else:
        raise SourceError(
            f"{files[0]} has a layout that is not known. Its features are "
            f"{examples[0].describe()}. Say what they hold with features= (--features), such as "
            '{"train/image": ["float32", [100, 100, 3]], "train/label": "int64"}.'
        )
    return Listed(features), {each.name: each.kind for each in features if each.kind}


def _absent_shards(files: Sequence[Container]) -> Counter[str]:
    numbered = (re.fullmatch(r"(.*)-\d+-of-(\d+)", file.name) for file in files)
    found = Counter((match[1], int(match[2])) for match in numbered if match)
    absent = sum(max(total - count, 0) for (_, total), count in found.items())
    return +Counter({"shard that the file names promise is absent, read without it": absent})
