"""Submit an sbatch script, with recovery and tracking.

computeai sbatch job.sh
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import click

from computeai_hpc.cli.context import current_folder, find_remote_cluster, get_client, get_environ
from computeai_hpc.cli.output import INTERRUPTED, print_status
from computeai_hpc.client import Client
from computeai_hpc.client.arguments import make_sbatch_environment, new_job_id
from computeai_hpc.client.remote.clusters import KnownCluster
from computeai_hpc.client.types import SbatchRequest
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, UnreachableError
from computeai_hpc.spec import batch_script
from computeai_hpc.spec.batch_script import Header, Options

if TYPE_CHECKING:
    from computeai_hpc.client.types import Prepared

_SUBMITS_NOTHING = {"help", "usage", "version", "test-only"}
_NOT_FOR_RESUBMITS = {"wait", "wrap", "quiet", "parsable", "verbose"}
_LARGEST_SCRIPT = 512 * 2**20  # Slurm's own limit can be raised this far.
_NEXT_COMPONENT = ":"  # This word separates the components of a heterogeneous job.
_UTF8_MARK = b"\xef\xbb\xbf"


class _UnparsedCommand(click.Command):
    """A command whose words all belong to another program."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []


class _GivenScript(NamedTuple):
    name: str
    text: bytes
    stdin: bytes | None  # If the script came from stdin, the real sbatch must be given these bytes.


@click.command(cls=_UnparsedCommand, add_help_option=False, options_metavar="[SBATCH OPTIONS] [SCRIPT [ARGS]...]")
def sbatch(words: list[str]) -> None:
    """Stand in for sbatch, and add the workspace variables, MASTER_ADDR, recovery and tracking.

    This command is also installed as computeai-sbatch. Its options, output and exit status are sbatch's.
    COMPUTEAI_DEBUG=1 shows the Slurm commands that it runs.
    """
    cluster = find_remote_cluster()
    if cluster:
        _submit_over_ssh(cluster, words)
    _submit_here(words)


def _print_note(text: str) -> None:
    print_status(f"computeai-sbatch: {text}")


def _submit_over_ssh(cluster: KnownCluster, words: list[str]) -> NoReturn:
    from computeai_hpc.client.connect.sbatch import run_on_cluster

    given, option_count = batch_script.read_options(words, os.path.isfile)
    options = words[:option_count]
    rest = words[option_count:]
    reads_stdin = not rest and "wrap" not in given
    sys.exit(run_on_cluster(cluster, get_environ(), current_folder(), options, rest, reads_stdin, _print_note))


def _submit_here(words: list[str]) -> NoReturn:
    """Submit the script as a tracked job, or pass the whole call to the real sbatch."""
    given, option_count = batch_script.read_options(words, os.path.isfile)
    path = words[option_count] if option_count < len(words) else None
    if _submits_nothing(given, path):
        _pass_to_sbatch(words)
    script = _read_script(given, path)
    if re.search(rb"^exec .*/start\.py'? supervise ", script.text, re.M):
        # computeai itself has written this script, and has reached us because we are linked as sbatch.
        _pass_to_sbatch(words, script.stdin)
    header = batch_script.read_header(os.fsdecode(script.text))
    options = header.options | batch_script.read_sbatch_variables(os.environ) | given
    _print_warnings(path or script.name, header, options)
    if header.heterogeneous or path == _NEXT_COMPONENT or _names_several_clusters(options):
        _print_note("a heterogeneous job, or one for several clusters, goes to sbatch and is not tracked")
        _pass_to_sbatch(words, script.stdin)
    if not script.text.startswith(b"#!") or b"\0" in script.text:  # sbatch refuses these in its own words.
        _pass_to_sbatch(words, script.stdin)
    arguments = words[option_count + 1 :]
    sys.exit(_submit_tracked(words, script, arguments, is_quiet="quiet" in given, waits="wait" in options))


def _submits_nothing(given: Options, path: str | None) -> bool:
    """Return whether sbatch will only answer a question, or refuse the command line."""
    if given.keys() & _SUBMITS_NOTHING:
        return True
    if not path:
        return False
    if "wrap" in given:
        return True
    return path != _NEXT_COMPONENT and not os.access(path, os.R_OK)


def _names_several_clusters(options: Options) -> bool:
    clusters = options.get("clusters", "")
    return "," in clusters or clusters == "all"


def _read_script(given: Options, path: str | None) -> _GivenScript:
    """Return the script from --wrap, stdin or a file, without what a Windows editor adds."""
    stdin = None
    if "wrap" in given:
        name = "wrap"
        text = os.fsencode(f"#!/bin/sh\n{given['wrap']}\n")
    elif path is None:
        name = "sbatch"
        text = stdin = sys.stdin.buffer.read(_LARGEST_SCRIPT)
    else:
        name = os.path.basename(path)
        is_file = path != _NEXT_COMPONENT and not os.path.isdir(path)
        text = Path(path).read_bytes() if is_file else b""
    return _GivenScript(name, text.removeprefix(_UTF8_MARK).replace(b"\r\n", b"\n"), stdin)


