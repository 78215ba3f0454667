"""What a client can do with sessions."""

import os
import re
import secrets
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.cluster.site.settings import home
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import plan, program, services
from computeai_hpc.jobs.status import job_refs, reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import naming, submit
from computeai_hpc.jobs.submission.submit import Submitted
from computeai_hpc.serving.sessions import attach
from computeai_hpc.serving.sessions.server import Kind, Session
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.storage.deployments.records import Server

_NAMES = {"jupyter": "notebook", "vscode": "vscode", "shell": "shell"}


class SessionStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    id: str
    kind: Kind
    state: Literal["PENDING", "STARTING", "READY", "ENDED"]
    summary: str
    node: str
    gpus: int
    seconds_left: float | None
    slurm_ids: list[str]


class Door(msgspec.Struct, frozen=True, kw_only=True):
    kind: Kind
    secret: str
    server: Server | None


def _check_program(site: Site, kind: Kind, python: str) -> None:
    if kind == "vscode" and not shutil.which("code-server", path=site.environ.get("PATH")):
        raise InputError(
            "code-server is not on PATH", fix="conda install -c conda-forge code-server; or --conda, or --module"
        )
    probe = [python, "-c", "import importlib.util as u, sys; sys.exit(not u.find_spec('jupyterlab'))"]
    if kind == "jupyter" and subprocess.run(probe, env=site.environ, cwd="/", capture_output=True).returncode:
        raise InputError(
            f"{python} has no JupyterLab", fix=f"{python} -m pip install jupyterlab; or --python, --conda or --module"
        )


class Sessions:
    def __init__(self, site: Site) -> None:
        self._site = site

    def _session(self, address: JobRef) -> Session | None:
        return files.read(self._site.workspace.services / address.job.id / "session.json", Session)

    def _server(self, address: JobRef) -> Server | None:
        state = self._site.workspace.services / address.job.id
        return files.read(state / "door.json", Server) if "door.json" in files.names_in(state) else None

    @remote(once=True)
    def start(
        self, kind: Kind, spec: JobSpec, folder: str | None, idle_timeout: str | None, job_id: str, tls: bool = True
    ) -> Submitted:
        site, where = self._site, Path(os.path.expanduser(folder or home(self._site.environ))).resolve()
        if not where.is_dir():
            raise InputError(f"there is no folder {where}", fix="--folder with one on the cluster")
        idle = services.idle_seconds(site.profile.session_idle_timeout if idle_timeout is None else idle_timeout)
        state = site.workspace.services / job_id
        service = plan.Service(["computeai_hpc.serving.sessions.server", str(state)], where, "session")
        spec = services.job_spec(site, spec, where, spec.name or naming.free(_NAMES[kind], site.workspace), {})
        tried = submit.submit(site, spec, where, job_id, True, service)
        python = (
            program.python_of(overlay(plan.settings_for(site, where, site.environ).defaults, spec), where, site.environ)
            if kind == "jupyter"
            else ""
        )
        if not tried.plan.program.setup:
            _check_program(site, kind, python)
        site.create_workspace()
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            files.create(
                state / "session.json",
                Session(
                    kind=kind,
                    secret=secrets.token_hex(32),
                    python=python,
                    folder=str(where),
                    idle_seconds=idle,
                    no_tls=not tls,
                ),
            )
        return submit.submit(site, spec, where, job_id, False, service)

    def _status(self, address: JobRef, session: Session) -> SessionStatus:
        job, server = reports.report_job(self._site, address), self._server(address)
        last = job.attempts[-1] if job.attempts and job.state == "RUNNING" else None
        is_ready = last and server and server.attempt == last.number
        limit, is_idle = (
            job.resources and job.resources.seconds,
            (self._site.workspace.services / job.id / "idle").exists(),
        )
        return SessionStatus(
            name=job.name,
            id=job.id,
            kind=session.kind,
            state="ENDED" if job.is_over else "READY" if is_ready else "STARTING" if last else "PENDING",
            summary="It was idle for too long."
            if is_idle
            else "It is starting."
            if last and not is_ready
            else job.summary,
            node=last.nodes if last else "",
            gpus=job.resources.gpus if job.resources else 0,
            seconds_left=max(0, last.started + limit - time.time()) if last and limit else None,
            slurm_ids=job.slurm_ids,
        )

    def _find(self, name: str) -> tuple[JobRef, Session]:
        if (session := self._session(address := job_refs.find(self._site, name))) is None:
            raise InputError(f"{name} is not a notebook", fix="another --name")
        return address, session

    @remote()
    def status(self, name: str) -> SessionStatus:
        return self._status(*self._find(name))

    @remote()
    def all(self) -> list[SessionStatus]:
        """Those that have not ended, newest first."""
        jobs = map(JobRef, self._site.workspace.unfinished_jobs())
        found = (self._status(address, session) for address in jobs if (session := self._session(address)))
        return [one for one in found if one.state != "ENDED"]

    @remote()
    def door(self, name: str) -> Door:
        address, session = self._find(name)
        return Door(kind=session.kind, secret=session.secret, server=self._server(address))

    @remote()
    def shell_command(self, job: str, node: str | None, argv: list[str], has_terminal: bool) -> list[str]:
        return attach.command(self._site, job_refs.find(self._site, job), node, ["enter", *argv], has_terminal)

    @remote()
    def sshd_command(self, job: str, node: str | None) -> list[str]:
        return attach.command(
            self._site,
            job_refs.find(self._site, job),
            node,
            ["sshd", str(self._site.workspace.durable / "ssh")],
            False,
        )

    @remote()
    def allow_ssh(self, public_key: str) -> tuple[str, str]:
        """The user's name here, and the public key of their jobs' sshd."""
        import pwd

        if not re.fullmatch(r"ssh-ed25519 [\w+/=]+", public_key):
            raise ComputeAIError("that is not a public key")
        folder = self._site.create_workspace().durable / "ssh"
        host_key = attach.new_key(folder / "host")
        if public_key not in files.read_text(folder / "authorized"):
            with (folder / "authorized").open("a", encoding="ascii") as file:
                file.write(f"{public_key}\n")
        return pwd.getpwuid(os.getuid()).pw_name, host_key
