import csv
import io
import json
import subprocess

import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.spec import sweep, sweep_file
from computeai_hpc.spec.arrays import Sweep
from computeai_hpc.spec.tasks import TaskSet

TABLE = (["lr", "seed", "note"], [["1e-3", "007", "a, b"], ["0.10", "8", "é"]])
NASTY = 'it\'s "a" $(echo no) `echo no` \\ ;'


def read(tmp_path, content):
    (tmp_path / "rows").write_bytes(content if isinstance(content, bytes) else content.encode())
    return sweep_file.read(tmp_path / "rows")


@pytest.mark.parametrize(
    "text",
    [
        'lr,seed,note\n1e-3,007,"a, b"\n0.10,8,é',
        '\ufeff"lr","seed","note",\r\n1e-3,007,"a, b",\r\n0.10,8,é,\r\n,,,\r\n\r\n',
        'lr, seed, note\r1e-3, 007, "a, b"\r0.10 , 8, é\r',
        'lr,seed,note\n1e-3,007,"a, b"\n0.10,8,é'.encode("utf-16"),
        'My runs\n\nlr,seed,note\n1e-3,007,"a, b"\n0.10,8,é',
        "sep=;\nlr;seed;note\n1e-3;007;a, b\n0.10;8;é\n",
        "lr\tseed\tnote\n1e-3\t007\ta, b\n0.10\t8\té\n",
        '{"lr": 1e-3, "seed": "007", "note": "a, b"}\r\n\r\n{"note": "\\u00e9", "seed": 8, "lr": 0.10}',
        '[{"lr": 1e-3, "seed": "007", "note": "a, b"},\n {"lr": 0.10, "seed": 8, "note": "é"}]',
    ],
)
def test_files_as_they_are_saved(tmp_path, text):
    assert read(tmp_path, text) == TABLE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("lr,seed\n\n", "empty"),
        ("lr,seed\n1,2\n\n3\n", "row 4: 1 value for 2 columns"),
        ("lr\n0,001\n", "row 2: 2 values for 1 column"),
        ("prompt\nhello, world\ngood, day\nwell, then\n", "row 2: 2 values for 1 column"),
        ("lr;seed\n0,001;1\n", "row 2.*decimal comma"),
        ('lr\n"open\n1\n2\n', "line 2: a quote is not closed"),
        ("0.1,1\n0.2,2\n", "cannot be a parameter's name"),
        ('{"a": 1}\n{"b": 1}', "row 2: its keys differ"),
        ('{"a": 1}\n{a: 1}', "row 2: not a JSON object"),
        ("name\nDvořák\n".encode("cp1250"), "(?s)not UTF-8.*--encoding"),
        pytest.param("n\n" + "1\n" * 1_000_001, "limit is 1,000,000", id="huge"),
    ],
)
def test_files_that_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "rows",
    [
        [["targets"], ["q_proj|v_proj"], ["k_proj|o_proj"], ["up|down"]],
        [["Text"], *[["<|user|>hi<|assistant|>hello"]] * 3],
        [["layers"], ["64;64"], ["32;32"], ["8;8"]],
        [["name", "code"], *[["f", "def f():\n" + "\tpass\n" * 9]] * 10],
    ],
)
def test_other_delimiters_within_values_are_text(tmp_path, rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    assert read(tmp_path, text.getvalue()) == (rows[0], rows[1:])


def test_a_grid_keeps_values_as_typed():
    axes = [sweep.parse_axis(text) for text in ("size=[1,2],007", "seed=08..10,3..-1..2")]
    grid = Sweep(tasks=[], axes=axes)
    points = [list(sweep.values(grid, task, []).values()) for task in range(sweep.count(axes, 0))]
    assert points == [[size, seed] for size in ("[1,2]", "007") for seed in ("08", "09", "10", "3", "1", "-1")]


def test_placeholders_and_other_braces():
    words = ["lr={lr}", '{"a": {"b": 1}}', "${lr}", "{}", "{{lr}}", "{note}"]
    given = {"lr": "1", "note": "{lr}", "seed": "2"}
    assert sweep.unplaced(list(given), words) == ["seed"]
    assert sweep.fill_command(words, given, ["seed"]) == ["lr=1", *words[1:4], "{lr}", "{lr}", "--seed=2"]


def test_values_stay_text_in_a_shell():
    code = """printf '%s\\n' {v} "{v}" 'x{v}' """
    command = sweep.fill_command(["bash", "-c", code], {"v": NASTY, "w": NASTY}, ["w"])
    assert subprocess.check_output(command, text=True).splitlines() == [NASTY, NASTY, f"x{NASTY}", f"--w={NASTY}"]


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("-c", "printf '%s\\n' {v}"),
        ("-c -e", "printf '%s\\n' {v}"),
        ("-c --", "printf '%s\\n' {v}"),
        ("-co nounset", "printf '%s\\n' {v}"),
        ("-o nounset -ec", "printf '%s\\n' '{v}'"),
        ("-c", """printf '%s\\n' "$(printf %s {v})" """),
        ("-c", """printf '%s\\n' "$(printf %s '{v}')" """),
        ("-c", """printf '%s\\n' "`printf %s {v}`" """),
        ("-c", "# don't forget\nprintf '%s\\n' {v}"),
        ("-c", "cat <<END\n{v}\nEND"),
        ("-c", "cat >/dev/null <<'END'\nit's\nEND\nprintf '%s\\n' {v}"),
        ("-c", """eval "$(echo true)"; printf '%s\\n' {v}"""),
        ("-c", """v={v}; eval "$(echo true)"; printf '%s\\n' "$v" """),
        ("-c", "printf '%.0s%.0s%s\\n%.0s' --mode eval {v} $((1+2))"),
    ],
)
def test_a_value_is_never_run(shell, flags, code):
    argv = ["env", shell, *flags.split(), code]
    value = f"two  words *\n{NASTY}"
    assert sweep.unfit_for_any_text(argv, [], []) == set()
    assert subprocess.check_output(sweep.fill_command(argv, {"v": value}, []), text=True) == f"{value}\n"


