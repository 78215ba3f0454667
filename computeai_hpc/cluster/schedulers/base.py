"""The interface of a scheduler, which runs the supervisors of jobs."""

from typing import ClassVar

from computeai_hpc.spec.plan import SchedulerName


class Scheduler:
    """Code outside this package asks what a scheduler can do, and never which scheduler it is."""

    name: ClassVar[SchedulerName]
    # Jobs wait in a shared queue, which knows their state and can hold arrays and dependencies.
    has_queue: ClassVar[bool]
    # Jobs run on compute nodes that other users share, with the CPUs, memory and GPUs that they have asked for.
    has_compute_nodes: ClassVar[bool]
    # Jobs are charged to accounts, which have limits.
    has_accounts: ClassVar[bool]
