"""A script's options are recorded for queries, and a secret among them is neither stored nor shown."""

import pytest

from computeai_hpc.jobs.planning.environment import is_secret
from tests.support import all_bytes

SECRETS = {
    "HF_TOKEN": "hf-one",
    "WANDB_API_KEY": "w4ndb",
    "DB_PASSWORD": "hunter2",
    "SLACK_WEBHOOK": "hooks.example.org/T0",
    "MYSQL_PWD": "sesame",
    "GITHUB_PAT": "p4t-of-mine",
}
SCRIPT = """
    import argparse, os, sys
    parser = argparse.ArgumentParser()
    for number, name in enumerate(sys.argv[1:]):
        parser.add_argument(f"--plain{number}", default="user:" + os.environ[name])
    parser.add_argument("--read", default="a1b2c3d4" * 4)
    parser.add_argument("--folder", default=os.environ["PWD"] + "/data")
    parser.parse_known_args()
    """


@pytest.mark.parametrize("name", SECRETS)
def test_the_submit_takes_each_for_a_secret(name):
    assert is_secret(name, SECRETS[name])


def test_a_default_from_a_secret_reaches_no_file(user):
    user.write("defaults.py", SCRIPT)
    user.run("--wait", "defaults.py", *SECRETS, env=SECRETS)
    stored = all_bytes(user.home.parent)
    assert [secret for secret in (*SECRETS.values(), "a1b2c3d4" * 4) if secret.encode() in stored] == []
    assert user.json("query", "select name from parameters") == [{"name": "folder"}]


def test_a_typed_secret_is_hidden_in_every_table(user):
    user.run("--wait", "--sweep", "api_key=first-k3y", "true", "--token", "abc123def", "--db-pass", "hunter2")
    shown = "".join(user("query", f"select * from {table}", "--json").stdout for table in ("jobs", "results"))
    assert "(hidden)" in shown
    assert [secret for secret in ("first-k3y", "abc123def", "hunter2") if secret in shown] == []
