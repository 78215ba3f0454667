"""What a statement may do, and what it is told when it may not."""

import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.jobs.query import sql, tables
from computeai_hpc.jobs.query.parameters import TaskParameter, read_arguments
from computeai_hpc.jobs.query.rows import JobColumns, MetricColumns, TaskRows
from computeai_hpc.jobs.query.tables import Tables
from computeai_hpc.spec.values import parse_value

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) "


def make_task(name, parameters, metrics):
    return TaskRows(
        JobColumns(name=name, id=name, state="COMPLETED"),
        [TaskParameter(key, parse_value(text), "given") for key, text in parameters.items()],
        [MetricColumns(key, value, value, value, value) for key, value in metrics.items()],
    )


TASKS = [
    make_task("a", {"lr": "1e-3", "batch": "128", "seed": "007", "loss": "ce"}, {"loss": 0.5, "val/acc": 0.9}),
    make_task("b", {"lr": "0.01", "batch": "32", "Name": "x"}, {"loss": 0.25, "lr": 0.0, 'a"; drop table jobs': 1.0}),
]


def run(statement, bindings=(), tasks=TASKS):
    sql.refuse_unless_select(statement)
    return sql.run(statement, bindings, Tables(tasks, has_wide_table=True))


@pytest.mark.parametrize(
    ("statement", "rows"),
    [
        ("select name from results where lr < 0.005", [["a"]]),
        ("select value from parameters where name = 'batch' order by value", [[32], [128]]),
        ("select seed from results where seed = '007'", [["007"]]),
        ("select loss, given_loss, lr, last_lr from results", [[0.5, "ce", 0.001, None], [0.25, None, 0.01, 0.0]]),
        ("select name, given_name from results where name = 'b'", [["b", "x"]]),
        ('select "val/acc", "a""; drop table jobs" from results', [[0.9, None], [None, 1.0]]),
        ("select count(*) from results", [[2]]),
        ("select count(*) from jobs join results using (name)", [[2]]),
        ("select count(*) from results a join results b using (lr)", [[2]]),
        ("select count(*) from jobs natural join results", [[0]]),
        ("/* a \" note */ -- it's\nSELECT count(*) from METRICS;", [[5]]),
        ("select '\"', x'00ff', cast(x'ff' as text)", [['"', "00ff", "\ufffd"]]),
        ("select sum(value) from json_each('[1,2]')", [[3]]),
    ],
)
def test_a_query(statement, rows):
    assert run(statement)[1] == rows


def test_repeated_columns_get_names_of_their_own():
    assert run("select name, name, 1 as name_2 from jobs")[0] == ["name", "name_2", "name_2_2"]


def test_a_bound_value_stays_a_value():
    assert run("select name from jobs where name = ?", ["a' or '1"])[1] == []
    assert run("select name from results where lr = :lr", {"lr": 0.01})[1] == [["b"]]


@pytest.mark.parametrize(
    "statement",
    [
        "attach '{file}' as other",
        "vacuum into '{file}'",
        "pragma writable_schema = on",
        "pragma temp_store_directory = '{folder}'",
        "create temp table t (x)",
        "drop table jobs",
        "with t as (select 1) delete from jobs",
        "with t as (select 1) insert into jobs (name) values ('c')",
        "with t as (select 1) update jobs set name = 'c'",
        "select 1; vacuum into '{file}'",
        "select load_extension('{file}')",
        "",
    ],
)
def test_nothing_but_reading_is_allowed(statement, tmp_path):
    statement = statement.format(file=tmp_path / "made", folder=tmp_path)
    with pytest.raises(InputError, match=r"can only read|one statement at a time"):
        run(statement)
    if statement:
        with pytest.raises(InputError):  # SQLite refuses it too, without the look at its first word.
            sql.run(statement, [], Tables(TASKS))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("select * from job", r'no table "job"\n  jobs: name, id, (.|\n)*Try: jobs'),
        ("select stat from jobs", r'no column "stat"(.|\n)*parameters: job, name(.|\n)*Try: state, of the table jobs'),
        ("select batch from jobs", "Try: batch, of the table results"),
        ('select "val/ac" from results', 'Try: "val/acc"'),
        ('select * from jobs where state = "FAILED"', "'FAILED' in single quotes"),
        ("select from jobs", "syntax error"),
        ("select ?", "bindings"),
        ("select '\ud800'", "cannot run"),
        ("select zeroblob(2000000)", "too big"),
        (ENDLESS + "select i from n", "over 100,000 rows"),
        (ENDLESS + "select zeroblob(500000) from n", "over 64 MB"),
        pytest.param("select " + "/*" * 2**20, "over 1 MB", id="long"),
    ],
)
def test_a_mistake_is_explained(statement, message):
    with pytest.raises(InputError, match=message):
        run(statement)


def test_an_endless_query_is_stopped(monkeypatch):
    monkeypatch.setattr(sql, "MOST_SECONDS", 0.1)
    with pytest.raises(InputError, match="which is the limit"):
        run(ENDLESS + "select count(*) from n")


def test_the_wide_table_keeps_the_commonest_names():
    many = make_task("c", {f"p{i}": "1" for i in range(3000)}, {f"m{i}": 1.0 for i in range(3000)})
    columns, rows = run("select * from results join jobs using (name)", tasks=[many, *TASKS])
    assert len(rows) == 3 and tables.MOST_COLUMNS < len(columns) <= 2000
    assert {"lr", "batch", "loss"} <= set(columns)


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("python -u train.py --lr 0.1 --wd=1e-4 --amp", {"lr": "0.1", "wd": "1e-4", "amp": "True"}),
        ("torchrun --nproc-per-node 2 train.py -b 32 data --shift -1", {"b": "32", "shift": "-1"}),
        ("python -m pkg.train --layers 64 32 --out x y", {"layers": "[64,32]", "out": "x"}),
        ("python app.py optim.lr=0.1 +seed=1 --tag a=b", {"optim.lr": "0.1", "seed": "1", "tag": "a=b"}),
        ("python train.py config.py --lr 1 --lr 2", {"lr": "2"}),
        ("sh -c true --lr 1", {}),
    ],
)
def test_the_options_in_a_command(line, found):
    assert read_arguments(line.split()) == found


@pytest.mark.parametrize("text", ["007", "nan", "inf", "1_000", "12e345", "1" * 19, " 1", "٣", "0x10", "true", ""])
def test_a_label_is_no_number(text):
    assert parse_value(text) == text
