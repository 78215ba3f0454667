"""Make the tables that a query reads, in a database that lives in memory for that query alone."""

import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from computeai_hpc.jobs.query.rows import JobColumns, MetricColumns, TaskRows
from computeai_hpc.spec import goals

WIDE = "results"  # This table also has a column for each parameter and each metric.
COLUMNS: dict[str, Sequence[str]] = {
    "jobs": JobColumns._fields,
    "parameters": ("job", "name", "value", "source"),
    "metrics": ("job", *MetricColumns._fields),
    WIDE: ("name", "state", "sweep", "epoch", "step"),
}
MOST_COLUMNS = 1900  # SQLite allows 2,000 in a result, which may join this table with the others.


def quote(name: str) -> str:
    """Return a name as SQL spells it. A script chooses the names of its metrics, so they may be any text."""
    return '"' + name.replace('"', '""') + '"'


def mentions(statement: str, word: str) -> bool:
    return re.search(rf"\b{word}\b", statement, re.I) is not None


class Tables:
    """The tables for some jobs. They are made empty, and only what a query reads is filled in."""

    def __init__(self, tasks: list[TaskRows], has_wide_table: bool = False) -> None:
        self._tasks = tasks
        # Each of the wide table's own columns has the field of TaskRows that it comes from, and the name there.
        self._wide = _name_wide_columns(tasks) if has_wide_table else {}
        self.columns = COLUMNS | {WIDE: [*COLUMNS[WIDE], *self._wide]}

    def create(self, database: sqlite3.Connection) -> None:
        # The columns have no types, so that SQLite keeps a number as a number and a label such as 007 as text.
        for table, columns in self.columns.items():
            database.execute(f"create table {table} ({', '.join(map(quote, columns))})")

    def fill(self, database: sqlite3.Connection, statement: str) -> None:
        """Fill the tables that a statement names. SQLite's authorizer would miss those that only a join reads."""
        for table in COLUMNS:
            if mentions(statement, table):
                self._fill_table(database, table, statement)

    def _choose_wide_columns(self, statement: str) -> list[str]:
        """Return those of the wide table's own columns that a statement may read."""
        text = statement.lower()
        if "*" in text.replace("count(*)", "") or mentions(text, "natural"):
            return list(self._wide)
        return [column for column in self._wide if column.lower() in text or re.search(r"[\"'`]", column)]

    def _fill_table(self, database: sqlite3.Connection, table: str, statement: str) -> None:
        columns = list(COLUMNS[table])
        rows: Iterable[Sequence[object]]
        if table == "jobs":
            rows = (task.job for task in self._tasks)
        elif table == WIDE:
            wanted = self._choose_wide_columns(statement)
            columns += wanted
            rows = self._make_wide_rows(wanted)
        else:
            rows = ((task.job.name, *row) for task in self._tasks for row in getattr(task, table))
        slots = ", ".join("?" for _ in columns)
        database.executemany(f"insert into {table} ({', '.join(map(quote, columns))}) values ({slots})", rows)
        # Without an index, a subquery for each of many jobs would go through the whole table each time.
        key = "job, name" if "job" in COLUMNS[table] else "name"
        database.execute(f"create index {table}_by_job on {table} ({key})")

    def _make_wide_rows(self, wanted: list[str]) -> Iterator[Sequence[object]]:
        places = [self._wide[column] for column in wanted]
        for task in self._tasks:
            values: dict[str, dict[str, object]] = {
                "parameters": {row.name: row.value for row in task.parameters},
                "metrics": {row.name: row.value for row in task.metrics},
            }
            own = [values[field].get(name) for field, name in places]
            yield task.job.name, task.job.state, task.job.sweep, task.epoch, task.step, *own


def _name_wide_columns(tasks: list[TaskRows]) -> dict[str, tuple[str, str]]:
    """Return a column for each parameter and metric. Where two share a name, one gets a prefix.

    A score keeps its name, so that one script's --loss does not hide every job's loss. Otherwise the parameter keeps
    its name, since a script that logs its lr has usually been given one too.
    """
    counts = Counter(("parameters", row.name) for task in tasks for row in task.parameters)
    counts.update(("metrics", row.name) for task in tasks for row in task.metrics)
    metrics = [place for place, _ in counts.most_common() if place[0] == "metrics"]
    parameters = [place for place, _ in counts.most_common() if place[0] == "parameters"]
    metrics = metrics[: max(MOST_COLUMNS // 2, MOST_COLUMNS - len(parameters))]
    parameters = parameters[: MOST_COLUMNS - len(metrics)]
    scores = [place for place in metrics if goals.is_quality(place[1])]
    taken = set(COLUMNS[WIDE])  # SQL takes no notice of case.
    names = {}
    for place in dict.fromkeys([*scores, *parameters, *metrics]):
        field, name = place
        name = name.replace("\0", " ")
        while name.lower() in taken:
            name = f"last_{name}" if field == "metrics" else f"given_{name}"
        taken.add(name.lower())
        names[place] = name
    return {names[place]: place for place in [*parameters, *metrics]}
