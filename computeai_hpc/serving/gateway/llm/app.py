"""The routes of a language model's deployment, and of a router."""

import asyncio
import math
import time

import msgspec

from computeai_hpc.errors import printable
from computeai_hpc.serving.gateway.admission import OWNER
from computeai_hpc.serving.gateway.gate import Gate
from computeai_hpc.serving.gateway.http.errors import HttpError, encode_response
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.http.rules import HttpRules
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.serving.gateway.llm import allowance, meter, pricing
from computeai_hpc.serving.gateway.llm.counting import COUNTED, CountingExchange
from computeai_hpc.serving.gateway.llm.exchange import Exchange
from computeai_hpc.serving.gateway.llm.failures import CANNOT, UpstreamError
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
    """Return whether the request comes from a router of the owner's, which keeps the ledger for it."""
    return request.caller == OWNER and ROUTED in request.headers


def _parse_body(request: HttpRequest, path: str) -> tuple[Json, str]:
    """Return a request's JSON and the model that it names, or raise HttpError."""
    try:
        body = msgspec.json.decode(request.body, type=Json)
        model = msgspec.convert(body.get("model") or "", str)
        if body.get("stream") not in (None, True, False) or len(model) > _LONGEST_NAME:
            raise ValueError("stream is not true or false, or the model's name is too long")
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise HttpError(400, f"expected a JSON object with the model's name: {error}") from None
    if path == EMBEDDINGS:  # Embeddings have no stream.
        body.pop("stream", None)
    return body, model


def _choose_upstreams(upstreams: Upstreams, path: str, body: Json) -> list[Upstream]:
    choices = upstreams.choices(body.get("model") or "", path)
    if choices and not body.get("stream"):  # After the last upstream there is nothing better to do than wait.
        last = choices[-1]
        choices[-1] = last._replace(timeout=max(last.timeout, _LONGEST_WAIT))
    return choices


def _check_usable(upstream: Upstream, path: str, key: Key | None) -> None:
    if upstream.problem:
        raise UpstreamError(upstream.problem, 503, 2)
    if key is None or not key.spend:
        return
    options = pricing.missing_options(upstream.price, path, bool(upstream.provider))
    if options:
        reason = f"this key has a limit on spend, and there is no price for {upstream.model}"
        raise UpstreamError(f"{reason}. Its owner must give {' and '.join(options)}", 403, 0)


def _combine_failures(model: str, failures: list[tuple[str, UpstreamError]], request: HttpRequest) -> HttpError:
    """Return the error that the caller gets when every upstream has failed."""
    statuses = {failure.status for _, failure in failures}
    status = statuses.pop() if len(statuses) == 1 else 502
    if status == 400 and _is_routed(request):
        return HttpError(CANNOT, str(failures[0][1]))
    reasons = "; ".join(f"{name}: {failure}" for name, failure in failures) or "its upstreams have been removed"
    error = HttpError(status, f"{model} gave no answer. {reasons}")
    if status in (429, 503):
        error.retry_after = math.ceil(min(failure.seconds for _, failure in failures))
    error.is_paid_for = any(failure.is_paid_for for _, failure in failures)
    return error


