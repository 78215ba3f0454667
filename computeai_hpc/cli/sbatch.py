"""sbatch and exec: for users' own scripts."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn, cast

import click

from computeai_hpc.cli.common import connect, current_folder, print_status
from computeai_hpc.client import Client
from computeai_hpc.client.remote.clusters import KnownClusters
from computeai_hpc.errors import ComputeAIError, UnreachableError
from computeai_hpc.jobs.planning import environment
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.jobs.submission.user_script import Prepared, SbatchRequest
from computeai_hpc.spec import batch_script
from computeai_hpc.spec.batch_script import Header, Options

_ONLY_ASKS = {"help", "usage", "version", "test-only"}
_OF_THIS_CALL = {"wait", "wrap", "quiet", "parsable", "verbose"}
_LARGEST = 512 * 2**20  # Slurm's own limit can be raised this far


def _real_sbatch() -> str:
    """Ours may be linked under that name."""
    ours = os.path.realpath(sys.argv[0])
    for folder in os.get_exec_path():
        if os.access(path := f"{folder}/sbatch", os.X_OK) and os.path.realpath(path) != ours:
            return path
    raise UnreachableError("sbatch is not on PATH", "Without Slurm, use `computeai run`.", "module load slurm")


def _stand_aside(words: list[str], stdin: bytes | None = None) -> NoReturn:
    sys.exit(subprocess.run([_real_sbatch(), *words], input=stdin, check=False).returncode)


def _warn(label: str, header: Header, options: Options) -> None:
    warnings: list[tuple[int | None, str]] = list(header.warnings)
    for name in ("output", "error"):
        folder = os.path.dirname(options.get(name, ""))
        if folder and "%" not in folder and "$" not in folder and not Path(options.get("chdir", "."), folder).is_dir():
            line = header.line_of.get(name) if header.options.get(name) == options[name] else None
            warnings.append(
                (line, f"the folder {folder} does not exist, so the job may fail with no log. Try: mkdir -p {folder}")
            )
    for line, text in sorted(warnings, key=lambda warning: warning[0] or 0):
        print_status(f"computeai-sbatch: warning: {f'{label}, line {line}' if line else 'on the command line'}: {text}")


def _as_word(name: str, value: str | None) -> str:
    if len(name) == 1:
        return f"-{name}{value or ''}"
    return f"--{name}" if value is None else f"--{name}={value}"


def _without(names: Collection[str], words: list[str]) -> list[str]:
    """The other options, each as one word. An empty one stays so, and one that is repeated may add up."""
    return [
        _as_word(name, value) for name, value in batch_script.each_option(words, os.path.isfile)[0] if name not in names
    ]


def _names_several_clusters(options: Options) -> bool:
    clusters = options.get("clusters", "")
    return "," in clusters or clusters == "all"


def stand_in(words: list[str]) -> NoReturn:
    given, count = batch_script.read_options(words, os.path.isfile)
    path, arguments = next(iter(words[count:]), None), words[count + 1 :]
    if (
        given.keys() & _ONLY_ASKS
        or ("wrap" in given and path)
        or (path and path != ":" and not os.access(path, os.R_OK))
    ):
        _stand_aside(words)
    stdin = None
    if "wrap" in given:
        name, script = "wrap", os.fsencode(f"#!/bin/sh\n{given['wrap']}\n")
    elif path is None:
        name, script = "sbatch", (stdin := sys.stdin.buffer.read(_LARGEST))
    else:
        name, script = os.path.basename(path), b"" if path == ":" or os.path.isdir(path) else Path(path).read_bytes()
    script = script.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    if re.search(rb"^exec .*/start\.py'? supervise ", script, re.M):  # ours already: we are linked as sbatch
        _stand_aside(words, stdin)
    header = batch_script.read_header(os.fsdecode(script))
    options = header.options | batch_script.read_sbatch_variables(os.environ) | given
    _warn(path or name, header, options)
    if header.heterogeneous or path == ":" or _names_several_clusters(options):
        print_status(
            "computeai-sbatch: a heterogeneous job, or one for several clusters, goes to sbatch and is not tracked"
        )
        _stand_aside(words, stdin)
    if not script.startswith(b"#!") or b"\0" in script:  # sbatch has its own words for these
        _stand_aside(words, stdin)
    lasting = _without(_OF_THIS_CALL, words)
    request = SbatchRequest(
        script=script,
        file_name=re.sub(r"[^\x20-\x7e\xa0-\ud7ff]", "_", name),
        arguments=list(map(os.fsencode, arguments)),
        options=list(map(os.fsencode, lasting)),
        folder=current_folder(),
    )
    program, client = _real_sbatch(), connect()
    prepared = client.scripts.prepare(request, new_id())
    for note in prepared.notes:
        print_status(f"computeai-sbatch: {note}")
    # With --quiet, sbatch would keep the job's id from us too.
    flags = _without(("wrap", "quiet"), words)
    status = _submit(client, prepared, [program, *flags, prepared.file], quiet="quiet" in given)
    sys.exit(_after_waiting(client, prepared, status) if "wait" in options else status)


def _submit(client: Client, prepared: Prepared, command: list[str], quiet: bool) -> int:
    said, taken = "", False
    # Inside a job, srun would take that job's variables for the new one's requests.
    environ = environment.for_job(os.environ)
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environ) as sbatch,
    ):
        try:
            for line in sbatch.stdout or ():
                said += os.fsdecode(line)
                taken = taken or client.scripts.conclude(prepared.id, None, said, "")
                if not quiet or not line.startswith(b"Submitted batch job"):
                    click.echo(line, nl=False)
            status = sbatch.wait()
        except KeyboardInterrupt:
            sbatch.terminate()
            status = 130
        errors.seek(0)
        click.echo(complaint := errors.read(), nl=False, err=True)
    if not taken:
        client.scripts.conclude(prepared.id, -1 if status == 130 else status, said, os.fsdecode(complaint))
    return status


def _after_waiting(client: Client, prepared: Prepared, status: int) -> int:
    """sbatch does not follow a job that had to be resubmitted."""
    from computeai_hpc.cli.follow import wait_for

    try:
        # It may give 0 for a job that was preempted.
        if status == 130 or ((now := client.jobs.status(prepared.id)).is_over and len(now.slurm_ids) < 2):
            return status
    except ComputeAIError:  # it was refused
        return status
    now = wait_for(client, prepared.id, prepared.name)
    if now.state == "COMPLETED":
        return 0
    failure = now.attempts[-1].failure if now.attempts else None
    return failure.code if failure and failure.code > 0 else 1


def _on_the_cluster(words: list[str]) -> NoReturn:
    """In the cluster's copy of the project, which is where its output goes too."""
    from computeai_hpc.client.connect import terminal
    from computeai_hpc.client.remote.rpc.proxy import RemoteClient
    from computeai_hpc.spec.job import JobSpec

    client, (given, count) = cast(RemoteClient, connect()), batch_script.read_options(words, os.path.isfile)
    with client.sender.project(current_folder(), JobSpec(command=words[count:]), in_place=True) as (
        folder,
        moved,
        notes,
    ):
        for note in (*notes, f"It runs in {folder} on {client.link.cluster.name}."):
            print_status(f"computeai-sbatch: {note}")
    argv = ["computeai", "sbatch", *words[:count], *(moved.command or [])]
    try:
        sys.exit(terminal.run(client, argv, False, folder, reads_stdin=not words[count:] and "wrap" not in given))
    except UnreachableError as error:
        raise UnreachableError(error.title, "The job may have been submitted.", "computeai jobs") from None


class _Verbatim(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []


@click.command(cls=_Verbatim, add_help_option=False, options_metavar="[SBATCH OPTIONS] [SCRIPT [ARGS]...]")
def sbatch(words: list[str]) -> None:
    """Stand in for sbatch, and add the workspace variables, MASTER_ADDR, recovery and tracking.

    Also installed as computeai-sbatch. Its options, output and exit status are sbatch's.
    """
    if KnownClusters(os.environ).chosen():
        _on_the_cluster(words)
    stand_in(words)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option(
    "--checkpoint-dir", metavar="PATH", help="Look for checkpoints here, of any age. Default: $CHECKPOINT_DIR."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec(command: tuple[str, ...], checkpoint_dir: str | None) -> None:
    """Run a command with the rank and resume variables, inside any allocation."""
    environ = Client(os.environ).scripts.step_environment(checkpoint_dir and os.path.abspath(checkpoint_dir))
    try:
        os.execvpe(command[0], command, environ)
    except OSError as error:
        print_status(f"error: cannot run {command[0]}: {error.strerror}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as a shell does