@pytest.mark.parametrize(
    "argv",
    [
        ["bash", "-c", "eval echo {v}"],
        ["bash", "-c", "echo $(( {v} + 1 ))"],
        ["bash", "-c", "cat <<'END'\n{v}\nEND"],
        ["bash", "-c", "bash <<END\necho {v}\nEND"],
        ["bash", "-c", "echo echo {v} | sh"],
        ["bash", "-c", "bash -c 'echo {v}'"],
        ["bash", "-c", 'CMD="echo {v}"; eval "$CMD"'],
        ["bash", "-c", "n={v}; echo $((n+1))"],
        ["bash", "-c", "cat > run.sh <<END\necho {v}\nEND\nbash run.sh"],
        ["bash", "-c", "cat <<END\n$(echo '{v}')\nEND"],
        ["bash", "-c", '$SHELL -c "echo {v}"'],
        ["bash", "-c", "timeout 5 ssh node echo {v}"],
        ["flock", "lock", "-c", "echo {v}"],
        ["tcsh", "-c", "echo {v}"],
    ],
)
def test_where_a_shell_would_read_a_value_twice_it_must_be_a_plain_word(user, argv):
    refusal = user("run", "--dry-run", "--sweep", "v=1,a[$(id)]", *argv, status=2).stderr
    assert "'a[$(id)]' of {v} would not stay text" in refusal
    user("run", "--dry-run", "--sweep", "v=1,2", *argv)


def test_a_here_document_may_span_the_lines_of_a_set_up(user):
    lines = (f"--setup-once={line}" for line in ("cat > settings <<END", "prompt: {v}", "END"))
    user.run("--wait", "--sweep", "v=$(echo run)", *lines, "cat", "settings")
    assert user.log(name="job/0") == "prompt: $(echo run)\n"


def test_spaces_in_quotes_are_kept_and_a_code_page_can_be_named(user):
    user.write("rows.csv", 'prompt\n"  Dvořák "\n'.encode("cp1250"))
    user.run("--wait", "--sweep-file", "rows.csv", "--encoding", "cp1250", "printf", "[%s]", "{prompt}")
    assert user.log(name="job/0") == "[  Dvořák ]"


