"""The probe in real PyTorch: what it sees, the option that it fills in, and what it leaves alone."""

import pytest

from tests.runtime.resuming.support import forecast, interrupt, interrupted, start
from tests.support import causes

TRAINS = """
    import argparse, torch
    parser = argparse.ArgumentParser()
    {options}
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    first = 0
    {loading}
    for epoch in range(first, 6):
        model(torch.ones(2)).backward()
        optimizer.step()
        print(f"epoch {{epoch}} loss=1.0")
        state = {{"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}}
        {saving}
        if epoch in (2, 4) and epoch == 2 * ATTEMPT:
            pause(int(os.environ.get("PAUSES", 1)))
    """


def trains(
    options='parser.add_argument("--resume")',
    loading='first = torch.load(arguments.resume)["epoch"] + 1 if arguments.resume else 0',
    saving='torch.save(state, "mnist_cnn.pt")',
):
    return TRAINS.format(options=options, loading=loading, saving=saving)


def test_the_scripts_own_option_is_filled_in_at_each_restart(user):
    start(user, trains(), "--env", "PAUSES=2")
    assert forecast(user, "from mnist_cnn.pt, by adding the script's own --resume")["warnings"] == []
    interrupt(user)
    interrupt(user, attempt=2)
    job = user.wait()
    path = user.folder("work") / "mnist_cnn.pt"
    assert [attempt["added"] for attempt in job["attempts"]] == [[], *[["--resume", str(path)]] * 2]
    assert user.log().count("loss=") == 6 and job["warnings"] == []
    assert f"added --resume {path}" in user("status", "job").stdout


def test_a_switch_is_set_and_a_renamed_save_is_followed(user):
    script = trains(
        'parser.add_argument("--resume", action="store_true")',
        'first = torch.load("net.pth")["epoch"] + 1 if arguments.resume else 0',
        'torch.save(state, "net.tmp"); os.replace("net.tmp", "net.pth")',
    )
    attempt = interrupted(user, script)["attempts"][1]
    assert (attempt["added"], attempt["origin"]) == (["--resume"], "from net.pth")


def test_a_checkpoint_older_than_the_job_is_only_its_starting_point(user):
    user.write("make.py", "import sys, torch; torch.save({'epoch': 0}, sys.argv[1])")
    user.shell("python", "make.py", user.home / "older.pt")
    job = interrupted(user, trains(), words=["--resume", user.home / "older.pt"])
    assert job["attempts"][1]["origin"] == "from mnist_cnn.pt" and user.log().count("loss=") == 5


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"saving": 'torch.save(model.state_dict(), "net.pt")'}, "not seen to hold an optimizer's state"),
        (
            {"options": 'parser.add_argument("--resume"); parser.add_argument("--resume-from")'},
            "It has --resume and --resume-from",
        ),
        ({"options": 'parser.add_argument("--pretrained", dest="resume")'}, "Add --resume-args"),
    ],
)
def test_nothing_is_filled_in_on_a_guess(user, change, fix):
    start(user, trains(**change))
    assert fix in forecast(user, "A restart would start over")["warnings"][0]
    interrupt(user)
    attempt = user.wait()["attempts"][1]
    assert (attempt["added"], attempt["origin"]) == ([], "started over")


def test_a_script_that_resumes_by_itself_wins(user):
    loading = 'first = torch.load("mnist_cnn.pt")["epoch"] + 1 if os.path.exists("mnist_cnn.pt") else 0'
    attempt = interrupted(user, trains(loading=loading))["attempts"][1]
    assert (attempt["added"], attempt["origin"]) == ([], "from mnist_cnn.pt")


def test_a_switch_is_set_although_the_script_looks_for_its_file(user):
    script = trains(
        'parser.add_argument("--resume", action="store_true")',
        'first = torch.load("net.pt")["epoch"] + 1 if os.path.exists("net.pt") and arguments.resume else 0',
        'torch.save(state, "net.pt")',
    )
    assert interrupted(user, script)["attempts"][1]["added"] == ["--resume"]


def test_a_starting_point_that_the_job_fetches_is_replaced_too(user):
    fetch = 'parser.add_argument("--resume"); os.system("echo weights > ~/base.pt")'
    loading = 'first = 0 if "base" in arguments.resume else torch.load(arguments.resume)["epoch"] + 1'
    job = interrupted(user, trains(fetch, loading), words=["--resume", user.home / "base.pt"])
    assert job["attempts"][1]["origin"] == "from mnist_cnn.pt"


