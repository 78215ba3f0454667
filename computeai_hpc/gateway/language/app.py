"""The routes of a language model's deployment, and of a router."""

import asyncio
import math
import time

import msgspec

from computeai_hpc.gateway.admission import OWNER
from computeai_hpc.gateway.front import Request
from computeai_hpc.gateway.gate import Gate
from computeai_hpc.gateway.language import allowance
from computeai_hpc.gateway.language.anthropic import Json
from computeai_hpc.gateway.language.exchange import MESSAGES, Exchange, Failed
from computeai_hpc.gateway.language.upstreams import CHAT, ROUTED, Engine, Router, Upstreams
from computeai_hpc.gateway.ledger import Entry, Ledger
from computeai_hpc.gateway.listening import in_background
from computeai_hpc.gateway.records import FORMAT, Deployment, Revision, Server
from computeai_hpc.gateway.refusal import Refusal, response
from computeai_hpc.workspace.layout import Workspace

# An engine's other routes can load a model, or show other callers' prompts.
_OPEN = (CHAT, "/v1/completions", "/v1/embeddings", MESSAGES)
_LONGEST_NAME = 200


class Language(Gate[Upstreams]):
    def __init__(self, deployment: Deployment, server: Server, workspace: Workspace) -> None:
        super().__init__(deployment, server)
        self._workspace, self._ledger = workspace, Ledger(workspace, deployment)
        self._servers = {server.id: server}
        in_background(self._ledger.keep_flushing())

    def backend_for(self, revision: Revision, seen: list[str]) -> Upstreams:
        return Router(self._workspace) if self.kind == "router" else Engine(self._deployment, revision)

    def heard_of(self, others: list[Server]) -> None:
        self._servers |= {other.id: other for other in others if other.id != self._server.id}

    async def close(self) -> None:
        await self._ledger.flush()

    def _listing(self, path: str) -> list[bytes]:
        with self._using() as upstreams:
            own = {
                "object": "model",
                "type": "model",
                "created": int(self._deployment.time),
                "owned_by": self._deployment.owner,
            }
            models = {f"/v1/models/{name}": own | {"id": name, "display_name": name} for name in upstreams.models()}
        answers: Json = {
            "/health": {},
            "/v1/models": {"object": "list", "data": list(models.values()), "has_more": False},
        }
        if path not in answers | models:
            raise Refusal(404, f"expected GET of /v1/models or /health, or POST to {', '.join(_OPEN)}")
        return [response(200, msgspec.json.encode((answers | models)[path]))]

    async def answer(self, request: Request) -> list[bytes]:
        path = request.target.partition(b"?")[0].decode(errors="replace").rstrip("/")
        if request.method != b"POST" or path not in _OPEN:
            return self._listing(path if request.method == b"GET" else "")
        try:
            body = msgspec.json.decode(request.body, type=Json)
            model = msgspec.convert(body.get("model") or "", str)
            if body.get("stream") not in (None, True, False) or len(model) > _LONGEST_NAME:
                raise ValueError("stream is not true or false, or the model's name is too long")
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise Refusal(400, f"expected a JSON object with the model's name: {error}") from None
        if key := self.admission.keys.get(request.caller):
            allowance.check(request.caller, key, list(self._servers.values()))
        entry = Entry(
            format=FORMAT,
            time=time.time(),
            deployment=self._name,
            key=key.name if key else OWNER,
            holder=key.holder if key else self._deployment.owner,
            project=(key.project if key else self._deployment.project) or "",
            model=model or self._name,
        )
        began = time.perf_counter()
        try:
            with self._using() as upstreams:
                return await self._through(upstreams, path, model, body, entry, request)
        except asyncio.CancelledError:
            entry.outcome = "answered" if entry.outcome == "answered" else "abandoned"
            raise
        finally:
            entry.outcome = "failed" if entry.outcome == "cut off" else entry.outcome
            self._ledger.end(entry)
            self._server.active = time.time()
            if entry.outcome != "failed":
                request.has_succeeded = True
                self._succeeded(began)
            if key:
                allowance.charge(self._tally.keys[request.caller], key, entry.tokens_in + entry.tokens_out, entry.owed)

    async def _through(
        self, upstreams: Upstreams, path: str, model: str, body: Json, entry: Entry, request: Request
    ) -> list[bytes]:
        choices, failures = upstreams.choices(model, path), dict[str, Failed]()
        request.outlet.end_with_the_caller()
        if request.caller != OWNER or ROUTED not in request.headers:
            self._ledger.begin(entry)
        for upstream in choices:
            try:
                return await Exchange(path, body, upstream, entry, request).run()
            except Failed as failure:
                print(f"computeai: {upstream.name} failed: {failure}", flush=True)
                upstreams.failed(upstream, failure.seconds)
                failures[upstream.name] = failure
        statuses = {failure.status for failure in failures.values()}
        status = statuses.pop() if len(statuses) == 1 else 502
        wait = math.ceil(min((failure.seconds for failure in failures.values()), default=0))
        said = (
            "; ".join(f"{name}: {failure}" for name, failure in failures.items()) or "its upstreams have been removed"
        )
        raise Refusal(status, f"{entry.model} gave no answer. {said}", wait if status in (429, 503) else None)
