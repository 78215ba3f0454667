"""The kinds of deployment, and everything in which they differ.

To add a kind, write a subclass of `DeploymentKind` and a `Gate`, list the subclass in `_KINDS`, and add its name to
`records.Kind`. Each kind imports its gate only when asked, because every status report imports this module.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from computeai_hpc.serving.gateway.http.errors import encode_llm_error, encode_plain_error
from computeai_hpc.serving.gateway.http.rules import HttpRules
from computeai_hpc.serving.gateway.triton import repository
from computeai_hpc.storage.deployments.records import Deployment, Kind, Revision, Server
from computeai_hpc.storage.workspace.layout import Workspace

if TYPE_CHECKING:
    from computeai_hpc.serving.gateway.gate import Gate

_LLM_RULES = HttpRules(encode_llm_error, streams_every_answer=True, accepts_websockets=False)


class ExampleRequest(NamedTuple):
    """A request that a deployment answers successfully."""

    route: str
    body: str | None = None


class DeploymentKind(ABC):
    """What the gateway, the status report and the commands need to know about one kind of deployment."""

    name: Kind
    http_rules: HttpRules
    use_command: str  # This command of ours is the easiest way to call the deployment.
    server_name = "the server"
    starting_text = "Its server is starting."
    load_failure_text = "Its model cannot be loaded."
    serves_model = False
    uses_triton = False
    can_chat = False
    counts_tokens = False
    follows_routes = False

    @abstractmethod
    def create_app(self, workspace: Workspace, deployment: Deployment, server: Server) -> Gate[Any]:
        """Return the app that answers requests inside the job."""

    def make_example(self, name: str, revision: Revision, server: Server | None) -> ExampleRequest:
        """Return a request to try the deployment with. `server` is a server that is ready, if there is one."""
        return ExampleRequest("/v1/models")

    def find_engine_name(self, revision: Revision) -> str:
        """Return the name of the program that runs the model, or "" if the deployment has no model."""
        return revision.command.engine if revision.command else ""

    def find_max_batch_size(self, revision: Revision, server: Server | None) -> int | None:
        """Return the largest batch, 0 if requests are not batched, or None if batching is not ours to set."""
        return None


class TritonKind(DeploymentKind):
    """A model that takes tensors, served by Triton in the KServe v2 protocol."""

    name = "triton"
    http_rules = HttpRules(
        encode_plain_error,
        streams_every_answer=False,
        accepts_websockets=False,
        openai_routes=(b"/v1/embeddings", b"/v1/models"),
    )
    use_command = "predict"
    server_name = "Triton"
    starting_text = "Triton is loading the model."
    serves_model = True
    uses_triton = True

    def create_app(self, workspace: Workspace, deployment: Deployment, server: Server) -> Gate[Any]:
        from computeai_hpc.serving.gateway.triton.embeddings import EmbeddingGate

        return EmbeddingGate(deployment, server, self.http_rules)

    def make_example(self, name: str, revision: Revision, server: Server | None) -> ExampleRequest:
        if server and server.typed_request:
            return ExampleRequest(f"/v2/models/{name}/infer", server.typed_request)
        if revision.format == "repository":
            return ExampleRequest("/v2/health/ready")
        return ExampleRequest(f"/v2/models/{name}")

    def find_engine_name(self, revision: Revision) -> str:
        return "triton"

    def find_max_batch_size(self, revision: Revision, server: Server | None) -> int | None:
        if revision.format == "repository":
            return None
        if server and server.max_batch_size is not None:
            return server.max_batch_size
        return revision.batching.max_batch_size if repository.may_batch(revision) else 0


class LanguageModelKind(DeploymentKind):
    """A language model in an engine such as vLLM, served in OpenAI's and Anthropic's protocols."""

    name = "language"
    http_rules = _LLM_RULES
    use_command = "chat"
    serves_model = True
    can_chat = True
    counts_tokens = True

    def create_app(self, workspace: Workspace, deployment: Deployment, server: Server) -> Gate[Any]:
        from computeai_hpc.serving.gateway.llm.app import LanguageGate

        return LanguageGate(deployment, server, self.http_rules, workspace)


class RouterKind(DeploymentKind):
    """One address for many language models, which sends each request where the user's routes say."""

    name = "router"
    http_rules = _LLM_RULES
    use_command = "chat"
    counts_tokens = True
    follows_routes = True

    def create_app(self, workspace: Workspace, deployment: Deployment, server: Server) -> Gate[Any]:
        from computeai_hpc.serving.gateway.llm.app import RouterGate

        return RouterGate(deployment, server, self.http_rules, workspace)


class HttpServiceKind(DeploymentKind):
    """A user's own HTTP service, whose requests are passed on as they are."""

    name = "http"
    http_rules = HttpRules(encode_plain_error, streams_every_answer=True, accepts_websockets=True)
    use_command = "connect"
    load_failure_text = "Its command does not come up."

    def create_app(self, workspace: Workspace, deployment: Deployment, server: Server) -> Gate[Any]:
        from computeai_hpc.serving.gateway.passthrough import Passthrough

        return Passthrough(deployment, server, self.http_rules)

    def make_example(self, name: str, revision: Revision, server: Server | None) -> ExampleRequest:
        return ExampleRequest(revision.command.health if revision.command else "/")


_KINDS = {kind.name: kind for kind in (TritonKind(), LanguageModelKind(), RouterKind(), HttpServiceKind())}


def get_kind(name: Kind) -> DeploymentKind:
    """Return the kind that is stored under this name."""
    return _KINDS[name]