@pytest.mark.parametrize(("reads_copy", "origin"), [(False, "started over"), (True, "from mnist_cnn.pt")])
def test_copying_a_checkpoint_is_not_loading_it(user, reads_copy, origin):
    loading = f'ATTEMPT > 1 and shutil.copy("mnist_cnn.pt", "copy.pt") and {reads_copy} and torch.load("copy.pt")'
    script = trains("import shutil", loading).replace('print(f"epoch {epoch} loss=1.0")', "")
    assert interrupted(user, script)["attempts"][1]["origin"] == origin


def test_a_crash_on_the_filled_option_costs_one_more_run_without_it(user):
    job = interrupted(user, trains(loading='arguments.resume and sys.exit("--resume takes a folder")'))
    assert causes(job) == ["requeued", "crashed", "completed"] and job["attempts"][2]["added"] == []
    assert "run once more without that" in job["warnings"][0]
    assert list(user.folder("job").glob("tasks/0/kept/before-attempt-3/mnist_cnn.pt"))


def test_a_crash_after_the_first_step_is_the_scripts_own(user):
    start(user, trains(saving='ATTEMPT > 1 and sys.exit(3); torch.save(state, "net.pt")'))
    interrupt(user)
    assert causes(user.wait(state="FAILED")) == ["requeued", "crashed"]


def test_what_a_file_holds_counts_for_more_than_its_name(user):
    saving = "; ".join(
        [
            'torch.save(state, f"features_{epoch}.pt")',
            'torch.save(model.state_dict(), f"model_epoch_{epoch}.pt")',
            'torch.save(torch.ones(3), f"checkpoint_{epoch}.pt")',
        ]
    )
    assert interrupted(user, trains(saving=saving))["attempts"][1]["origin"] == "from features_2.pt"


def test_safetensors_are_seen_and_protected(user):
    script = """
        import torch
        from safetensors.torch import load_file, save_file
        if ATTEMPT == 1:
            for epoch in range(2):
                save_file({"weight": torch.tensor([epoch])}, "anything.safetensors")
            os.truncate("anything.safetensors", 20)
            pause()
        print("loaded", load_file(given()[0]))
        """
    assert interrupted(user, script)["attempts"][1]["origin"] == "from anything.safetensors"
    assert "tensor([0])" in user.log()


def test_results_and_random_state_are_untouched(user):
    script = trains(
        options="import hashlib, random, numpy; random.seed(0); numpy.random.seed(0)",
        loading="",
        saving='torch.save(state, "net.pt"); torch.load("net.pt")',
    )
    script += """
    print(hashlib.sha256(open("net.pt", "rb").read()).hexdigest(), torch.rand(1), random.random(), numpy.random.rand())
    print([pickle.loads(pickle.dumps(one)) is one for one in (torch.save, torch.load, os.path.exists)])
    """
    for name in ("probe", "no-probe"):
        start(user, script, "--wait", f"--{name}", "--env", "PAUSES=0", name=name)
    assert user.log(name="probe") == user.log(name="no-probe") and "[True, True, True]" in user.log(name="probe")
    assert not list(user.folder("job", "no-probe").rglob("probe"))


def test_it_imports_no_library_and_little_else(user):
    script = "import sys; print(*sorted({'torch', 'argparse', 'json', 'typing', 'hashlib'} & set(sys.modules)))"
    user.run("--wait", "/usr/bin/python3", "-c", f"import computeai_probe; {script}")
    assert user.log() == "\n"


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ('torch.__version__ = "3.0.0"', "does not know version 3.0"),
        ("from computeai_probe import contents; contents.holds = None", "TypeError"),
    ],
)
def test_it_steps_aside_with_one_line(user, sabotage, reason):
    start(user, trains(loading=sabotage), "--wait", "--env", "PAUSES=0")
    (line,) = [line for line in user.log().splitlines() if "loss=" not in line]
    assert line.startswith("computeai: the probe leaves PyTorch alone") and reason in line
    assert (user.folder("work") / "mnist_cnn.pt").stat().st_size > 1000
