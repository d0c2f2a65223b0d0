"""What people check before they train: a store's classes, sizes and empty images, as plain data."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ocl_ops.arrays import Array
from ocl_ops.fields.kinds import KEY
from ocl_ops.sampling.bucketing import group_by_shape
from ocl_ops.sampling.windows import WINDOW_ROWS
from ocl_ops.store.labels import count_objects, read_sizes
from ocl_ops.store.store import Store

_BINS = 8


def summarize(store: Store, batch_size: int) -> dict[str, Any]:
    """No image is read. `batch_size` is for the padding that a Stream would give."""
    sizes = {name: np.asarray(each.drop_null()) for name, each in read_sizes(store).items()}
    histograms, empty = {name: _even_bins(values) for name, values in sizes.items()}, None
    if any(kind.per_instance for kind in store.kinds.values()):
        objects = count_objects(store)
        histograms["objects"] = _even_bins(objects)
        empty = store.at(np.flatnonzero(objects == 0)).read_columns([KEY])[KEY].to_pylist()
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
        "classes": _classes(store),
        "histograms": {name: bins for name, bins in histograms.items() if bins},
        "box_sizes": _box_sizes(store),
        "without_objects": empty,
        "padding": {"batch_size": batch_size} | _padding(list(sizes.values()), batch_size),
        "repairs": store.report["repairs"],
        "set_aside": store.report["set_aside"],
    }


def _classes(store: Store) -> list[dict[str, Any]]:
    """Each class with its number of objects or labels, and of samples that have one."""
    field = next((n for n in ("instance_category", "label", "labels") if n in store.kinds), None)
    counts, samples, names = Counter[int](), Counter[int](), store.class_names
    if field is None or store.kinds[field].ndim > 1 or "int" not in store.kinds[field].dtype:
        return [{"id": i, "name": n, "count": None, "samples": None} for i, n in names.items()]
    for part in store.by_part():
        for ids in part.read_columns([field])[0].drop_null().to_pylist():
            counts.update(own := ids if isinstance(ids, list) else [ids])
            samples.update(set(own))
    return [
        {"id": id_, "name": names.get(id_), "count": counts[id_], "samples": samples[id_]}
        for id_ in sorted({*names, *counts})
    ]


def _box_sizes(store: Store) -> list[dict[str, int]]:
    """Boxes by the side of a square of their area, in bins that double."""
    counts = Counter[int]()
    for part in store.by_part() if "instance_bbox" in store.kinds else ():
        column = part.read_columns(["instance_bbox"])[0]
        boxes = np.asarray(pc.list_flatten(column, recursive=True), float).reshape(-1, 2, 2)
        sides = np.sqrt(np.abs(np.diff(boxes, axis=1).prod(axis=2))).ravel()
        counts.update(np.frexp(np.floor(sides))[1].tolist())
    return [
        {"low": 2**bits // 2, "high": 2**bits - 1, "count": counts[bits]}
        for bits in range(min(counts, default=0), max(counts, default=-1) + 1)
    ]


def _even_bins(values: Array) -> list[dict[str, int]]:
    """Bins of one width, whose `low` and `high` both belong to them."""
    if not len(values):
        return []
    low, high = int(values.min()), int(values.max())
    step = (high - low) // _BINS + 1
    return [
        {"low": low + n * step, "high": min(low + (n + 1) * step - 1, high), "count": count}
        for n, count in enumerate(np.bincount((values - low) // step).tolist())
    ]


def _padding(axes: list[Array], batch_size: int) -> dict[str, float | None]:
    if not axes or not len(axes[0]):
        return {"share": None, "share_unsorted": None}
    sizes = np.random.default_rng(0).permutation(np.column_stack(axes).astype(np.int64))
    step, bucketed = max(WINDOW_ROWS // batch_size, 1) * batch_size, 0
    for start in range(0, len(sizes), step):
        window = sizes[start : start + step]
        batches = group_by_shape(window, batch_size, None)
        bucketed += sum(len(batch) * int(window[batch].max(axis=0).prod()) for batch in batches)
    starts = np.arange(0, len(sizes), batch_size)
    unsorted = np.maximum.reduceat(sizes, starts).prod(axis=1) @ np.diff(starts, append=len(sizes))
    pixels = int(sizes.prod(axis=1).sum())
    return {"share": 1 - pixels / bucketed, "share_unsorted": 1 - pixels / int(unsorted)}
