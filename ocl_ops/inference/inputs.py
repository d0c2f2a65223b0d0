"""What a source gives the actors. Read tasks load this module, so it imports no torch."""

from dataclasses import dataclass

import pyarrow as pa

from ocl_ops.errors import FieldError, SettingError
from ocl_ops.fields.arrow import kinds_of, normalize_table
from ocl_ops.fields.kinds import KEY, Kinds


@dataclass(frozen=True)
class SelectInputs:
    """The stage. `known` holds the source's kinds, and `declared_kinds` the predictions'."""

    carried: tuple[str, ...]
    known: Kinds
    declared_kinds: Kinds

    def __call__(self, table: pa.Table) -> pa.Table:
        """The columns that the actors need, checked and compact."""
        if not len(table):
            return table
        for name in set(self.carried) - {KEY, "image_id"}:
            if name not in table.column_names and name not in self.known:
                raise SettingError(f"keep names {name!r}, but the source has {table.column_names}.")
        wanted = [name for name in table.column_names if name in ("image", *self.carried)]
        table = normalize_table(table.select(wanted), self.known)
        kind = kinds_of(table.schema).get("image")
        if kind is None or kind.ndim != 3 or table["image"].null_count:
            raise FieldError(
                "predict needs an (H,W,3) 'image' in every sample. Drop the samples that have "
                "none, and split videos into frames, with ocl_ops.apply."
            )
        return table