def test_exported_csv_has_no_formula_after_any_break(user):
    values = ["a\r=1+1", "a\n@SUM(A1)", "a;=1", "\t=1"]
    user.write("rows.jsonl", "".join(json.dumps({"v": value}) + "\n" for value in values))
    user.run("--wait", "--sweep-file", "rows.jsonl", "sh", "-c", "echo epoch 1 loss=1 # {v}")
    user.shell("sh", "-c", "computeai metrics job --csv > table.csv")
    with (user.project / "table.csv").open(newline="") as file:
        assert [row["v"] for row in csv.DictReader(file)] == ["a\r'=1+1", "a\n'@SUM(A1)", "a;'=1", "'\t'=1"]


def test_task_sets():
    tasks = TaskSet.parse("9,1-3,20-30:5,2")
    assert list(tasks) == [1, 2, 3, 9, 20, 25, 30] == [tasks[at] for at in range(7)] == list(TaskSet.parse(str(tasks)))
    assert [tasks.position(task) for task in tasks] == list(range(7))
    assert [number for number in range(40) if number in tasks] == list(tasks)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--sweep lr=1 true {lrr}", "{lrr} has no parameter"),
        ("--sweep a=1..1001 --sweep b=1..1000 true", "1,001,000 tasks"),
        ("--array 0-99999999999 true", "limit is 1,000,000"),
        ("--sweep lr=1,,2 true", "empty value"),
        ("--sweep lr=0.1..0.5 true", "only whole numbers"),
        ("--sweep a=1 --sweep a=2 true", "given twice"),
        ("--array 5-1 true", "not a list of indexes"),
        ("--sweep lr=1 sh -c true;true", "which command in the shell code"),
        ("--pack 2 true", "is for sweeps"),
        ("--after nothing true", 'no job "nothing"'),
    ],
)
def test_mistakes(user, line, message):
    assert message in user("run", *line.split(), status=2).stderr


def test_a_sweep_file_without_slurm_and_its_values_in_exported_csv(user):
    user.write("rows.csv", "lr,note\n2,=1+1\n-1,$(id)\n3,c\n")
    user.write("task.sh", 'echo "$@"; echo epoch 0 loss=$1 lr=5')
    user.run("--sweep-file", "rows.csv", "--max-parallel", 2, "task.sh", "{lr}")
    user.run("--after", "job", "true", name="next")
    user.wait("next")
    assert user.log(name="job/1").startswith("-1 --note=$(id)\n")
    rows = list(csv.reader(io.StringIO(user("metrics", "job", "--csv").stdout)))
    assert rows[0] == ["job", "state", "lr", "note", "epoch", "loss", "last_lr"]
    assert [row[2:4] for row in rows[1:]] == [["-1", "$(id)"], ["2", "'=1+1"], ["3", "c"]]
    assert user.json("metrics", "job", "--sort", "loss:max")[0]["job"] == "job/2"


def test_parameters_in_setup_lines_and_with_the_names_of_columns(user):
    user.run("--wait", "train.py", name="plain")
    options = ["--sweep", "loss=mse", "--sweep", "job=a;b", "--setup", "export J={job}"]
    user.run("--wait", *options, "sh", "-c", "echo $J {loss} epoch 1 loss=9e307; echo epoch 2 loss=-1e308")
    assert user.log().startswith("a;b mse epoch")
    first, second = user.json("metrics", "job", "plain")
    assert (first["job"], first["given_job"], first["loss"], second["last_loss"]) == ("job/0", "a;b", "mse", 0.25)
    assert "loss by epoch" in user("metrics", "job", "--plot").stdout


@pytest.mark.parametrize("texts", [["0.1", "1e-05"], ["a, b", " c ", "", "(", 'é"'], ["1..3"], ["log:1..2"]])
def test_any_values_can_be_spelt(texts):
    assert sweep.parse_axis(sweep.spell_axis("x", texts)).items == texts


@pytest.mark.parametrize("listed", ["[]", "[1]", '["a"', r'["\u0000"]'])
def test_a_wrong_list_in_json_is_refused(listed):
    with pytest.raises(InputError, match="no list of texts"):
        sweep.parse_axis(f"x=json:{listed}")
