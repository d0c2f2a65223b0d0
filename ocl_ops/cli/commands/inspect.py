"""`ocl-ops inspect`: a store's fields, classes, sizes and report. No image is read."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocl_ops.arrays import Array
from ocl_ops.cli.script import describe_store
from ocl_ops.errors import whole_number
from ocl_ops.fields.arrow import shape_columns, shapes_in
from ocl_ops.fields.kinds import KEY, SPATIAL_ROLES, frame_axis
from ocl_ops.sampling.bucketing import group_by_shape
from ocl_ops.store.store import Store
from ocl_ops.store.verify import verify
from ocl_ops.stream.windows import WINDOW_BYTES, Piece, plan_windows

_DAMAGE_FOUND = 4
_BINS, _BAR, _MOST_LINES = 8, 30, 20


def run(args: argparse.Namespace) -> int:
    store = Store.open(args.store)
    damage = verify(store) if args.verify else []
    if damage:
        print(json.dumps({"damage": damage}) if args.json else "\n".join(damage))
        print(f"error: {len(damage)} files are damaged. Write the store again.", file=sys.stderr)
        return _DAMAGE_FOUND
    facts = describe(store, whole_number("--batch-size", args.batch_size))
    if args.json:
        print(json.dumps(facts | ({"damage": []} if args.verify else {}), indent=1))
    else:
        print(describe_store(store), *_lines(facts), sep="\n")
        if args.verify:
            print(f"\nAll {len(store.parts):,} files match their checksums.")
    return 0


def describe(store: Store, batch_size: int) -> dict[str, Any]:
    tally = _Tally(store)
    with ThreadPoolExecutor(32 if store.is_remote else 2) as pool:
        # The windows of a Stream's first epoch, so that the padding is what it would give.
        for pieces in plan_windows(store, batch_size, WINDOW_BYTES, seed=0, epoch=0):
            tally.add(pa.concat_tables(pool.map(tally.read, pieces)), batch_size)
    names = store.class_names
    return {
        "path": store.path,
        "format": store.format,
        "bytes": store.bytes,
        "samples": len(store),
        "instances": store.instances,
        "fields": {
            name: {"kind": kind.role, "dtype": kind.dtype, "axes": kind.ndim}
            | {"per_instance": kind.per_instance, "samples": store.counts[name]}
            for name, kind in store.kinds.items()
        },
        "classes": [
            {"id": id_, "name": names.get(id_), "count": tally.classes[id_] if tally.ids else None}
            for id_ in sorted({*names, *tally.classes})
        ],
        "histograms": {name: _binned(counts) for name, counts in tally.values.items() if counts},
        "padding": {
            "batch_size": batch_size,
            "share": 1 - tally.pixels / tally.sorted if tally.sorted else None,
            "share_unsorted": 1 - tally.pixels / tally.unsorted if tally.sorted else None,
        },
        "repairs": store.report["repairs"],
        "set_aside": store.report["set_aside"],
    }


class _Tally:
    def __init__(self, store: Store) -> None:
        self._store, kinds = store, store.kinds
        whole = [name for name in kinds if store.counts[name] == len(store)]
        sized = [n for n in whole if kinds[n].role in SPATIAL_ROLES and not kinds[n].detached]
        self._sizing = min(sized, key=lambda name: kinds[name].role != "image", default="")
        objects = [name for name, kind in kinds.items() if kind.per_instance]
        self._objects = max(objects, key=lambda n: (store.counts[n], -kinds[n].ndim), default="")
        self.ids = next((name for name in ("instance_category", "label") if name in kinds), "")
        shaped = (name for name in (self._sizing, self._objects, self.ids) if name)
        columns = (column for name in shaped for column in shape_columns(name, kinds[name]))
        self._columns = list(dict.fromkeys([KEY, *columns]))
        self.values: dict[str, Counter[int]] = {
            n: Counter() for n in ("height", "width", "frames", "objects")
        }
        self.classes: Counter[int] = Counter()
        self.pixels = self.sorted = self.unsorted = 0

    def read(self, piece: Piece) -> pa.Table:
        table = self._store.read_row_group(piece.file, piece.group, self._columns)
        return table[piece.start : piece.stop]

    def add(self, window: pa.Table, batch_size: int) -> None:
        if self.ids:
            ids = window[self.ids] if self.ids == "label" else pc.list_flatten(window[self.ids])
            self.classes.update(ids.drop_null().to_pylist())
        if self._objects and pa.types.is_struct((column := window[self._objects]).type):
            self.values["objects"].update(shape[0] if shape else 0 for shape in shapes_in(column))
        elif self._objects:
            self.values["objects"].update(pc.list_value_length(column).fill_null(0).to_pylist())
        if not self._sizing:
            return
        shapes = np.array(shapes_in(window[self._sizing]))
        axis = frame_axis(self._sizing, self._store.kinds[self._sizing])
        sizes = shapes[:, [-3, -2] if axis is None else [-3, -2, axis]]
        for name, lengths in zip(("height", "width", "frames"), sizes.T, strict=False):
            self.values[name].update(lengths.tolist())
        shuffled = np.random.default_rng(0).permutation(len(sizes))
        self.pixels += int(sizes.prod(axis=1).sum())
        self.sorted += _padded(sizes, group_by_shape(sizes, batch_size, None))
        self.unsorted += _padded(
            sizes, np.split(shuffled, range(batch_size, len(sizes), batch_size))
        )


def _padded(sizes: Array, batches: list[Array]) -> int:
    return sum(len(batch) * int(sizes[batch].max(axis=0).prod()) for batch in batches)


def _binned(counts: Counter[int]) -> list[dict[str, int]]:
    """Bins of one width, whose `low` and `high` both belong to them."""
    low, high = min(counts), max(counts)
    step = (high - low) // _BINS + 1
    bins = [
        {"low": at, "high": min(at + step - 1, high), "count": 0}
        for at in range(low, high + 1, step)
    ]
    for value, count in counts.items():
        bins[(value - low) // step]["count"] += count
    return bins


def _lines(facts: Mapping[str, Any]) -> Iterator[str]:
    yield "\nFields"
    width = max(map(len, facts["fields"]))
    for name, field in facts["fields"].items():
        lacking = (
            f", in {field['samples']:,} samples" if field["samples"] < facts["samples"] else ""
        )
        each = ", per object" if field["per_instance"] else ""
        layout = f"{field['kind']}, {field['dtype']}, {field['axes']}-D"
        yield f"  {name:{width}}  {layout}{each}{lacking}"
    classes = sorted(facts["classes"], key=lambda each: -(each["count"] or 0))
    rows = [(f"{each['id']} {each['name'] or ''}", each["count"]) for each in classes]
    yield from _section("Classes", _bars(rows))
    for name, bins in facts["histograms"].items():
        spans = (
            str(b["low"]) if b["low"] == b["high"] else f"{b['low']}-{b['high']}" for b in bins
        )
        rows = list(zip(spans, (each["count"] for each in bins), strict=True))
        yield from _section(f"Samples by {name}", _bars(rows))
    if (padding := facts["padding"])["share"] is not None:
        yield (
            f"\nPadding at batch {padding['batch_size']}: {padding['share']:.1%} of the pixels; in "
            f"random batches it would be {padding['share_unsorted']:.1%}."
        )
    yield from _section("Repairs", [f"{n:,} {cause}" for cause, n in facts["repairs"].items()])
    parts = ([bad["file"], bad["cause"], bad["detail"]] for bad in facts["set_aside"])
    yield from _section("Set aside", [": ".join(filter(None, each)) for each in parts])


def _bars(rows: list[tuple[str, int | None]]) -> list[str]:
    most = max((count or 0 for _, count in rows), default=0) or 1
    width = max((len(name) for name, _ in rows), default=0)
    return [
        name if count is None else f"{name:{width}} {count:>9,} {'#' * -(-count * _BAR // most)}"
        for name, count in rows
    ]


def _section(title: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield f"\n{title}"
    for line in lines[:_MOST_LINES]:
        # Names come from the dataset, and must not steer the terminal.
        yield "  " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in line.rstrip())
    if len(lines) > _MOST_LINES:
        yield f"  and {len(lines) - _MOST_LINES:,} more; --json lists them all"
