import json

import pytest
from msgspec.structs import replace

from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.openpai import files
from computeai_hpc.spec.toml import read_job_file

V1 = """{
  "jobName": "pets", // not http://a.comment
  "image": "example/trainer", "gpuType": "a100", "retryCount": -1, "virtualCluster": "vision", "shmMB": 64,
  "dataDir": "$PAI_DEFAULT_FS_URI/pets", /* nor this */
  "taskRoles": [{"name": "w", "taskNumber": 2, "cpuNumber": 3, "memoryMB": 100, "gpuNumber": 1,
    "portList": [{"label": "rpc", "beginAt": 80, "portNumber": 2}], "command": "curl http://é // x"}]
}"""
V2 = """
protocolVersion: 2
name: pets
parameters: {rate: 1.10, flag: no}
secrets: {token: hidden}
prerequisites:
  - {type: dockerimage, name: base, uri: example/trainer}
  - {type: data, name: photos, uri: [first, second]}
taskRoles:
  w: &w
    instances: 2
    dockerImage: base
    data: photos
    completion: {minSucceededInstances: 1, minFailedInstances: -1}
    resourcePerInstance: {cpu: 1, memoryMB: 512, gpu: 0}
    commands: ["train <% $parameters.rate %> <%$parameters.flag%> <% $data.uri[1] %>"]
  v: {<<: *w, commands: ["echo <% $secrets.token %>"], extraContainerOptions: {shmMB: 1}}
deployments: [{name: prod, taskRoles: {w: {preCommands: [before], postCommands: [after]}}}]
defaults: {deployment: prod}
"""


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return files.read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_versions_as_they_are_saved(tmp_path, encoding):
    spec, notes, _ = read(tmp_path / "a.json", V1.replace("\n", "\r\n").encode(encoding))
    (role,) = spec.roles
    assert (role.ranks, role.cpus, role.gpu_type, role.shell, role.ports["rpc"]) == (
        2,
        3,
        "a100",
        "curl http://é // x",
        2,
    )
    assert (spec.partition, spec.retries, spec.env) == ("vision", 999, {"PAI_DATA_DIR": "hdfs:///pets"})
    assert all(any(field in note for note in notes) for field in ("shmMB", "beginAt"))
    spec, notes, _ = read(tmp_path / "a.yaml", V2.replace("\n", "\r\n").encode(encoding))
    first, second = spec.roles
    assert (first.shell, first.min_succeeded, first.min_failed) == ("set -e\nbefore\ntrain 1.10 no second\nafter", 1, 0)
    assert "hidden" not in second.shell and any("taskRoles.v.extraContainerOptions" in note for note in notes)


@pytest.mark.parametrize(("name", "text"), [("a.json", V1), ("a.yaml", V2)])
def test_save_converts(user, name, text):
    user("run", "--save", "job.toml", user.write(name, text.encode()))
    spec = files.read(user.project / name).spec
    assert read_job_file(user.project / "job.toml") == replace(spec, roles=[replace(r, fields={}) for r in spec.roles])
    assert "exists" in user("run", "--save", "job.toml", name, status=2).stderr


