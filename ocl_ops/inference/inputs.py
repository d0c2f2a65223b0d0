"""What a source gives the actors. Read tasks load this module, so it imports no torch."""

import pyarrow as pa
from ray.data import Dataset

from ocl_ops.engine.execution import Origin
from ocl_ops.errors import FieldError, SettingError
from ocl_ops.fields.arrow import kinds_of, normalize_table
from ocl_ops.fields.kinds import KEY, Kinds


def select_inputs(table: pa.Table, carried: tuple[str, ...], known: Kinds) -> pa.Table:
    """The columns that the actors need, checked and compact."""
    if not len(table):
        return table
    for name in set(carried) - {KEY, "image_id"}:
        if name not in table.column_names and name not in known:
            raise SettingError(f"keep names {name!r}, but the source has {table.column_names}.")
    wanted = [name for name in table.column_names if name in ("image", *carried)]
    table = normalize_table(table.select(wanted), known)
    kind = kinds_of(table.schema).get("image")
    if kind is None or kind.ndim != 3 or table["image"].null_count:
        raise FieldError(
            "predict needs an (H,W,3) 'image' in every sample. Drop the samples that have none, "
            "and split videos into frames, with ocl_ops.apply."
        )
    return table


def source_extent(ds: Dataset) -> tuple[int | None, int | None]:
    """The rows and bytes that a Dataset starts from, where that is known without running it."""
    # Dataset.count and size_bytes would run every step that follows the source.
    known = [source.infer_metadata() for source in ds._logical_plan.sources()]
    rows, sizes = [each.num_rows for each in known], [each.size_bytes for each in known]
    count = Origin.of(ds).count if len(known) == 1 else None
    return count or _total(rows), _total(sizes)


def gpus_taken(ds: Dataset) -> float:
    """The GPUs that a Dataset's own steps need while it runs."""
    return sum(
        (getattr(step, "ray_remote_args", {}).get("num_gpus") or 0)
        * getattr(getattr(step, "compute", None), "min_size", 1)
        for step in ds._logical_plan.dag.post_order_iter()
    )


def _total(numbers: list[int | None]) -> int | None:
    return None if None in numbers else sum(filter(None, numbers))
