"""What a client can ask about the user's jobs in SQL."""

from contextlib import nullcontext, suppress

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.rpc import remote
from computeai_hpc.jobs.query import sql
from computeai_hpc.jobs.query.rows import RowReader
from computeai_hpc.jobs.query.sql import Bindings, Cell
from computeai_hpc.jobs.query.tables import WIDE, Tables, mentions


class QueryResult(msgspec.Struct, frozen=True):
    columns: list[str]  # No two have the same name.
    rows: list[list[Cell]]
    query_error: str | None  # Slurm did not answer, so the states of unfinished jobs are those last known.

    def make_records(self) -> list[dict[str, Cell]]:
        """Return each row as a dictionary."""
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


class JobQueries:
    """Runs read-only SQL over the tables that docs/query.md describes."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def select(self, statement: str, bindings: Bindings | None = None) -> QueryResult:
        """Run one statement. `bindings` has the values of its placeholders, which are ? or :name."""
        bindings = bindings or []
        sql.refuse_unless_select(statement)
        has_wide_table = mentions(statement, WIDE)
        # A mistake is reported before a long history is read. Only the jobs tell the columns of the wide table.
        with suppress(sql.UnknownColumnError) if has_wide_table else nullcontext():
            sql.check(statement, bindings, Tables([]))
        reader = RowReader(self._site, with_metrics=has_wide_table or mentions(statement, "metrics"))
        tables = Tables(reader.read_all(), has_wide_table)
        self._site.remember_facts()
        columns, rows = sql.run(statement, bindings, tables)
        return QueryResult(columns, rows, reader.query_error)

    @remote()
    def tables(self) -> dict[str, list[str]]:
        """Return each table's columns, as they must be typed."""
        tables = Tables(RowReader(self._site, with_metrics=True).read_all(), has_wide_table=True)
        return {table: list(map(sql.spell, columns)) for table, columns in tables.columns.items()}
