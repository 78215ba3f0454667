"""Code written for submitit, with one line changed."""

import json
import textwrap

import pytest

from tests.support import CHECKOUT, causes, until

WAYS = {
    "ours": "computeai_hpc.Executor('logs/%j')",
    "auto": "submitit.AutoExecutor('logs/%j', cluster='computeai', slurm_max_num_timeout=3)",
    "original": "submitit.AutoExecutor('logs/%j', cluster='slurm')",
}
COUNTER = """
class Counter(submitit.helpers.Checkpointable):
    saves = 0

    def __call__(self):
        while not self.saves:
            print("waiting")
            time.sleep(1)
        return self.saves, submitit.JobEnvironment().job_id

    def checkpoint(self):
        self.saves += 1
        return super().checkpoint()
"""


def program(user, code, way="ours"):
    head = f"import json, os, pickle, sys, time, computeai_hpc, submitit\nexecutor = {WAYS[way]}\n"
    user.write("main.py", (head + textwrap.dedent(code)).encode())
    return [f"{user.lab.tool}/bin/python", "main.py"]


def output(user, code, way="ours"):
    return json.loads(user.shell(*program(user, code, way)).stdout)


@pytest.mark.parametrize("way", WAYS)
def test_the_same_program_gives_the_same_answers(alice, way):
    code = """
        def where():
            env = submitit.JobEnvironment()
            print("out"); print("err", file=sys.stderr)
            dist = submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
            return [env.global_rank, env.local_rank, env.node, env.num_tasks, dist.world_size, env.job_id,
                    os.environ["SLURM_JOB_PARTITION"], os.environ["SET_UP"], os.getcwd()]

        executor.update_parameters(name="job", timeout_min=5, mem_gb=1, slurm_constraint="")
        executor.update_parameters(slurm_partition="spot", slurm_array_parallelism=2)
        executor.update_parameters(slurm_setup=["export SET_UP=yes"], slurm_additional_parameters={"comment": "a"})
        mapped = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
        with executor.batch():
            batched = [executor.submit(divmod, 7, n) for n in (2, 0)]
        sleeper = executor.submit(time.sleep, 999)
        executor.update_parameters(nodes=2, tasks_per_node=2, gpus_per_node=2)
        wide = executor.submit(where)
        sleeper.cancel()
        print(json.dumps([
            sorted(job.result() for job in submitit.helpers.as_completed(mapped, poll_frequency=0.2)),
            batched[0].result(),
            [type(error := batched[1].exception()).__name__, "ZeroDivisionError" in str(error)],
            [type(sleeper.exception()).__name__, sleeper.state.split()[0]],
            [result[:5] + [result[5] == wide.job_id] + result[6:] for result in wide.results()],
            ["out" in wide.stdout().split(), "err" in wide.stdout().split(), "err" in wide.task(3).stderr().split()],
            mapped[1].submission().args,
        ]))
        """
    ranks = [[rank, rank % 2, rank // 2, 4, 4, True, "spot", "yes", str(alice.project)] for rank in range(4)]
    assert output(alice, code, way) == [
        [4, 9, 16], [3, 1], ["FailedJobError", True], ["UncompletedJobError", "CANCELLED"],
        ranks, [True, False, True], [3, 2],
    ]  # fmt: skip
    assert [job["name"] for job in alice.json("jobs")] == (
        [] if way == "original" else ["job-4", "job-3", "job-2", "job"]
    )


@pytest.mark.parametrize(("partition", "refused"), [("gpu", False), ("spot", False), ("cancel", True)])
def test_checkpoint_is_called_at_preemption_and_the_submitter_need_not_stay(alice, lab, partition, refused):
    submit = f"""
executor.update_parameters(name="job", partition="{partition}", nodelist="n1", tasks_per_node=2)
pickle.dump(job := executor.submit(Counter()), open("job.pkl", "wb"))
print(json.dumps(job.job_id))
"""
    job_id = output(alice, COUNTER + submit)
    for rank in (0, 1):
        alice.until_logged("waiting", rank=rank)
    if refused:
        lab.admin("scontrol", "update", f"JobId={job_id}", "Requeue=0")
    lab.preempt("n1")
    assert output(alice, "print(json.dumps(pickle.load(open('job.pkl', 'rb')).results()))") == [[1, job_id]] * 2
    assert causes(alice.status()) == ["preempted", "completed"]


def test_a_checkpointable_goes_on_past_its_time_limit(alice):
    code = "executor.update_parameters(name='job', time='14s', signal_delay_s=4)\n"
    code += "print(executor.submit(Counter()).result()[0])"
    assert output(alice, COUNTER + code) == 1
    assert causes(alice.status()) == ["time-limit", "completed"]


def test_oversized_arrays_and_no_accounting(own_cluster):
    alice = own_cluster(accounting=False, extra="MaxArraySize=3\nMinJobAge=2")
    code = """
        jobs = executor.map_array(abs, range(-7, 0))
        dead = executor.submit(os._exit, 3)
        dead.wait()
        print(json.dumps([[job.result() for job in jobs], dead.state, len({job.job_id.split("_")[0] for job in jobs})]))
        """
    assert output(alice, code) == [[7, 6, 5, 4, 3, 2, 1], "FAILED", 3]


def test_mistakes(alice):
    unknown = alice.shell(*program(alice, "executor.update_parameters(slurm_partiton='x')", "auto"), status=1)
    assert "Did you mean 'partition'" in unknown.stderr
    impossible = alice.shell(
        *program(alice, "executor.update_parameters(gpus_per_node=9); executor.submit(print)"), status=1
    )
    assert "FailedSubmissionError: no node" in impossible.stderr and not list(alice.project.glob("logs/*"))


def test_other_executors_are_as_they_were(alice):
    code = "executor.update_parameters(partition='spot')\n"
    code += "print(json.dumps([executor.parameters, submitit.AutoExecutor.which()]))"
    assert output(alice, code, "original") == [{"partition": "spot"}, "slurm"]


def test_a_hydra_multirun(alice, lab):
    alice.write("hydra_app.py", (CHECKOUT / "examples/hydra_app.py").read_bytes())
    overrides = [
        "hydra/launcher=computeai",
        "hydra.launcher.gpus_per_node=1",
        "hydra.launcher.partition=spot",
        "lr=0.01,0.1",
    ]
    alice.shell(f"{lab.tool}/bin/python", "hydra_app.py", "--multirun", *overrides)
    job = alice.status("hydra_app")
    assert (job["counts"], job["resources"]["gpus"], job["resources"]["partition"]) == ({"COMPLETED": 2}, 1, "spot")
    assert [row["job"] for row in alice.json("metrics", "hydra_app")] == ["hydra_app/1", "hydra_app/0"]


def test_forked_workers_never_call_checkpoint(alice):
    code = """
        import multiprocessing, pathlib

        class Train:
            epoch = 0

            def __call__(self):
                with multiprocessing.Pool(2) as pool:  # Leaving the block sends SIGTERM to its busy workers.
                    pool.map(abs, range(50))
                    pool.map_async(time.sleep, [600, 600])
                    self.epoch = 5
                    self.save()

            def save(self):
                pathlib.Path("model.txt").write_text(str(self.epoch))

            def checkpoint(self):
                self.save()
                return submitit.helpers.DelayedSubmission(self)

        executor.submit(Train()).result()
        print(open("model.txt").read())
        """
    assert output(alice, code) == 5


@pytest.mark.parametrize("way", ["ours", "original"])
def test_setup_runs_once_and_teardown_after_all_ranks(alice, way):
    code = """
        def work():
            rank = submitit.JobEnvironment().global_rank
            time.sleep(rank)
            open(f"{os.environ['STAGE']}/{rank}", "w").close()

        setup = ["echo once >> setups", "if true; then", "place=staged", "fi", "mkdir $place", "export STAGE=$place"]
        executor.update_parameters(nodes=2, tasks_per_node=2, slurm_setup=setup, slurm_teardown=["ls $place > seen"])
        executor.submit(work).results()
        print(0)
        """
    output(alice, code, way)
    seen = alice.project / "seen"
    assert until(lambda: seen.exists() and seen.read_text().split()) == ["0", "1", "2", "3"]
    assert (alice.project / "setups").read_text() == "once\n"


@pytest.mark.parametrize("how", ["job._interrupt()", "os.system(f'scancel --signal=USR2 {job.job_id}')"])
def test_an_interruption_on_request_calls_checkpoint_and_requeues(alice, how):
    code = f"""
executor.update_parameters(name="job", tasks_per_node=2, setup=["true"])
job = executor.submit(Counter())
while not all("waiting" in (job.task(rank).stdout() or "") for rank in (0, 1)):
    time.sleep(0.1)
{how}
print([saves for saves, _ in job.results()])
"""
    assert output(alice, COUNTER + code) == [1, 1]
    assert causes(alice.status()) == ["requeued", "completed"]


def test_the_files_of_a_job_that_waits(alice):
    code = """
        executor.update_parameters(slurm_additional_parameters={"begin": "now+1hour"})
        job = executor.map_array(abs, [-1, -2])[1]
        arguments = pickle.loads(job.paths.submitted_pickle.read_bytes()).args
        print(json.dumps([arguments, "#SBATCH --begin" in job.paths.submission_file.read_text()]))
        """
    assert output(alice, code) == [[-2], True]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_module_beside_the_submitting_script_can_be_imported(alice, lab, in_place):
    alice.write("helper.py", "")
    alice.write("tools/helper.py", "def where():\n    return __file__\n")
    script = "import computeai_hpc, helper\nexecutor = computeai_hpc.Executor('logs')\n"
    script += f"executor.update_parameters(name='job', in_place={in_place})\n"
    alice.write("tools/go.py", script + "print(executor.submit(helper.where).result())")
    found = alice.shell(f"{lab.tool}/bin/python", "tools/go.py").stdout.strip()
    assert found == str(alice.folder("work") / "tools/helper.py")


def test_a_pickled_state_that_is_older_than_the_newest_checkpoint_is_reported(alice, lab):
    code = """
        class Run(submitit.helpers.Checkpointable):
            def __call__(self):
                attempt = os.environ["COMPUTEAI_ATTEMPT"]
                with open(f"{os.environ['CHECKPOINT_DIR']}/step_{attempt}00.pkl", "wb") as file:
                    pickle.dump(attempt, file)
                print("waiting")
                if attempt == "2":
                    os.kill(os.getpid(), 9)
                time.sleep(600 * (attempt == "1"))

        executor.update_parameters(name="job", retries=1)
        executor.submit(Run())
        print(0)
        """
    output(alice, code)
    alice.until_logged("waiting")
    alice("requeue", "job")
    (warning,) = (text for text in alice.wait()["warnings"] if "checkpoint()" in text)
    assert "Attempt 3" in warning and "step_200.pkl" in warning
