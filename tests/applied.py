"""`ocl_ops.apply` for a Reader, without Ray."""

from functools import partial

from ocl_ops import Reader
from ocl_ops.fields.arrow import Rows, kinds_of, to_tables
from ocl_ops.fields.kinds import parse_kinds
from ocl_ops.ops.chain import Chain


class Applied(Reader):
    def __init__(self, reader, operators, kinds=None):
        self.reader, self.declared = reader, parse_kinds(kinds)
        self.chain = Chain([operators] if callable(operators) else operators, self.declared)

    def tasks(self):
        return [partial(self._run, task) for task in self.reader.tasks()]

    def _run(self, task, report):
        for table in task(report):
            kinds = kinds_of(table.schema)
            yield from to_tables(each for row in Rows(table) for each in self.chain(row, kinds))


def with_recipe(reader, recipe):
    return Applied(reader, recipe.operators, recipe.kinds)
