"""When GPUs count as idle, and when a job is flagged, warned and ended for them."""

import pytest

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import Settings
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning.idle_rules import plan_idle_rules
from computeai_hpc.runtime.rank.gpus import take_first
from computeai_hpc.runtime.rank.sampler import merge_looks
from computeai_hpc.runtime.supervisor.gpu_watch import GpuWatch
from computeai_hpc.runtime.supervisor.idleness import Idleness
from computeai_hpc.spec.plan import IdleRules
from computeai_hpc.storage.workspace.records import IdleGpus
from computeai_hpc.storage.workspace.samples import GpuSample, UsageSample

ENDS_IN_AN_HOUR = IdleRules(flag_seconds=600, end_seconds=3600)


class Job:
    """An attempt whose nodes send a sample each minute."""

    def __init__(self, gpus, nodes=1, rules=ENDS_IN_AN_HOUR):
        self.now = 0
        self.flags = [IdleGpus()]
        self.warnings = []
        self.idleness = Idleness(gpus, nodes)
        self.watch = GpuWatch(rules, self.idleness, self.flags.append, self.warnings.append)

    def run(self, minutes, memory=0, is_staging=False, **nodes):
        """Give each named node's GPUs these percents for a while, and return the minute at which the job is ended."""
        for minute in range(1, minutes + 1):
            self.now += 60
            for host, percents in nodes.items():
                gpus = [GpuSample(id=str(i), index=i, percent=one, memory=memory) for i, one in enumerate(percents)]
                sample = UsageSample(host=host, seconds=self.now, cpus=1, memory=1, gpus=gpus)
                self.idleness.take(host, sample, self.now, is_staging)
            if self.watch.check(self.now):
                return minute
        return None


def test_an_idle_job_is_flagged_then_warned_once_and_then_ended():
    job = Job(gpus=2)
    job.run(5, a=[90, 90])
    assert job.run(9, a=[0, 0]) is None and job.flags == [IdleGpus()] and not job.warnings
    job.run(1, a=[0, 0])
    assert job.flags[-1] == IdleGpus(count=2, of=2, since=300, ends_at=3900)
    assert job.run(100, a=[0, 0]) == 50
    assert job.warnings == ["no GPU of this job has worked for 10m. Unless one does, the job is ended in about 50m."]
    assert len(job.flags) == 2


def test_by_default_a_job_is_flagged_and_never_ended():
    job = Job(gpus=1, rules=plan_idle_rules(Profile(), {}, may_end=True))
    assert job.run(3000, a=[0]) is None and not job.warnings
    assert job.flags[-1] == IdleGpus(count=1, of=1, since=60)


@pytest.mark.parametrize(("second", "idle_seconds"), [(90, 0), (0, 120)])
def test_a_local_job_is_not_idle_while_it_may_work_on_the_second_gpu(second, idle_seconds):
    def look(percent):
        return take_first([GpuSample(id="0", index=0, percent=0), GpuSample(id="1", index=1, percent=percent)], 1)

    idleness = Idleness(gpus=1, nodes=1)
    for now in (60, 120, 180):
        gpus = merge_looks(look(second) + look(0))
        idleness.take("a", UsageSample(host="a", seconds=now, cpus=1, memory=1, gpus=gpus), now)
    assert idleness.list_idle_seconds(180) == [idle_seconds]


def test_one_idle_gpu_of_four_is_flagged_and_ends_nothing():
    job = Job(gpus=4, nodes=2)
    assert job.run(300, a=[95, 0], b=[95, 95]) is None and not job.warnings
    assert (job.flags[-1].count, job.flags[-1].of, job.flags[-1].ends_at) == (1, 4, None)
    assert job.idleness.total == (4 * 299 * 60, 299 * 60)


@pytest.mark.parametrize("other", [{"b": [0.1]}, {"b": [None]}, {"b": []}, {}])
@pytest.mark.parametrize("own", [[0], [0, 0, 0, 0]])
def test_a_node_that_works_a_little_or_is_unknown_keeps_the_job(own, other):
    job = Job(gpus=2, nodes=2)
    assert job.run(300, a=own, **other) is None and not job.warnings


def test_gpus_that_cannot_be_read_are_neither_flagged_nor_measured():
    job = Job(gpus=2)
    assert job.run(300, a=[None, None]) is None
    assert job.flags == [IdleGpus()] and job.idleness.total == (0, 0)