class LanguageGate(Gate[Upstreams]):
    """The gate of a language model. It counts tokens, and tries each of the backend's upstreams in turn."""

    def __init__(self, deployment: Deployment, server: Server, rules: HttpRules, workspace: Workspace) -> None:
        super().__init__(deployment, server, rules)
        self._workspace = workspace
        self._ledger = TokenLedger(workspace, deployment)
        self._servers = {server.id: server}
        in_background(self._ledger.keep_flushing())

    def create_backend(self, revision: Revision, mounts: list[str]) -> Upstreams:
        return EngineProcess(self._deployment, revision)

    def note_other_servers(self, others: list[Server]) -> None:
        self._servers |= {other.id: other for other in others if other.id != self._server.id}

    async def close(self) -> None:
        await self._ledger.flush()

    def _answer_listing(self, path: str) -> list[bytes]:
        """Answer a GET, which can only ask about the models or the health."""
        if path.startswith(f"{RESPONSES}/"):
            raise HttpError(404, "responses are not stored here, so none can be fetched")
        with self._use_backend() as upstreams:
            names = upstreams.models()
        common = {
            "object": "model",
            "type": "model",
            "created": int(self._deployment.time),
            "owned_by": self._deployment.owner,
        }
        models = {f"/v1/models/{name}": common | {"id": name, "display_name": name} for name in names}
        listing = {"object": "list", "data": list(models.values()), "has_more": False}
        answers: Json = {"/health": {}, "/v1/models": listing, **models}
        if path not in answers:
            raise HttpError(404, f"expected GET of /v1/models or /health, or POST to {', '.join(_OPEN)}")
        return [encode_response(200, msgspec.json.encode(answers[path]))]

    def _make_entry(self, key: Key | None, model: str) -> LedgerEntry:
        entry = LedgerEntry(
            format=FORMAT,
            time=time.time(),
            deployment=self._name,
            key=OWNER,
            holder=self._deployment.owner,
            project=self._deployment.project or "",
            model=model or self._name,
        )
        if key:
            entry.key = key.name
            entry.holder = key.holder
            entry.project = key.project or ""
        return entry

    async def answer(self, request: HttpRequest) -> list[bytes]:
        path = request.target.partition(b"?")[0].decode(errors="replace").rstrip("/")
        if request.method != b"POST" or path not in _OPEN:
            return self._answer_listing(path if request.method == b"GET" else "")
        body, model = _parse_body(request, path)
        key = self.admission.keys.get(request.caller)
        if key:
            allowance.check(request.caller, key, list(self._servers.values()))
        entry = self._make_entry(key, model)
        began = time.perf_counter()
        try:
            with self._use_backend() as upstreams:
                return await self._try_upstreams(upstreams, path, body, entry, key, request)
        except asyncio.CancelledError:
            if entry.outcome != "answered":
                entry.outcome = "abandoned"
            raise
        finally:
            self._settle(entry, key, request)
            self._server.active = time.time()
            if entry.outcome != "failed":
                self._count_success(request, began)

    def _settle(self, entry: LedgerEntry, key: Key | None, request: HttpRequest) -> None:
        """Close a request's entry in the ledger, and charge its key."""
        if entry.outcome == "cut off":
            entry.outcome = "failed"
        self._ledger.end(entry)
        if key:
            allowance.charge(self._tally.keys[request.caller], key, entry.tokens_in + entry.tokens_out, entry.owed)

    def _settle_apart(self, entry: LedgerEntry, key: Key | None, request: HttpRequest) -> None:
        """Give a try that failed and was paid for an entry of its own, since the next may be at another provider."""
        lost = msgspec.structs.replace(entry)
        self._ledger.begin(lost)
        self._settle(lost, key, request)
        meter.clear(entry)

    async def _try_upstreams(
        self, upstreams: Upstreams, path: str, body: Json, entry: LedgerEntry, key: Key | None, request: HttpRequest
    ) -> list[bytes]:
        choices = _choose_upstreams(upstreams, path, body)
        request.stream.cancel_on_disconnect()
        if not _is_routed(request):
            self._ledger.begin(entry)
        exchange_class = CountingExchange if path in COUNTED else Exchange
        limits_spend = bool(key and key.spend)
        failures: list[tuple[str, UpstreamError]] = []
        for upstream in choices:
            if failures and failures[-1][1].is_paid_for:
                self._settle_apart(entry, key, request)
            try:
                _check_usable(upstream, path, key)
                return await exchange_class(path, body, upstream, entry, request, limits_spend).run()
            except UpstreamError as failure:
                print(printable(f"computeai: {upstream.name} failed: {failure}"[:500]), flush=True)
                if failure.seconds:
                    upstreams.note_failure(upstream, failure.seconds)
                failures.append((upstream.name, failure))
        raise _combine_failures(entry.model, failures, request)


class RouterGate(LanguageGate):
    """The gate of a router, whose upstreams are providers and other deployments."""

    def create_backend(self, revision: Revision, mounts: list[str]) -> Upstreams:
        return Router(self._workspace)
