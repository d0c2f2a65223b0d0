"""Read a part under kinds other than its own: after an append, or with its classes changed."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from ocl_ops.fields.arrow import Rows, schema_of, to_table
from ocl_ops.fields.kinds import KEY, Kinds
from ocl_ops.store.classes import IdMaps, followers, map_ids
from ocl_ops.store.ipc import narrowed
from ocl_ops.store.parts import members_of


def read_as(
    kinds: Kinds,
    id_maps: IdMaps,
    columns: Sequence[str] | None,
    stored: Kinds,
    read_stored: Callable[[Sequence[str]], pa.Table],
) -> pa.Table:
    """`columns` in these `kinds`, from rows of the `stored` kinds. Absent fields are null."""
    schema = schema_of(kinds)
    wanted = members_of(schema, columns)
    # Fields whose values change are read whole, along with the ids that decide which rows stay.
    changed = {n for n in wanted if n in stored and stored[n].dtype != kinds[n].dtype}
    for name in id_maps.keys() & stored.keys():
        if affected := wanted.keys() & {name, *followers(name, stored, id_maps)}:
            changed |= {name, *affected}
    unchanged = [
        f"{name}.{member}" if member else name
        for name, members in wanted.items()
        if name in stored and name not in changed
        for member in members or [""]
    ]
    table = read_stored([*unchanged, *changed] or [KEY])
    if changed:
        own = {name: kinds[name] for name in changed}
        samples = (map_ids(sample, kinds, id_maps) for sample in Rows(table.select(list(own))))
        converted = to_table(((sample, own) for sample in samples), own)

    arrays = {}
    for name, members in wanted.items():
        if name in changed:
            arrays[name] = narrowed(converted[name].combine_chunks(), members)
        elif name in stored:
            arrays[name] = table[name]
        else:
            arrays[name] = narrowed(pa.nulls(len(table), schema.field(name).type), members)
    fields = [schema.field(name).with_type(array.type) for name, array in arrays.items()]
    return pa.Table.from_arrays(list(arrays.values()), schema=pa.schema(fields))
