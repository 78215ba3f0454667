"""What an attempt's launchers are started with: their files, their commands, and the order to launch."""

import os
import re
from itertools import islice

import msgspec

from computeai_hpc.runtime.channel import Hello, Launch, Peer
from computeai_hpc.runtime.rank import variables
from computeai_hpc.runtime.supervisor import batch_shell, working_folder
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.batch_shell import LauncherCommand
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.spec.plan import Plan, PlannedRole
from computeai_hpc.storage.workspace.history import TaskRecords

_REPORT_EVERY = 5  # A launcher reports at most once in so many seconds that its rank is printing.


def write_launcher_files(attempt: Attempt) -> None:
    """Write the files that the launchers read: the script of --setup, and the secret of a Ray cluster."""
    history = attempt.history
    program = attempt.plan.program
    if program.setup:
        lines = [history.fill(line, shell=True) for line in program.setup]
        _, code_folder = history.inputs
        attempt.folder.setup.write_text(variables.make_setup_script(lines, code_folder), encoding="utf-8")
    if LAUNCHERS[program.launcher].needs_token:
        attempt.folder.ray_token.touch(0o600)
        attempt.folder.ray_token.write_text(os.urandom(32).hex(), encoding="ascii")


def make_launcher_commands(attempt: Attempt) -> list[LauncherCommand]:
    """Return the commands that start the launchers. With --setup-once or --teardown, one shell runs them all."""
    commands = attempt.allocation.make_launcher_commands(attempt.folder)
    history = attempt.history.again()
    program = attempt.plan.program
    if not program.has_batch_shell:
        return commands
    _, code_folder = history.inputs
    script = batch_shell.make_script(
        loads=program.loads,
        # Each is filled in as one text, since a here-document may span its lines.
        setup=attempt.history.fill("\n".join(program.setup_once), shell=True),
        teardown=attempt.history.fill("\n".join(program.teardown), shell=True),
        cwd=working_folder.locate_working_folder(history),
        code_folder=code_folder,
    )
    attempt.folder.batch_shell.write_text(script, encoding="utf-8")
    job_variables = variables.for_all_ranks(history, attempt.folder, os.environ)
    return [batch_shell.wrap_commands(commands, attempt.folder.batch_shell, job_variables)]


def make_launch_order(attempt: Attempt, hellos: list[Hello]) -> Launch:
    """Return the order that starts the ranks, given the launchers' hellos in the order of their ranks."""
    plan = attempt.plan
    history = attempt.history
    node_numbers = _number_nodes(hellos)
    addresses = _resolve_addresses(attempt, hellos)
    job_variables = variables.for_all_ranks(history.again(), attempt.folder, os.environ)
    point = attempt.point
    resume_args = []
    if point:
        if variables.can_fill(plan.checkpoints.resume_args, point):
            resume_args = _fill_resume_args(history)
        point = working_folder.with_plain_paths(point, attempt.folder, resume_args)
    return Launch(
        argv=[os.fsencode(word) for word in history.argv],
        setup_file=str(attempt.folder.setup) if plan.program.setup else None,
        cwd=str(working_folder.locate_working_folder(history)),
        variables=_make_master_variables(hellos[0], addresses) | job_variables,
        resume_args=resume_args,
        point=point,
        places=[(node_numbers[hello.node_name], hello.pid) for hello in hellos],
        gpus_per_rank=plan.gpus_per_rank,
        has_rank_variables=plan.has_rank_variables,
        report_every=_choose_report_interval(plan),
        local_copy=plan.inputs if plan.inputs.local_disks else None,
        launcher=plan.program.launcher,
        container=plan.program.container,
        has_gpus=plan.allocation.has_gpu,
        roles=[_fill_role(history, role) for role in plan.roles],
        peers=_list_peers(plan, hellos, addresses),
        pai_variables=plan.program.pai_variables,
        node_caches=plan.program.node_caches,
        is_set_up=plan.program.has_batch_shell,
    )


def _fill_resume_args(history: TaskRecords) -> list[str]:
    # A sweep's parameter may be called epoch, which means the checkpoint's epoch here.
    words = history.plan.checkpoints.resume_args
    return [re.sub(r"\$?\{+job\.[^{}]*\}+", lambda found: history.fill(found[0]), word) for word in words]


def _fill_role(history: TaskRecords, role: PlannedRole) -> PlannedRole:
    words = history.fill_command(list(map(os.fsdecode, role.command)))
    return msgspec.structs.replace(role, command=list(map(os.fsencode, words)))


def _number_nodes(hellos: list[Hello]) -> dict[str, int]:
    names = dict.fromkeys(hello.node_name for hello in hellos)
    return {name: number for number, name in enumerate(names)}


def _needs_peers(plan: Plan) -> bool:
    """Return whether each rank must know the address of every other, and not only that of rank 0."""
    return bool(plan.roles or LAUNCHERS[plan.program.launcher].ports)


def _resolve_addresses(attempt: Attempt, hellos: list[Hello]) -> dict[str, str]:
    """Return the address of each node that the ranks must reach."""
    reached = hellos if _needs_peers(attempt.plan) else hellos[:1]
    hosts = {hello.node_name: hello.host for hello in reached}
    if len({hello.node_name for hello in hellos}) == 1:
        return dict.fromkeys(hosts, variables.LOOPBACK)
    return attempt.allocation.resolve_addresses(hosts)


def _make_master_variables(rank_zero: Hello, addresses: dict[str, str]) -> dict[str, str]:
    address = addresses[rank_zero.node_name]
    torch_port, jax_port = rank_zero.master_ports
    return {"MASTER_ADDR": address, "MASTER_PORT": str(torch_port), "JAX_COORDINATOR_ADDRESS": f"{address}:{jax_port}"}


def _choose_report_interval(plan: Plan) -> float:
    if plan.recovery.stall_seconds:
        return min(plan.recovery.stall_seconds / 10, _REPORT_EVERY)
    return _REPORT_EVERY


def _list_peers(plan: Plan, hellos: list[Hello], addresses: dict[str, str]) -> list[Peer]:
    if not _needs_peers(plan):
        return []
    peers = []
    for rank, hello in enumerate(hellos):
        role = None
        index = rank
        if plan.roles:
            role, index = plan.find_role(rank)
        free_ports = iter(hello.ports)
        ports = {name: list(islice(free_ports, count)) for name, count in plan.count_ports(role).items()}
        peers.append(Peer(role.name if role else "", index, addresses[hello.node_name], ports))
    return peers
