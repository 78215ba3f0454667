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
    """A requeued job has several."""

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
    for line in text.split("\n"):
        values = line.split(_SEPARATOR, 10)
        if len(values) >= 9 and values[4].isdecimal() and values[6].isdecimal() and values[7]:
            job, user, account, state, start, end, seconds, resources, *texts = [*values, "", ""][:11]
            ended = int(end) if end.isdecimal() else None
            yield AccountingRun(
                job, user, account, state, int(start), ended, int(seconds), tres.parse(resources), *texts
            )


def runs(
    since: float, until: float, users: list[str], accounts: list[str], environ: Mapping[str, str]
) -> Iterator[AccountingRun]:
    """No users means all, and so for accounts."""
    # sacct counts in whole seconds, and leaves out a run that became eligible in the second at which the period ends.
    moments = (since, math.ceil(until))
    first, last = (time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(moment)) for moment in moments)
    command = ["sacct", "--noheader", "--parsable2", f"--delimiter={_SEPARATOR}", "--allocations", "--duplicates"]
    command += [f"--format={_FIELDS}", f"--starttime={first}", f"--endtime={last}"]
    command += [f"--user={','.join(users)}" if users else "--allusers"]
    command += [f"--accounts={','.join(accounts)}"] * bool(accounts)
    command += commands.cluster_flags(environ)
    return parse(commands.run(command, environ, timeout=600))
