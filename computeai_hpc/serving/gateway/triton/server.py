"""One Triton process, serving one revision."""

import asyncio
import json
import os
import re
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from computeai_hpc.common import log
from computeai_hpc.errors import InputError, printable
from computeai_hpc.serving.gateway.backend import LoadError
from computeai_hpc.serving.gateway.child import ChildProcess, ProcessBackend
from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.triton import repository, start_command
from computeai_hpc.serving.gateway.triton.batch_trial import BatchTrial
from computeai_hpc.serving.gateway.triton.repository import ModelSetup
from computeai_hpc.serving.gateway.triton.schema import Schema
from computeai_hpc.serving.gateway.triton.shared_inputs import SharedInputs
from computeai_hpc.serving.gateway.triton.trial import Tensors, Trial, TrialError
from computeai_hpc.serving.gateway.triton.workers import Workers
from computeai_hpc.storage.deployments.records import Deployment, Revision
from computeai_hpc.storage.file_formats import arrays

if TYPE_CHECKING:
    from computeai_hpc.serving.gateway.triton.grpc_proxy import GrpcChannel

_LOAD_TIMEOUT = 1800
_SECONDS_FOR_SRUN = 2  # Under Pyxis, srun must pass a signal on.
_INPUT_LIMIT_FLAG = "--http-max-input-size"
_USUAL_INPUT_LIMIT = 2**26


