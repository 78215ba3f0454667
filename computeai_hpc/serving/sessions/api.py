"""What a client can do with sessions."""

import os
import re
import secrets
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
from computeai_hpc.jobs.status.reports import JobStatus
from computeai_hpc.jobs.submission import naming, submit
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.serving.sessions import attach
from computeai_hpc.serving.sessions.kinds import Kind, Session, get_session_kind
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.storage.deployments.records import Server

_SERVER_MODULE = "computeai_hpc.serving.sessions.server"
SessionState = Literal["PENDING", "STARTING", "READY", "ENDED"]


class SessionStatus(msgspec.Struct, frozen=True, kw_only=True):
    """A notebook, an editor or a shell, with the state of its job."""

    name: str
    id: str
    kind: Kind
    state: SessionState
    summary: str
    node: str
    gpus: int
    seconds_left: float | None
    slurm_ids: list[str]

    @property
    def opens_in_browser(self) -> bool:
        return get_session_kind(self.kind).opens_in_browser


class SessionAccess(msgspec.Struct, frozen=True, kw_only=True):
    """What a relay needs in order to reach a session. There is no server until the session has started."""

    kind: Kind
    secret: str
    server: Server | None

    @property
    def start_page(self) -> str:
        """Return the path that a browser opens first, without its leading slash."""
        return get_session_kind(self.kind).start_page

    @property
    def logs_in_by_cookie(self) -> bool:
        """Return whether the relay must exchange the token in the URL for a cookie."""
        return get_session_kind(self.kind).logs_in_by_cookie


def _find_state(job: JobStatus, server: Server | None) -> SessionState:
    if job.is_over:
        return "ENDED"
    if job.state != "RUNNING" or not job.attempts:
        return "PENDING"
    if server and server.attempt == job.attempts[-1].number:
        return "READY"
    return "STARTING"


class Sessions:
    """Starts notebooks, editors and shells, and finds the way into them."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def _read_session(self, address: JobRef) -> Session | None:
        return files.read(self._site.workspace.services / address.job.id / "session.json", Session)

    def _read_server(self, address: JobRef) -> Server | None:
        state = self._site.workspace.services / address.job.id
        return files.read(state / "door.json", Server) if "door.json" in files.names_in(state) else None

    @remote(once=True)
    def start(
        self, kind: Kind, spec: JobSpec, folder: str | None, idle_timeout: str | None, job_id: str, tls: bool = True
    ) -> Submitted:
        """Submit a session that works in this folder, or else in the user's home."""
        site = self._site
        session_kind = get_session_kind(kind)
        where = Path(os.path.expanduser(folder or home(site.environ))).resolve()
        if not where.is_dir():
            raise InputError(f"there is no folder {where}", fix="--folder with a folder on the cluster")
        idle_seconds = services.idle_seconds(
            site.profile.session_idle_timeout if idle_timeout is None else idle_timeout
        )
        state = site.workspace.services / job_id
        service = plan.Service([_SERVER_MODULE, str(state)], where, "session")
        name = spec.name or naming.find_free_name(session_kind.job_name, site.workspace)
        spec = services.make_job_spec(site, service, spec, where, name, {})
        preview = submit.submit(site, spec, where, job_id, True, service)
        python = ""
        if session_kind.needs_python:
            defaults = plan.read_settings(site, where, site.environ).defaults
            python = program.find_python(overlay(defaults, spec), where, site.environ)
        if not preview.plan.program.setup:  # After set-up lines, only the job can tell what is installed.
            session_kind.check_installed(python, site.environ)
        site.create_workspace()
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        secret = secrets.token_hex(32)
        session = Session(
            kind=kind, secret=secret, python=python, folder=str(where), idle_seconds=idle_seconds, no_tls=not tls
        )
        with suppress(FileExistsError):  # The same call has been made before.
            files.create(state / "session.json", session)
        return submit.submit(site, spec, where, job_id, False, service)

    def _report(self, address: JobRef, session: Session) -> SessionStatus:
        job = reports.report_job(self._site, address)
        state = _find_state(job, self._read_server(address))
        summary = job.summary
        if (self._site.workspace.services / job.id / "idle").exists():
            summary = "It was idle for too long."
        elif state == "STARTING":
            summary = "It is starting."
        node = ""
        seconds_left = None
        if state in ("STARTING", "READY"):
            attempt = job.attempts[-1]
            node = attempt.nodes
            if job.resources and job.resources.seconds:
                seconds_left = max(0, attempt.started + job.resources.seconds - time.time())
        return SessionStatus(
            name=job.name,
            id=job.id,
            kind=session.kind,
            state=state,
            summary=summary,
            node=node,
            gpus=job.resources.gpus if job.resources else 0,
            seconds_left=seconds_left,
            slurm_ids=job.slurm_ids,
        )

    def _find(self, name: str) -> tuple[JobRef, Session]:
        address = job_refs.find(self._site, name)
        session = self._read_session(address)
        if session is None:
            raise InputError(f"{name} is not a notebook", fix="another --name")
        return address, session

    @remote()
    def status(self, name: str) -> SessionStatus:
        return self._report(*self._find(name))

    @remote()
    def all(self) -> list[SessionStatus]:
        """Return the sessions that have not ended, newest first."""
        statuses = []
        for job in self._site.workspace.unfinished_jobs():
            address = JobRef(job)
            if session := self._read_session(address):
                statuses.append(self._report(address, session))
        return [status for status in statuses if status.state != "ENDED"]

    @remote()
    def access(self, name: str) -> SessionAccess:
        """Return what a relay needs in order to reach a session."""
        address, session = self._find(name)
        return SessionAccess(kind=session.kind, secret=session.secret, server=self._read_server(address))

    @remote()
    def shell_command(self, job: str, node: str | None, argv: list[str], has_terminal: bool) -> list[str]:
        """Return the command that runs `argv`, or else a shell, inside a running job."""
        return attach.command(self._site, job_refs.find(self._site, job), node, ["enter", *argv], has_terminal)

    @remote()
    def sshd_command(self, job: str, node: str | None) -> list[str]:
        """Return the command that runs an sshd on its stdin and stdout, inside a running job."""
        words = ["sshd", str(self._site.workspace.durable / "ssh")]
        return attach.command(self._site, job_refs.find(self._site, job), node, words, has_terminal=False)

    @remote()
    def allow_ssh(self, public_key: str) -> tuple[str, str]:
        """Let this key into the user's jobs. Return the user's name here, and the public key of the jobs' sshd."""
        import pwd

        if not re.fullmatch(r"ssh-ed25519 [\w+/=]+", public_key):
            raise ComputeAIError("that is not a public key")
        folder = self._site.create_workspace().durable / "ssh"
        host_key = attach.new_key(folder / "host")
        if public_key not in files.read_text(folder / "authorized"):
            with (folder / "authorized").open("a", encoding="ascii") as file:
                file.write(f"{public_key}\n")
        return pwd.getpwuid(os.getuid()).pw_name, host_key