def test_gpus_that_the_job_did_not_ask_for_are_not_held_against_it():
    job = Job(gpus=1)
    assert job.run(300, a=[0, 0, 80, 0]) is None and job.flags == [IdleGpus()]


@pytest.mark.parametrize("sign", [{"a": [1]}, {"a": [0], "memory": 2**20}, {"a": [None]}, {"a": []}])
def test_any_work_or_doubt_clears_the_flag_and_starts_the_time_again(sign):
    job = Job(gpus=1)
    job.run(1, a=[90])
    assert job.run(59, a=[0]) is None and job.flags[-1].ends_at
    job.run(1, **sign)
    assert job.flags[-1] == IdleGpus()
    assert job.run(100, a=[0], memory=sign.get("memory", 0)) == 60 and len(job.warnings) == 2


def test_the_flag_clears_when_samples_stop_and_the_gap_counts_for_nothing():
    job = Job(gpus=1)
    job.run(1, a=[90])
    job.run(30, a=[0])
    assert job.run(120) is None and job.flags[-1] == IdleGpus()
    assert job.run(100, a=[0]) == 61
    assert job.idleness.total.idle == 90 * 60


def test_a_start_gets_twice_the_time_and_a_local_copy_gets_all_that_it_needs():
    job = Job(gpus=1)
    assert job.run(300, a=[0], is_staging=True) is None and job.flags == [IdleGpus()]
    assert job.run(300, a=[0]) == 120
    assert "in about 1h50m" in job.warnings[0]


def test_the_warning_comes_first_even_if_one_sample_outlasts_the_timeout():
    job = Job(gpus=1, rules=IdleRules(flag_seconds=5, end_seconds=10))
    job.run(1, a=[90])
    assert job.run(1, a=[0]) is None and job.warnings
    assert job.run(1, a=[0]) == 1


@pytest.mark.parametrize(
    ("settings", "may_end", "seconds"),
    [
        ({}, True, (600, None)),
        ({"gpu_idle_warning": "never"}, True, (None, None)),
        ({"gpu_idle_timeout": "10m"}, True, (300, 600)),
        ({"gpu_idle_timeout": "2h", "gpu_idle_warning": "never"}, True, (3600, 7200)),
        ({"gpu_idle_timeout": "10m"}, False, (600, None)),
    ],
)
def test_the_profile_gives_the_times(settings, may_end, seconds):
    rules = plan_idle_rules(Profile(**settings), {}, may_end)
    assert (rules.flag_seconds, rules.end_seconds) == seconds


def test_a_timeout_that_is_no_time_is_refused():
    with pytest.raises(InputError, match='gpu_idle_timeout "soon" is not a length of time'):
        plan_idle_rules(Profile(gpu_idle_timeout="soon"), {}, may_end=True)


def test_the_profile_can_turn_summaries_off():
    folder = {"project_folder": "$WORK/{project}"}
    assert plan_idle_rules(Profile(**folder), {"WORK": "/work"}, True).project_folder == "/work/{project}"
    assert plan_idle_rules(Profile(**folder, project_summaries=False), {"WORK": "/work"}, True).project_folder is None


@pytest.mark.parametrize(
    ("admin", "own", "timeout"),
    [
        ('[policy]\nmax = { gpu-idle-timeout = "2h" }', "", "2h"),
        ('[policy]\nmax = { gpu-idle-timeout = "2h" }', 'gpu_idle_timeout = "never"', "2h"),
        ('[policy]\nmax = { gpu-idle-timeout = "2h" }', 'gpu_idle_timeout = "30m"', "30m"),
        ('[policy]\nmin = { gpu-idle-timeout = "1h" }', 'gpu_idle_timeout = "30m"', "never"),
        ('gpu_idle_timeout = "1h"\n[policy]\nlocked = ["gpu-idle-timeout"]', 'gpu_idle_timeout = "never"', "1h"),
        (
            'gpu_idle_timeout = "1h"\n[policy]\nlocked = ["gpu-idle-timeout"]',
            'policy.min.gpu-idle-timeout = "9d"',
            "1h",
        ),
    ],
)
def test_the_policy_locks_and_bounds_the_timeout(tmp_path, admin, own, timeout):
    (tmp_path / "site.toml").write_text(admin)
    (tmp_path / "computeai").mkdir()
    (tmp_path / "computeai/config.toml").write_text(own)
    settings = Settings({"XDG_CONFIG_HOME": str(tmp_path)}, admin_file=tmp_path / "site.toml")
    assert settings.profile.gpu_idle_timeout == timeout
