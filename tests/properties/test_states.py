"""A sweep's records and Slurm's queue, changed in any order, and read with an answer of any age."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.snapshot import QueueView
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.jobs.status import job_state
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Cancellation, Cause, Ended, Outcome, Receipt, Started
from tests.support import User

TASKS, LIVE = 110, ("PENDING", "RUNNING")
ENDINGS = {
    "complete": (Cause.COMPLETED, Outcome.DONE, "COMPLETED"),
    "crash": (Cause.CRASHED, Outcome.FAILED, "FAILED"),
    "scancel": (Cause.CANCELLED, Outcome.CANCELLED, "CANCELLED"),
    "preempt": (Cause.PREEMPTED, Outcome.AGAIN, "PENDING"),
}
EVENTS = st.sampled_from([*ENDINGS, *["start"] * 4, "lose its node", "run out of memory", "cancel", "forget", "query"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("states"))
    user.run("--array", f"0-{TASKS - 1}%1", "sleep", 600)
    user("cancel", "job")
    return user.environ, JobRecords(JobFolder(user.folder("job")))


class World:
    """Slurm, and the supervisors, as they behave on the test cluster."""

    def __init__(self, folder, environ, records):
        self.site = Site(environ | {"COMPUTEAI_WORKSPACE": folder})
        self.job = self.site.create_workspace().job("one")
        self.job.requests.mkdir(parents=True)
        plan = records.submissions[1].plan
        plan = replace(plan, scheduler="slurm", array=replace(plan.array, part_size=None, pack=1))
        files.create(self.job.spec, records.job)
        files.create(self.job.request(1), replace(records.submissions[1], plan=plan))
        files.create(self.job.request(1, "receipt.json"), Receipt(slurm_ids=["7"]))
        self.states, self.starts = dict.fromkeys(range(TASKS), "PENDING"), Counter()
        self.forgotten, self.clock, self.requests = set(), 0, 1
        self.query()

    def query(self):
        self.clock += 1
        own = {"script": str(self.job.request(1, "sbatch"))}
        waiting = [task for task, state in self.states.items() if state == "PENDING"]
        entries = [QueueEntry(id="7_*", elements=TaskSet.from_numbers(waiting).runs, state="PENDING", **own)] + [
            QueueEntry(id=f"7_{task}", state=state, restarts=self.starts[task] - 1, **own)
            for task, state in self.states.items()
            if state != "PENDING" and self.starts[task] and task not in self.forgotten
        ]
        accounted = {f"7_{task}": state for task, state in self.states.items() if self.starts[task]}
        self.view = QueueView(entries=entries, asked={"7"}, accounted=accounted, file_time=self.clock)

    def happen(self, event, task):
        self.clock += 1
        state, events = self.states[task], self.job.task(task).attempt(self.starts[task] + (event == "start")).events
        if event == "query":
            self.query()
        elif event == "start" and state == "PENDING":
            events.parent.mkdir(parents=True)
            own = {"slurm_id": f"7_{task}", "restarts": self.starts[task], "file_time": self.clock}
            files.append(events, Started(request=1, time=0, version="", ranks=1, **own))
            self.states[task], self.starts[task] = "RUNNING", self.starts[task] + 1
        elif event in ENDINGS and state == "RUNNING":
            cause, outcome, self.states[task] = ENDINGS[event]
            files.append(events, Ended(cause=cause, outcome=outcome, time=0, seconds=1))
        elif event in ("lose its node", "run out of memory") and state == "RUNNING":
            self.states[task] = "PENDING" if event == "lose its node" else "OUT_OF_MEMORY"
        elif event in ("cancel", "scancel") and state in LIVE:
            self.states[task] = "CANCELLED"
            if event == "cancel":
                self.requests += 1
                files.create(self.job.request(self.requests), Cancellation(time=0, tasks=[(task, task + 1, 1)]))
        elif event == "forget" and state not in LIVE:
            self.forgotten.add(task)

    def read(self, brief=False):
        queue = Queue(self.site)
        queue.view = self.view
        return [now for _, now in job_state.read_task_states(JobRef(self.job), queue, brief)]

    def truth(self):
        return [state.replace("OUT_OF_MEMORY", "FAILED") for state in self.states.values()]


@given(st.lists(st.tuples(EVENTS, st.sampled_from([0, 1, TASKS - 1])), min_size=5, max_size=25))
def test_the_state_under_any_order_of_events(original, events):
    with tempfile.TemporaryDirectory() as folder:
        world = World(str(Path(folder).resolve()), *original)
        for event, task in events:
            world.happen(event, task)
            # An old answer may lag, but never ends a task that goes on, nor ends one in the wrong way.
            for now, true in zip(world.read(), world.truth(), strict=True):
                assert now.state == true or now.state in LIVE
        world.query()
        assert [now.state for now in world.read()] == world.truth()
        assert job_state.count_states(world.read(brief=True)) == Counter(world.truth())
