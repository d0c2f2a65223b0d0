"""The loop behind nearest resizing. NumPy's indexing takes several times as long."""

from ocl_ops.arrays import Array
from ocl_ops.jit import kernel


@kernel
def gather(out: Array, planes: Array, rows: Array, columns: Array) -> None:
    """Fill (P,h,w) from (P,H,W), reading these (h,) rows and (w,) columns."""
    for plane in range(len(planes)):
        for y in range(len(rows)):
            source, target = planes[plane, rows[y]], out[plane, y]
            for x in range(len(columns)):
                target[x] = source[columns[x]]