def test_all_problems_come_at_once(user):
    roles = [
        {"name": "a", "memoryMB": 99, "command": " "},
        {"name": "a", "taskNumber": 0, "cpuNumber": "many", "gpuNumber": -1},
    ]
    said = user("run", user.write("a.json", json.dumps({"jobName": "a", "taskRoles": roles})), status=2).stderr
    paths = ("image", "[0].memoryMB", "[0].command", "[1].name", "[1].taskNumber", "[1].cpuNumber", "[1].gpuNumber")
    assert all(f"{path}: " in said for path in paths)
    said = user(
        "run",
        user.write(
            "a.yaml", V2.replace("base\n    data", "bass\n    data").replace("$parameters.rate", "$parameters.x")
        ),
        status=2,
    ).stderr
    assert "taskRoles.w.dockerImage: no prerequisite" in said and "taskRoles.w.commands: $parameters.x" in said
    said = user(
        "run", user.write("a.toml", 'end-after = "x"\n[[roles]]\nname = "a"\ncpu = 0\nmem = "1M"'), status=2
    ).stderr
    assert all(f"{path}: " in said for path in ("end-after", "roles[0].cpu", "roles[0].mem", "roles[0].command"))
    assert "dataDir: hdfs:///pets is not mapped" in user("run", "--dry-run", user.write("b.json", V1), status=2).stderr


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.json", V1[:-9], "line"),
        ("a.json", "[" * 100_000, "JSON"),
        ("a.json", '{"jobName": "a", "jobName": "b"}', "twice"),
        ("a.json", '{"lr": 1}', "not an OpenPAI"),
        ("a.yaml", "taskRoles:\n  a: 1\n  a: 2", "twice"),
        ("a.yaml", "a: b\n\tc: d", "line 2"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "cannot be read"),
        ("a.yaml", "a: " + "[" * 100_000, "nests past"),
        ("a.yaml", "a: &a [*a]", "expands past"),
        (
            "a.yaml",
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)),
            "expands past",
        ),
    ],
    ids=lambda value: value[:12],
)
def test_broken_files(tmp_path, name, text, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path / name, text)


@pytest.mark.parametrize(
    ("rule", "codes", "state"),
    [
        ("min-failed = 2", "0 1 0", "COMPLETED"),
        ("min-failed = 2", "1 1 x", "FAILED"),
        ("min-succeeded = 2", "0 x 0", "COMPLETED"),
        ("min-succeeded = 3\nmin-failed = 0", "1 x x", "FAILED"),
        ("min-failed = 0", "1 1 1", "FAILED"),
    ],
)
def test_completion_rules(user, rule, codes, state):
    shell = f"set -- {codes}; shift $RANK; test $1 = x && sleep 600; exit $1"
    user.run(user.write("job.toml", f"[[roles]]\nname = 'a'\nranks = 3\nshell = '{shell}'\n{rule}"))
    user.wait(state=state)
    assert len(user.status()["attempts"]) == 1


def test_a_plain_job_can_end_after_some_ranks(user):
    assert (
        user.run("--wait", "-n", 3, "--end-after", 1, "sh", "-c", "test $RANK = 2 || sleep 600")["state"] == "COMPLETED"
    )


def test_a_name_keeps_its_letters(tmp_path):
    assert read(tmp_path / "a.json", V1.replace('"pets"', '"cafe\u0301 猫 ✅"')).spec.name == "café-猫"


def test_too_few_successes_are_a_failure(user):
    role = "[[roles]]\nname = 'a'\nranks = 3\nmin-failed = 0\nshell = 'exit $RANK'"
    user.run("--end-after", 2, user.write("job.toml", role))
    user.wait(state="FAILED")


def test_each_role_has_its_own_launcher_and_is_shown(user):
    user.write("t.py", "import sys; assert sys.argv[1] == '--local_rank' + '=0', sys.argv")
    user.write("job.toml", "[[roles]]\nname = 'a'\nshell = 'true'\n[[roles]]\nname = 'b'\ncommand = 'deepspeed t.py'")
    assert "t.py" in user.run("--dry-run", "job.toml")["plan"]["roles"][1]["command"]
    assert "COMPUTEAI_RESUME_CHECKPOINT" in user("run", "--resume-args", "-r {checkpoint}", "job.toml", status=2).stderr
    user.run("job.toml")
    user.wait()


def test_an_image_without_a_name_is_a_problem_of_the_file(tmp_path):
    text = V2.replace("name: base, ", "").replace("    dockerImage: base\n", "")
    with pytest.raises(InputError, match=r"prerequisites\[0\].name: it is missing"):
        read(tmp_path / "a.yaml", text)


def test_only_an_openpai_job_repeats_its_submit(tmp_path):
    spec = read(tmp_path / "a.json", V1.replace('"retryCount": -1', '"retryCount": 2')).spec
    assert spec.submit_retries == 2
    assert JobSpec(retries=2).submit_retries == 0