def _print_warnings(script_name: str, header: Header, options: Options) -> None:
    warnings: list[tuple[int | None, str]] = list(header.warnings)
    for name in ("output", "error"):
        folder = _find_missing_log_folder(options, name)
        if folder:
            is_from_script = header.options.get(name) == options[name]
            line = header.line_of.get(name) if is_from_script else None
            text = f"the folder {folder} does not exist, so the job may fail with no log. Try: mkdir -p {folder}"
            warnings.append((line, text))
    for line, text in sorted(warnings, key=lambda warning: warning[0] or 0):
        place = f"{script_name}, line {line}" if line else "on the command line"
        _print_note(f"warning: {place}: {text}")


def _find_missing_log_folder(options: Options, name: str) -> str | None:
    """Return the folder of --output or --error if it is known not to exist."""
    folder = os.path.dirname(options.get(name, ""))
    if not folder or "%" in folder or "$" in folder:
        return None
    return None if Path(options.get("chdir", "."), folder).is_dir() else folder


def _list_options_without(names: Collection[str], words: list[str]) -> list[str]:
    """Return the other options, each as one word. Empty values are kept, and so are repeats, which may add up."""
    options = batch_script.each_option(words, os.path.isfile)[0]
    return [_spell_option(name, value) for name, value in options if name not in names]


def _spell_option(name: str, value: str | None) -> str:
    if len(name) == 1:
        return f"-{name}{value or ''}"
    return f"--{name}" if value is None else f"--{name}={value}"


def _find_real_sbatch() -> str:
    """Return the path of Slurm's sbatch. This program may be linked under that name, earlier on PATH."""
    ours = os.path.realpath(sys.argv[0])
    for folder in os.get_exec_path():
        path = f"{folder}/sbatch"
        if os.access(path, os.X_OK) and os.path.realpath(path) != ours:
            return path
    raise UnreachableError("sbatch is not on PATH", "Without Slurm, use `computeai run`.", "module load slurm")


def _log_sbatch(command: list[str], began: float, status: int) -> None:
    """Log a run of sbatch without the values on its command line, since --export and --wrap may hold secrets."""
    if log.is_verbose():
        options = batch_script.each_option(command[1:], os.path.isfile)[0]
        shown = shlex.join([command[0], *(_spell_option(name, None) for name, _ in options)])
        log.debug("%s ...: status %d after %.3f s", shown, status, time.monotonic() - began)


def _pass_to_sbatch(words: list[str], stdin: bytes | None = None) -> NoReturn:
    command = [_find_real_sbatch(), *words]
    began = time.monotonic()
    status = subprocess.run(command, input=stdin, check=False).returncode
    _log_sbatch(command, began, status)
    sys.exit(status)


def _submit_tracked(words: list[str], script: _GivenScript, arguments: list[str], is_quiet: bool, waits: bool) -> int:
    """Record the job, submit it with the real sbatch, and return the exit status."""
    request = SbatchRequest(
        script=script.text,
        file_name=re.sub(r"[^\x20-\x7e\xa0-\ud7ff]", "_", script.name),
        arguments=list(map(os.fsencode, arguments)),
        options=list(map(os.fsencode, _list_options_without(_NOT_FOR_RESUBMITS, words))),
        folder=current_folder(),
    )
    program = _find_real_sbatch()
    client = get_client()
    prepared = client.scripts.prepare(request, new_job_id())
    for note in prepared.notes:
        _print_note(note)
    # With --quiet, sbatch would keep the job's id from us too.
    options = _list_options_without(("wrap", "quiet"), words)
    status = _run_sbatch(client, prepared, [program, *options, prepared.file], is_quiet)
    if waits and status != INTERRUPTED:
        return _wait_for_resubmits(client, prepared, status)
    return status


def _run_sbatch(client: Client, prepared: Prepared, command: list[str], is_quiet: bool) -> int:
    """Run sbatch, pass its output on, and record the job's id as soon as it is printed. Return the exit status."""
    stdout = ""
    is_recorded = False
    # Inside a job, srun would take that job's variables for the new job's requests.
    environ = make_sbatch_environment(get_environ())
    began = time.monotonic()
    with (
        tempfile.TemporaryFile() as stderr_file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr_file, env=environ) as process,
    ):
        try:
            for line in process.stdout or ():
                stdout += os.fsdecode(line)
                if not is_recorded:
                    is_recorded = client.scripts.conclude(prepared.id, None, stdout, "")
                if not (is_quiet and line.startswith(b"Submitted batch job")):
                    click.echo(line, nl=False)
            status = process.wait()
        except KeyboardInterrupt:
            process.terminate()
            status = INTERRUPTED
        stderr_file.seek(0)
        stderr = stderr_file.read()
        click.echo(stderr, nl=False, err=True)
    _log_sbatch(command, began, status)
    if not is_recorded:
        client.scripts.conclude(prepared.id, -1 if status == INTERRUPTED else status, stdout, os.fsdecode(stderr))
    return status


def _wait_for_resubmits(client: Client, prepared: Prepared, sbatch_status: int) -> int:
    """Return the exit status for --wait. sbatch does not follow a resubmitted job, and may give 0 for a preemption."""
    from computeai_hpc.cli.following import wait_for

    try:
        job = client.jobs.status(prepared.id)
    except ComputeAIError as error:
        log.debug("There is no job to wait for, probably because sbatch has refused it: %s", error.title)
        return sbatch_status
    if job.is_over and len(job.slurm_ids) < 2:
        return sbatch_status
    job = wait_for(client, prepared.id, prepared.name)
    if job.state == "COMPLETED":
        return 0
    failure = job.attempts[-1].failure if job.attempts else None
    if failure and failure.code > 0:
        return failure.code
    return 1
