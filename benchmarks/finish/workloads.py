"""Other users' jobs. These were fixed before anything was measured, so do not change them to move a figure."""

import random
from typing import NamedTuple

# The first seed that gives a busy cluster with gaps. In a simulation of backfill, a job of six minutes waits for
# eight or more, gaps of two minutes or more add up to four meanwhile, and the other jobs are over within sixteen.
BUSY_SEED = 11
PREEMPTING_SEED = 0


class OtherJob(NamedTuple):
    arrives: int  # Seconds after the contender's submit. At 0 it is already in the queue.
    nodes: int
    limit: int  # Minutes.
    runs: int  # Seconds.
    partition: str


class Workload(NamedTuple):
    jobs: list[OtherJob]
    partition: str  # The contender's. A preempted job has grace time in "gpu", and none in "spot".
    settings: str = ""  # Further lines of slurm.conf.


def draw_busy_jobs(seed):
    """Draw a backlog, and then Poisson arrivals for five minutes that ask for about all of the four nodes' time.

    As in the logs of real clusters, most jobs are narrow, limits are round, and jobs end before their limits.
    """
    draw = random.Random(seed)
    arrivals = [0] * 8
    while (later := arrivals[-1] + 1 + round(draw.expovariate(1 / 90))) < 300:
        arrivals.append(later)
    jobs = []
    for arrives in arrivals:
        (nodes,) = draw.choices([1, 2, 3, 4], weights=[4, 3, 1, 2])
        limit = draw.choice([2, 3, 4, 6])
        jobs.append(OtherJob(arrives, nodes, limit, round(60 * limit * draw.uniform(0.5, 0.95)), "gpu"))
    return jobs


def draw_urgent_jobs(seed):
    """Draw short urgent jobs, three to four minutes apart. They take every node, so no contender is spared by luck."""
    draw = random.Random(seed)
    arrives = draw.randint(60, 120)
    jobs = []
    while arrives < 900:
        jobs.append(OtherJob(arrives, 4, 1, draw.randint(15, 45), "urgent"))
        arrives += draw.randint(180, 240)
    return jobs


WORKLOADS = {
    "idle": Workload([], "gpu"),
    "busy": Workload(draw_busy_jobs(BUSY_SEED), "gpu"),
    "grace": Workload(draw_urgent_jobs(PREEMPTING_SEED), "gpu"),
    "no-grace": Workload(draw_urgent_jobs(PREEMPTING_SEED), "spot"),
    # submitit's documents ask admins for this setting, which is not Slurm's default.
    "user-signal": Workload(draw_urgent_jobs(PREEMPTING_SEED), "gpu", "SlurmctldParameters=preempt_send_user_signal"),
}
