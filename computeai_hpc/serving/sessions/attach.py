"""The command that enters a running job."""

from contextlib import suppress
from pathlib import Path

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.storage.workspace import runtime_bundle


def command(site: Site, address: JobRef, node: str | None, words: list[str], has_terminal: bool) -> list[str]:
    """Return the command that runs a program of the runtime inside a running job.

    `words` are the program's name and its arguments. The attempt's folder is put in as the first argument.
    """
    history = address.single_task()
    status = reports.report_job(site, JobRef(address.job, history.index if history.records.sweep else None))
    if status.state != "RUNNING" or not history.last:
        raise InputError(
            f"{status.name} is {status.state}", "Only a running job can be entered.", f"computeai status {status.name}"
        )
    copy = runtime_bundle.locate(site.workspace)
    runtime_bundle.install(copy)
    argv = [*runtime_bundle.command(copy), words[0], str(history.last.folder.path), *words[1:]]
    slurm_id = history.last.started.own_id
    if slurm_id is None:
        return argv
    place = f"--nodelist={node}" if node else "--relative=0"
    # The step asks for no memory or GPUs. It gets the rank's variables, and shares what the job has.
    flags = ["--overlap", f"--jobid={slurm_id}", "--nodes=1", "--ntasks=1", "--whole", place, "--quiet", "--chdir=/"]
    flags += commands.cluster_flags(site.on(history.records.cluster).environ)
    return ["srun", *flags, "--pty" if has_terminal else "--unbuffered", *argv]


def new_key(path: Path) -> str:
    """Return the public half of the SSH key at this path, and make that key first if it is missing."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    private_text = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    with files.draft(path) as draft, suppress(FileExistsError):
        draft.touch(0o600)
        draft.write_bytes(private_text)
        path.hardlink_to(draft)
    public_key = serialization.load_ssh_private_key(path.read_bytes(), None).public_key()
    return public_key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()
