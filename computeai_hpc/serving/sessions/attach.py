"""The command that enters a running job."""

from pathlib import Path

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.storage.workspace import runtime_bundle


def command(site: Site, address: JobRef, node: str | None, words: list[str], has_terminal: bool) -> list[str]:
    """`words` are for the toolkit, which gets the attempt's folder after the first."""
    history = address.one()
    now = reports.report_job(site, JobRef(address.job, history.index if history.records.sweep else None))
    if now.state != "RUNNING" or not history.last:
        raise InputError(
            f"{now.name} is {now.state}", "Only a running job can be entered.", f"computeai status {now.name}"
        )
    runtime_bundle.install(copy := runtime_bundle.locate(site.workspace))
    own = [*runtime_bundle.command(copy), words[0], str(history.last.folder.path), *words[1:]]
    if (slurm_id := history.last.started.own_id) is None:
        return own
    place = f"--nodelist={node}" if node else "--relative=0"
    # No memory or GPUs of its own: it gets the rank's variables, and shares what the job has.
    flags = ["--overlap", f"--jobid={slurm_id}", "--nodes=1", "--ntasks=1", "--whole", place, "--quiet", "--chdir=/"]
    flags += commands.cluster_flags(site.on(history.records.cluster).environ)
    return ["srun", *flags, "--pty" if has_terminal else "--unbuffered", *own]


def new_key(path: Path) -> str:
    """The public half of the key at `path`, which is made if need be."""
    from contextlib import suppress

    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with files.draft(path) as draft, suppress(FileExistsError):
        draft.touch(0o600)
        draft.write_bytes(
            Ed25519PrivateKey.generate().private_bytes(
                form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption()
            )
        )
        path.hardlink_to(draft)
    return (
        form.load_ssh_private_key(path.read_bytes(), None)
        .public_key()
        .public_bytes(form.Encoding.OpenSSH, form.PublicFormat.OpenSSH)
        .decode()
    )
