"""`ocl-ops prepare`: a reader, a recipe's operators and `write`."""

import argparse
import time
from typing import Any

import ocl_ops
from ocl_ops.cli.script import describe_store
from ocl_ops.errors import SettingError, whole_number
from ocl_ops.io.folder import Folder
from ocl_ops.report import check_max_bad
from ocl_ops.sources.recognition import recognise
from ocl_ops.store.manifest import MANIFEST

# Format -> its reader, and the options that it takes.
_READERS = {
    "voc": ("read_voc", ("split",)),
    "coco": ("read_coco", ("split", "images")),
    "images": ("read_images", ("split", "labels", "label_maps", "flow")),
    "tfrecord": ("read_tfrecords", ("split", "features")),
    "webdataset": ("read_webdataset", ("split", "allow_pickle")),
    "video": ("read_videos", ("split", "labels", "clip_length", "stride", "resolution")),
    "store": ("read", ()),
}


def run(args: argparse.Namespace) -> None:
    started = time.perf_counter()
    check_max_bad(args.max_bad)
    side = None if args.resize is None else whole_number("--resize", args.resize)
    recipe = args.recipe and ocl_ops.recipes.get(args.recipe)
    source = Folder.at(args.source, reading=True)  # It prints without an address's keys.
    format_ = args.format or _find_format(source, args)
    reader, options = _reader_for(format_, args)
    ds = getattr(ocl_ops, reader)(args.source, **options)
    if recipe:
        ds = recipe.apply(ds)
    if side:
        ds = ocl_ops.resize(ds, side)
    store = ocl_ops.write(
        ds,
        args.store,
        format=args.store_format,
        overwrite=args.overwrite,
        max_bad=args.max_bad,
        made_by="ocl-ops prepare",
    )
    print(f"Read {source} as {format_} in {time.perf_counter() - started:.1f} s.")
    print(describe_store(store))
    print(f"Its fields are {', '.join(store.kinds)}.")


def _find_format(source: Folder, args: argparse.Namespace) -> str:
    if args.label_maps or args.flow:
        return "images"
    return "store" if not source.is_file() and source.is_file(MANIFEST) else recognise(source)


def _reader_for(format_: str, args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    reader, own = _READERS[format_]
    names = {name for _, names in _READERS.values() for name in names}
    given = {name: value for name in sorted(names) if (value := getattr(args, name)) is not None}
    if foreign := given.keys() - set(own):
        flag = "--" + min(foreign).replace("_", "-")
        raise SettingError(f"{flag} does not apply to the format {format_!r}. Leave it out.")
    if "labels" in given:
        given["labels"] = _parse_labels(given["labels"])
    return reader, given


def _parse_labels(text: str) -> list[str] | str | None:
    """Names from "a,b,c", and None from "none". "folders" and patterns stay as they are."""
    is_pattern = any(sign in text for sign in "([{\\")
    if "," in text and not is_pattern:
        return [name.strip() for name in text.split(",")]
    return None if text == "none" else text
