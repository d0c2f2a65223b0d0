"""WebDataset tars as a Ray Dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from ray.data import Dataset

from ocl_ops.engine.source import read_containers
from ocl_ops.errors import SourceError
from ocl_ops.fields.kinds import Kind, parse_kinds
from ocl_ops.sources.containers.finding import (
    Paths,
    find_containers,
    in_split,
    piece_bytes,
    place_of,
)
from ocl_ops.sources.containers.streams import Container
from ocl_ops.sources.survey import survey
from ocl_ops.sources.webdataset.members import parse_suffix, refusal
from ocl_ops.sources.webdataset.shards import Piece, Shard, look_through
from ocl_ops.sources.webdataset.tar import is_tar
from ocl_ops.sources.webdataset.trial import learn_scanner

_MOST_PICTURES = 256  # Of different names, in a dataset.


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
    where = place_of(files)
    sizes = piece_bytes(files)
    shards = survey(look_through, [(file, max(sizes[file.name], 1)) for file in files], slow=True)
    if not allow_pickle:
        _refuse_pickles(files, shards)
    _refuse_dotted_names(shards, where)
    scan = learn_scanner(shards, declared, where, allow_pickle=allow_pickle)

    repairs = sum((shard.repairs for shard in shards), Counter[str]())
    count = sum(len(shard.keys) for shard in shards)
    found = scan.fitting.kinds
    return read_containers("WebDataset", _pieces(shards), scan, found, repairs, count=count)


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


def _pieces(shards: Sequence[Shard]) -> list[tuple[Piece, int]]:
    """Each piece with its bytes, told which of its keys repeat in the dataset."""
    keys = np.concatenate([shard.keys for shard in shards])
    ends = np.cumsum([len(shard.keys) for shard in shards])
    ordered = np.sort(keys)
    twice = np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]])
    pieces = []
    for shard, repeated in zip(shards, np.split(twice, ends[:-1]), strict=True):
        suffixes = map(parse_suffix, shard.examples)
        labelled = any((each.name, each.type) == ("label", "integer") for each in suffixes)
        for share in shard.shares:
            own = repeated[share.numbers.start : share.end].tobytes()
            pieces.append((replace(share.piece, labelled=labelled, repeated=own), share.size))
    return pieces
