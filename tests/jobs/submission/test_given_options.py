import shlex

from computeai_hpc.jobs.status import given_options
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec, options


def test_status_shows_what_was_given_and_no_secret(user):
    user.configure("[defaults]\nmax_attempts = 7")
    plain = ["--retries", "0", "--no-probe", "--keep-best", "loss", "--env", "MODE=a b", "--setup", "true"]
    secrets = {"HF_TOKEN": "hush1", "DB": "pg://me:hush2@host/db", "WANDB": "hush3" + "0a" * 17}
    hidden = [f"--env={name}={value}" for name, value in secrets.items()] + ["--setup", "export API_KEY=hush4"]
    user.run("--wait", *plain, *hidden, "true")
    user("resume", "job", "--wait", "--time", "5m")
    assert user.status()["options"] == {
        "time": "5m",
        "setup": ["true", "export API_KEY=(hidden)"],
        "env": {"MODE": "a b", "HF_TOKEN": "(hidden)", "DB": "(hidden)", "WANDB": "(hidden)"},
        "retries": 0,
        "probe": False,
        "keep-best": "loss",
    }
    text = user("status", "job").stdout
    typed = command_line.parse(shlex.split(text.partition("  options ")[2].partition("  asks for")[0]))
    assert given_options.show(typed) == user.status()["options"]
    assert "hush" not in text + user("jobs", "--json").stdout


def test_no_option_is_left_out():
    assert len(given_options.show(JobSpec(**dict.fromkeys(options(), "1")))) == len(options().keys() - {"name"})