class Triton(ProcessBackend):
    """The backend that runs Triton on private sockets, with workers in the user's Python where they are needed."""

    def __init__(self, deployment: Deployment, revision: Revision, mounts: list[str]) -> None:
        super().__init__()
        self.schemas: dict[str, Schema] = {}
        self.main: str | None = None  # This model answers to the deployment's name.
        self.is_repository = revision.format == "repository"
        self._deployment = deployment
        self._revision = revision
        self._mounts = mounts
        self._counted = (0, 0)
        self._workers = Workers(revision, deployment.gpus, self._folder / "workers")
        self.http = connections.ConnectionPool(partial(connections.dial_socket, f"{self._folder}/http"))
        self.shared_inputs = SharedInputs(self.http)
        self._channel: GrpcChannel | None = None

    def get_channel(self) -> "GrpcChannel":
        """Return the gRPC channel to Triton. It is opened on first use, since grpcio may not be installed."""
        if self._channel is None:
            from computeai_hpc.serving.gateway.triton.grpc_proxy import GrpcChannel

            self._channel = GrpcChannel(f"{self._folder}/grpc:8001")
        return self._channel

    def is_blamed_by(self, error: Exception) -> bool:
        """Return whether a gRPC call has failed with this error through Triton's own fault."""
        if self._channel is None:
            return False
        from computeai_hpc.serving.gateway.triton.grpc_proxy import is_server_error

        return is_server_error(error)

    @property
    def is_running(self) -> bool:
        return super().is_running and self._workers.find_problem() is None

    async def start(self) -> None:
        """Return once an inference has succeeded."""
        deployment = self._deployment
        revision = self._revision
        assert deployment.engine
        if not os.path.exists(revision.path):
            raise LoadError(f"{revision.path} is missing")
        try:
            mounts = [*self._mounts, revision.path] if self.is_repository else self._mounts
            self._command = start_command.make_command(deployment.engine, deployment.gpus, self._folder, mounts)
            if self.is_repository:
                await self._run(Path(revision.path))
                await self._answer_once()
            else:
                await self._start_model()
        except TimeoutError:
            raise LoadError(f"Triton has not loaded the model in {_LOAD_TIMEOUT // 60} minutes") from None
        except OSError as error:
            raise LoadError(printable(f"Triton cannot be started: {error}")) from None
        except TrialError as error:
            raise LoadError(str(error)) from None
        self._counted = await self._read_counts()

    async def _start_model(self) -> None:
        """Start on Triton's native backend for the format if there is one that works, and else on our own worker."""
        native = repository.native_backend(self._revision, self._command.backends)
        if native is None:
            return await self._start_on("python")
        try:
            return await self._start_on(native)
        except (LoadError, TrialError) as error:
            # Our own worker takes more, such as a model that returns a dict.
            print(f"computeai: Triton's {native} backend fails, so a worker in your Python is tried.", flush=True)
            native_problem = str(error)
        try:
            return await self._start_on("python")
        except (LoadError, TrialError) as error:
            raise LoadError(f"{native_problem}\nIn a worker of your own Python: {error}") from None

    async def _start_on(self, backend: str) -> None:
        """Serve in batches if a trial allows that, and else without."""
        self.warnings = []
        gpus = self._deployment.gpus
        if repository.may_batch(self._revision):
            problem = await self._try_batches(backend)
            if problem is None:
                return
            self.warnings.append(f"Requests are not batched: {problem}.")
        await self._load(ModelSetup(backend, is_batched=False, gpus=gpus))
        await self._answer_once()
        for warning in self.warnings:
            print(f"computeai: {warning}", flush=True)

    async def _try_batches(self, backend: str) -> str | None:
        """Load the model with batching, and return why batching must be turned off, if it must."""
        gpus = self._deployment.gpus
        await self._load(ModelSetup(backend, is_batched=True, gpus=gpus))
        try:
            answered = await self._answer_once()
        except TrialError:
            problem: str | None = "the model does not answer a single row"
        else:
            if self._revision.batching.max_batch_size == 1 or _is_own_transcriber(self._revision):
                return None
            trial = BatchTrial(self._create_trial(self._deployment.name), bool(gpus))
            problem = await trial.find_problem(answered)
            if problem is None and not trial.was_refused:
                return None
        if gpus:  # An input that failed may have left a GPU unusable for its process.
            await self._workers.stop()
        if problem is None and (gpus or not self.is_running):
            await self._load(ModelSetup(backend, is_batched=True, gpus=gpus))
            await self._answer_once()
        return problem

    async def _load(self, setup: ModelSetup) -> None:
        """Write the model's repository anew, and start Triton on it."""
        await self._stop_server()
        if self._workers.find_problem():  # A test input has ended one.
            await self._workers.stop()
        models = self._folder / "models"
        repository.write(models, self._deployment.name, self._revision, setup, self._workers.folder)
        if setup.backend == "python":
            await asyncio.to_thread(self._workers.start)
        await self._run(models)
        self.max_batch_size = self.schemas[self._deployment.name].max_batch_size

    def _make_flags(self, models: Path) -> list[str]:
        flags = [
            f"--model-repository={models}",
            f"--http-address=unix:{self._folder}/http",
            f"--grpc-address=unix:{self._folder}/grpc",
            f"--backend-config=python,shm-region-prefix-name={self._folder.name}",
            "--allow-metrics=false",
            "--exit-timeout-secs=5",
        ]
        if self._deployment.request_limit > _USUAL_INPUT_LIMIT:
            # Older releases have neither that limit nor its flag.
            usage = subprocess.run([*self._command.argv, "--help"], env=self._command.environ, capture_output=True)
            if _INPUT_LIMIT_FLAG.encode() in usage.stdout + usage.stderr:
                flags.append(f"{_INPUT_LIMIT_FLAG}={self._deployment.request_limit}")
        return flags

    async def _run(self, models: Path) -> None:
        """Start Triton on a repository, wait until it is ready, and read what its models take."""
        flags = await asyncio.to_thread(self._make_flags, models)
        self._process = ChildProcess([*self._command.argv, *flags], self._command.environ)
        async with asyncio.timeout(_LOAD_TIMEOUT):
            while not await self._is_up(self._process):
                await asyncio.sleep(0.05)
        listed = await self._get("/v2/repository/index", b"POST")
        names = [model["name"] for model in listed if model.get("state") == "READY"]
        configs = {name: await self._get(f"/v2/models/{quote(name)}/config") for name in names}
        self.schemas = {name: Schema(config) for name, config in configs.items()}
        self.main = _choose_main_model(configs, self._deployment.name)
        engine = self._deployment.engine
        if engine and engine.kind == "wheel":  # Later releases refuse shared memory unless they are given a flag.
            own_shm = Path(f"/proc/{self._process.pid}/root/dev/shm")
            await self.shared_inputs.open(own_shm, f"{self._folder.name}-inputs")

    async def _is_up(self, server: ChildProcess) -> bool:
        if not self.is_running:
            raise LoadError(self._workers.find_problem() or _explain_exit(server))
        with suppress(OSError):  # Triton does not listen, or does not answer 200, until it has loaded its models.
            await self._get("/v2/health/ready")
            return True
        return False

    async def _get(self, target: str, method: bytes = b"GET") -> Any:
        answer = await self.http.send(method, target.encode())
        if answer.status != 200:
            raise ConnectionError(f"{target} answers {answer.status}")
        return json.loads(answer.body or b"null")

    def _is_stateful(self, name: str) -> bool:
        schema = self.schemas.get(name)
        return schema is not None and (schema.is_stateful or any(map(self._is_stateful, schema.steps)))

    def _create_trial(self, name: str) -> Trial:
        schema = self.schemas[name]
        if self._revision.example is None:
            return Trial(self.http, name, schema, None)
        file_name, content = self._revision.example
        path = self._folder / f"example{Path(file_name).suffix}"
        path.write_bytes(content)
        try:
            return Trial(self.http, name, schema, arrays.read([(None, path)], schema.tensors, schema.optional))
        except InputError as error:
            raise TrialError(f"a test inference on --example failed: {error.detail or error.title}") from None

    async def _answer_once(self) -> Tensors:
        """Return inputs that one of its models has just answered, or raise TrialError."""
        if not self.schemas:
            raise TrialError("the repository has no model")
        problems = []
        names = [self.main] if self.main else list(self.schemas)
        for name in names:
            if self._is_stateful(name):  # Made-up inputs could not be answered, or would leave a trace.
                continue
            try:
                trial = self._create_trial(name)
                answered = await trial.answered_inputs()
            except TrialError as error:
                problems.append(error)
                continue
            self.typed_request = await trial.typed_request(answered) if self.main else None
            return answered
        if problems:
            raise problems[0]
        return {}

    async def probe(self) -> str | None:
        try:
            async with self._uncounted():
                await self._answer_once()
        except TrialError as error:
            return str(error)
        return None

    @asynccontextmanager
    async def _uncounted(self) -> AsyncIterator[None]:
        """Keep the gateway's own inferences during the block out of the deployment's statistics."""
        inferences_before, batches_before = await self._read_counts()
        yield
        inferences, batches = await self._read_counts()
        self._counted = (self._counted[0] + inferences - inferences_before, self._counted[1] + batches - batches_before)

    async def _read_counts(self) -> tuple[int, int]:
        """Return Triton's totals of inferences and batches, or the last known ones if it does not answer."""
        try:
            async with asyncio.timeout(2):
                models = (await self._get("/v2/models/stats"))["model_stats"]
        except OSError as error:
            log.warning_once("Triton's statistics cannot be read: %r", error)
            return self._counted
        return sum(model["inference_count"] for model in models), sum(model["execution_count"] for model in models)

    async def take_counts(self) -> tuple[int, int]:
        inferences, batches = await self._read_counts()
        inferences_before, batches_before = self._counted
        self._counted = (inferences, batches)
        return max(0, inferences - inferences_before), max(0, batches - batches_before)

    async def _stop_server(self) -> None:
        self.http.close()
        self.shared_inputs.close()
        if self._process:
            engine = self._deployment.engine
            is_under_srun = engine is not None and engine.kind == "pyxis"
            await self._process.stop(_SECONDS_FOR_SRUN if is_under_srun else 0)  # Triton has nothing to save.
            self._process = None
        regions = Path("/dev/shm").glob(f"*{self._folder.name}*")
        for path in (self._folder / "http", self._folder / "grpc:8001", *regions, *self._folder.glob("shm/*")):
            path.unlink(missing_ok=True)

    async def stop(self) -> None:
        if self._channel:
            await self._channel.close()
        await self._stop_server()
        await self._workers.stop()
        await super().stop()


def _is_own_transcriber(revision: Revision) -> bool:
    """Return whether our own code transcribes speech, which needs no trial of batches.

    That code never pads one sound to another's length, and made-up sounds have no words to compare.
    """
    usage = revision.usage
    return revision.format == "huggingface" and not usage.loader and usage.outputs[0].name == "transcript"


def _choose_main_model(configs: dict[str, Any], deployment_name: str) -> str | None:
    """Return the model with the deployment's name, or else the only ensemble, or else the only model."""
    if deployment_name in configs:
        return deployment_name
    ensembles = [name for name, config in configs.items() if config.get("platform") == "ensemble"]
    candidates = ensembles or list(configs)
    return candidates[0] if len(candidates) == 1 else None


def _explain_exit(server: ChildProcess) -> str:
    """Return why Triton has ended."""
    output = "\n".join(server.last_lines())
    found = re.search(r'^E.*?\] "?(failed to load .*|Poll failed for model .*?)"?$', output, re.M)
    if found is None:
        return server.describe_exit("Triton")
    without_traceback = found[1].partition("\\n\\nAt:")[0]
    return without_traceback.replace("\\n", "\n").replace('\\"', '"')[:2000]
