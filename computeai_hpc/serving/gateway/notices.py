"""What a server leaves in its project's folder, for the members."""

from collections import Counter
from pathlib import Path

from msgspec import Raw

from computeai_hpc.common import files, log
from computeai_hpc.storage.deployments.records import Deployment, Key, Notice, Server

SHARED_AUTHORITY = "ca.pem"


def _make_public(server: Server) -> Server:
    """Return only what a caller needs of a server's record, which also has keys' hashes and an example."""
    return Server(
        job=server.job,
        replica=server.replica,
        attempt=server.attempt,
        state=server.state,
        host=server.host,
        port=server.port,
        certificate=server.certificate,
        time=server.time,
    )


class Notices:
    """Writes a server's state and use to the project's folder, without any key."""

    def __init__(self, deployment: Deployment, authority: Path) -> None:
        self._deployment = deployment
        self._authority = authority if deployment.tls == "own" else None
        self._holders: dict[str, str] = {}  # These are kept by key, since a key may be revoked.
        self._has_warned = False

    def leave(self, server: Server, model: str, keys: dict[str, Key]) -> None:
        """Write the server's notice anew, if the deployment belongs to a project that has a folder."""
        deployment = self._deployment
        if not deployment.project_folder:
            return
        self._holders |= {digest: key.holder for digest, key in keys.items()}
        holders = Counter[str]()
        for caller, use in server.tally.keys.items():
            holders[self._holders.get(caller, deployment.owner)] += use.requests
        notice = Notice(
            name=deployment.name,
            owner=deployment.owner,
            model=model,
            state=server.state,
            url=server.url,
            time=server.time,
            requests=server.tally.requests,
            errors=server.tally.errors,
            holders=holders,
            id=deployment.id,
            kind=deployment.kind,
            request_limit=deployment.request_limit,
            server=_make_public(server),
        )
        folder = Path(deployment.project_folder, "deployments", deployment.id)
        try:
            if self._authority:  # Members cannot read the owner's own copy.
                files.replace(folder / SHARED_AUTHORITY, Raw(self._authority.read_bytes()), shared=True)
                self._authority = None
            files.replace(folder / f"{server.id}.json", notice, shared=True)
        except OSError as error:
            if not self._has_warned:  # A node may never be able to write there.
                log.warning_once("the project's members cannot be told of this server: %s", error)
            self._has_warned = True
