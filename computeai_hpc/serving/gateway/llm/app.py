"""The routes of a language model's deployment, and of a router."""

import asyncio
import math
import time

import msgspec

from computeai_hpc.errors import printable
from computeai_hpc.serving.gateway.admission import OWNER
from computeai_hpc.serving.gateway.gate import Gate
from computeai_hpc.serving.gateway.http.errors import HttpError, response
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.serving.gateway.llm import allowance, meter, pricing
from computeai_hpc.serving.gateway.llm.counting import COUNTED, Counting
from computeai_hpc.serving.gateway.llm.exchange import Exchange
from computeai_hpc.serving.gateway.llm.failures import CANNOT, Failed
from computeai_hpc.serving.gateway.llm.protocol import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, Json
from computeai_hpc.serving.gateway.llm.router import Router
from computeai_hpc.serving.gateway.llm.upstreams import ROUTED, EngineProcess, Upstream, Upstreams
from computeai_hpc.storage.deployments.ledger import LedgerEntry, TokenLedger
from computeai_hpc.storage.deployments.records import FORMAT, Deployment, Key, Revision, Server
from computeai_hpc.storage.workspace.layout import Workspace

# An engine's other routes can load a model, or show other callers' prompts.
_OPEN = (CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, MESSAGES, *COUNTED)
_LONGEST_NAME = 200
# The stock clients give up after 600 s and then ask again, so they must hear from us before that.
_LONGEST_WAIT = 590


def _is_routed(request: HttpRequest) -> bool:
    return request.caller == OWNER and ROUTED in request.headers


def _check_usable(upstream: Upstream, path: str, key: Key | None) -> None:
    if upstream.problem:
        raise Failed(upstream.problem, 503, 2)
    if key and key.spend and (options := pricing.missing_options(upstream.price, path, bool(upstream.provider))):
        why = f"this key has a limit on spend, and there is no price for {upstream.model}"
        raise Failed(f"{why}. Its owner must give {' and '.join(options)}", 403, 0)


def _no_answer(model: str, failures: list[tuple[str, Failed]], request: HttpRequest) -> HttpError:
    statuses = {failure.status for _, failure in failures}
    status = statuses.pop() if len(statuses) == 1 else 502
    if status == 400 and _is_routed(request):
        return HttpError(CANNOT, str(failures[0][1]))
    said = "; ".join(f"{name}: {failure}" for name, failure in failures) or "its upstreams have been removed"
    refusal = HttpError(status, f"{model} gave no answer. {said}")
    if status in (429, 503):
        refusal.retry_after = math.ceil(min(failure.seconds for _, failure in failures))
    refusal.is_paid_for = any(failure.is_paid_for for _, failure in failures)
    return refusal


class Language(Gate[Upstreams]):
    def __init__(self, deployment: Deployment, server: Server, workspace: Workspace) -> None:
        super().__init__(deployment, server)
        self._workspace, self._ledger = workspace, TokenLedger(workspace, deployment)
        self._servers = {server.id: server}
        in_background(self._ledger.keep_flushing())

    def backend_for(self, revision: Revision, seen: list[str]) -> Upstreams:
        return Router(self._workspace) if self.kind == "router" else EngineProcess(self._deployment, revision)

    def heard_of(self, others: list[Server]) -> None:
        self._servers |= {other.id: other for other in others if other.id != self._server.id}

    async def close(self) -> None:
        await self._ledger.flush()

    def _listing(self, path: str) -> list[bytes]:
        if path.startswith(f"{RESPONSES}/"):
            raise HttpError(404, "responses are not stored here, so none can be fetched")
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
            raise HttpError(404, f"expected GET of /v1/models or /health, or POST to {', '.join(_OPEN)}")
        return [response(200, msgspec.json.encode((answers | models)[path]))]

    async def answer(self, request: HttpRequest) -> list[bytes]:
        path = request.target.partition(b"?")[0].decode(errors="replace").rstrip("/")
        if request.method != b"POST" or path not in _OPEN:
            return self._listing(path if request.method == b"GET" else "")
        try:
            body = msgspec.json.decode(request.body, type=Json)
            model = msgspec.convert(body.get("model") or "", str)
            if body.get("stream") not in (None, True, False) or len(model) > _LONGEST_NAME:
                raise ValueError("stream is not true or false, or the model's name is too long")
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise HttpError(400, f"expected a JSON object with the model's name: {error}") from None
        if path == EMBEDDINGS:  # They have no stream.
            body.pop("stream", None)
        if key := self.admission.keys.get(request.caller):
            allowance.check(request.caller, key, list(self._servers.values()))
        entry = LedgerEntry(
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
                return await self._through(upstreams, path, body, entry, key, request)
        except asyncio.CancelledError:
            entry.outcome = "answered" if entry.outcome == "answered" else "abandoned"
            raise
        finally:
            self._settle(entry, key, request)
            self._server.active = time.time()
            if entry.outcome != "failed":
                request.has_succeeded = True
                self._succeeded(began)

    def _settle(self, entry: LedgerEntry, key: Key | None, request: HttpRequest) -> None:
        if entry.outcome == "cut off":
            entry.outcome = "failed"
        self._ledger.end(entry)
        if key:
            allowance.charge(self._tally.keys[request.caller], key, entry.tokens_in + entry.tokens_out, entry.owed)

    def _settle_apart(self, entry: LedgerEntry, key: Key | None, request: HttpRequest) -> None:
        """A try that failed and was paid for gets a line of its own, since the next may be at another provider."""
        lost = msgspec.structs.replace(entry)
        self._ledger.begin(lost)
        self._settle(lost, key, request)
        meter.clear(entry)

    async def _through(
        self, upstreams: Upstreams, path: str, body: Json, entry: LedgerEntry, key: Key | None, request: HttpRequest
    ) -> list[bytes]:
        choices = upstreams.choices(body.get("model") or "", path)
        request.outlet.end_with_the_caller()
        if not _is_routed(request):
            self._ledger.begin(entry)
        if choices and not body.get("stream"):  # After the last upstream there is nothing better to do than wait.
            choices[-1] = choices[-1]._replace(timeout=max(choices[-1].timeout, _LONGEST_WAIT))
        kind = Counting if path in COUNTED else Exchange
        limits_spend = bool(key and key.spend)
        failures: list[tuple[str, Failed]] = []
        for upstream in choices:
            if failures and failures[-1][1].is_paid_for:
                self._settle_apart(entry, key, request)
            try:
                _check_usable(upstream, path, key)
                return await kind(path, body, upstream, entry, request, limits_spend).run()
            except Failed as failure:
                print(printable(f"computeai: {upstream.name} failed: {failure}"[:500]), flush=True)
                if failure.seconds:
                    upstreams.failed(upstream, failure.seconds)
                failures.append((upstream.name, failure))
        raise _no_answer(entry.model, failures, request)
