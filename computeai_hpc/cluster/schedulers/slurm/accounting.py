"""Every run of every job in a period, from one call of sacct."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from computeai_hpc.cluster.schedulers.slurm import commands, tres

# Free text is last, so that a line break in it spoils nothing else.
_FIELDS = "JobID,User,Account,State,Start,End,ElapsedRaw,AllocTRES,NodeList,WorkDir,JobName"
_SEPARATOR = "\x1f"


class AccountingRun(NamedTuple):
    """One run of a job, as accounting has it. A requeued job has several runs."""

    job: str
    user: str
    account: str
    state: str
    start: int
    end: int | None
    seconds: int
    resources: tres.Amounts
    nodes: str
    folder: str
    name: str


def parse(text: str) -> Iterator[AccountingRun]:
    """Yield the runs in the output of sacct, leaving out those that never started."""
    for line in text.split("\n"):
        values = line.split(_SEPARATOR, 10)
        if len(values) < 9:
            continue
        # A line break in the folder or the name cuts the line short.
        job, user, account, state, start, end, seconds, resources, nodes, folder, name = [*values, "", ""][:11]
        if start.isdecimal() and seconds.isdecimal() and resources:
            yield AccountingRun(
                job=job,
                user=user,
                account=account,
                state=state,
                start=int(start),
                end=int(end) if end.isdecimal() else None,
                seconds=int(seconds),
                resources=tres.parse(resources),
                nodes=nodes,
                folder=folder,
                name=name,
            )


def query_runs(
    since: float, until: float, users: list[str], accounts: list[str], environ: Mapping[str, str]
) -> Iterator[AccountingRun]:
    """Return the runs of these users in these accounts during a period. An empty list stands for all."""
    command = ["sacct", "--noheader", "--parsable2", f"--delimiter={_SEPARATOR}", "--allocations", "--duplicates"]
    command += [f"--format={_FIELDS}", f"--starttime={_format_time(since)}"]
    # sacct counts in whole seconds, and leaves out a run that became eligible in the second at which the period ends.
    command.append(f"--endtime={_format_time(math.ceil(until))}")
    command.append(f"--user={','.join(users)}" if users else "--allusers")
    if accounts:
        command.append(f"--accounts={','.join(accounts)}")
    command += commands.cluster_flags(environ)
    return parse(commands.run(command, environ, timeout=600))


def _format_time(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(moment))
