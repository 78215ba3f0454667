import re
import tomllib

import pytest

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import Settings, bundled_profiles
from computeai_hpc.errors import InputError
from computeai_hpc.spec.job import JobSpec
from tests.guides import printed


def settings(tmp_path, admin="", user="", project="", **environ):
    for name, text in {"site.toml": admin, ".config/computeai/config.toml": user, "computeai.toml": project}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return Settings({"HOME": str(tmp_path), **environ}, (tmp_path,), tmp_path / "site.toml")


def test_each_layer_overrides_the_one_before(tmp_path):
    found = settings(
        tmp_path,
        admin='site = "nersc"\npurge_days = 7\n[defaults]\naccount = "a"\ntime = "1h"\npartition = "a"',
        user='[defaults]\ntime = "2h"\npartition = "u"',
        project='[defaults]\npartition = "p"',
    )
    assert found.defaults == JobSpec(account="a", time="2h", partition="p")
    assert (found.profile.purge_days, found.profile.gpu_constraint) == (7, "gpu")
    assert found.sources["time"].endswith("config.toml")


ADMIN = """
scratch = "/fast"
[defaults]
mem = "4G"
[policy]
locked = ["scratch", "mem", "site"]
disabled = ["in-place"]
min = {query-interval = 30}
max = {nodes = 4}
"""


def test_no_later_layer_loosens_the_admins_rules(tmp_path):
    user = (
        'scratch = "/x"\nquery_interval = 1\n[defaults]\nmem-per-cpu = "9G"\n[policy]\nlocked = []\nmax = {nodes = 99}'
    )
    found = settings(tmp_path, ADMIN, user, "[defaults]\nin-place = true", COMPUTEAI_SITE="local")
    assert (found.profile.scratch, found.profile.query_interval, found.profile.site) == ("/fast", 30, "generic")
    assert found.defaults == JobSpec(mem="4G") and found.policy.ceiling("nodes") == 4
    assert len(found.ignored) == 5
    for options in (JobSpec(mem="8G"), JobSpec(mem_per_gpu="8G"), JobSpec(in_place=True)):
        with pytest.raises(InputError, match=r"not allowed here(.|\n)*site.toml"):
            found.policy.check_options(options, found.defaults)
    assert settings(tmp_path, ADMIN, "query_interval = 90").profile.query_interval == 90


def test_bounds_hold_however_the_amount_is_said(user):
    user.configure('[policy]\nmax = {gpus = 4, total-time = "1d"}')
    assert "gpus is at most 4" in user("run", "--nodes", 2, "--gres", "gpu:4", "train.py", status=2).stderr
    assert user.json("run", "--dry-run", "--time", "12h", "train.py")["plan"]["recovery"]["total_seconds"] == 86400


def test_what_nobody_chose_keeps_to_the_bounds(tmp_path, user):
    admin = '[policy]\nlocked = ["link_over"]\nmin = {query-interval = 60}\nmax = {link-over = "1M"}'
    way_round = '[policy]\nmax = {query-interval = 1}\nmin = {link-over = "1G"}'
    for own in ("", way_round):
        found = settings(tmp_path, admin, own)
        assert (found.profile.query_interval, found.profile.link_over) == (60, "1M")
    user.configure('[policy]\nmin = {save-time = "5m", max-attempts = 200, total-time = "1d"}')
    recovery = user.json("run", "--dry-run", "--time", "1h", "train.py")["plan"]["recovery"]
    assert [recovery[key] for key in ("save_seconds", "max_attempts", "total_seconds")] == [300, 200, 86400]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match=r'config.toml, line 2: unknown key "scrach"\s+Try: scratch'):
        settings(tmp_path, user='\nscrach = "/x"')
    with pytest.raises(InputError, match="Try: nersc"):
        settings(tmp_path, COMPUTEAI_SITE="nerc")


def test_the_generic_profile_explains_every_setting():
    text = bundled_profiles()["generic"].read_text()
    uncommented = "\n".join(re.findall(r"^# ([a-z_]+ = .*|\[\w+\])$", text, re.M))
    assert tomllib.loads(uncommented).keys() == {*Profile.__struct_fields__, "defaults", "policy"}


def test_the_policy_of_the_admins_guide(tmp_path):
    found = settings(tmp_path, admin=printed("admin", "toml")[0], user='scratch = "/mine"\nquery_interval = 1')
    assert found.profile.scratch.startswith("/lustre/scratch/")
    assert (found.profile.query_interval, found.defaults) == (60, JobSpec(time="2h"))
