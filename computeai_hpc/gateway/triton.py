"""One Triton process, serving one revision."""

import asyncio
import json
import math
import os
import re
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from computeai_hpc.errors import InputError, printable
from computeai_hpc.formats import arrays
from computeai_hpc.gateway import engines, repository, wire
from computeai_hpc.gateway.child import Child
from computeai_hpc.gateway.gate import LoadError
from computeai_hpc.gateway.records import Deployment, Revision
from computeai_hpc.gateway.rpc import Channel
from computeai_hpc.gateway.schema import Schema, width_of

_LOADING_TAKES, _AN_INFERENCE_TAKES = 1800, 600
_SIZES_TO_TRY = (1, 32, 224)  # for a size that varies: a convolution needs more than one pixel
_NEEDS_AN_EXAMPLE = "If it is the made-up input that the model refuses, give --example FILE."
_WARNING = "computeai warning: "
_SHARED_SHM = (
    "This node allows no user namespace, so Triton's files in /dev/shm were made private only just after it created "
    "them. Against somebody who waits for that moment, use --sbatch=--exclusive."
)


class Triton(Child):
    def __init__(self, deployment: Deployment, revision: Revision, seen: list[str]) -> None:
        super().__init__()
        self.schemas: dict[str, Schema] = {}
        self.main: str | None = None  # the model that answers to the deployment's name
        self._deployment, self._revision, self._seen = deployment, revision, seen
        self._counted = (0, 0)
        self.http = wire.Pool(partial(wire.dial_socket, f"{self._folder}/http"))
        self.rpc = Channel(f"{self._folder}/grpc:8001")

    def _spawn(self) -> engines.Start:
        deployment, revision, folder = self._deployment, self._revision, self._folder
        is_given, models = revision.format == "repository", folder / "models"
        assert deployment.engine
        start = engines.start(deployment.engine, deployment.gpus, folder, [*self._seen, *[revision.path] * is_given])
        if not os.path.exists(revision.path):
            raise LoadError(f"{revision.path} is missing")
        if not is_given:
            restored = {name: os.environ.get(name) for name in start.environ}
            backend = repository.backend_of(revision, start.backends)
            repository.write(models, deployment.name, revision, backend, deployment.gpus, restored)
        flags = [
            f"--model-repository={revision.path if is_given else models}",
            f"--http-address=unix:{folder}/http",
            f"--grpc-address=unix:{folder}/grpc",
            f"--backend-config=python,shm-region-prefix-name={folder.name}",
            "--allow-metrics=false",
            "--exit-timeout-secs=5",
        ]
        environ = {name: value for name, value in {**os.environ, **start.environ}.items() if value is not None}
        self._run([*start.argv, *flags], environ)
        return start

    def _hear(self, line: str) -> None:
        super()._hear(line)
        if line.startswith(_WARNING) and line[len(_WARNING) :] not in self.warnings:
            self.warnings.append(line[len(_WARNING) :])

    def _reason(self) -> str:
        said = "\n".join(self._last_lines())
        if found := re.search(r'^E.*?\] "?(failed to load .*|Poll failed for model .*?)"?$', said, re.M):
            return found[1].partition("\\n\\nAt:")[0].replace("\\n", "\n").replace('\\"', '"')[:2000]
        status = self._process and self._process.returncode
        return "\n".join([f"Triton ended with status {status}:", *list(self._said)[-5:]])

    async def _get(self, target: str, method: bytes = b"GET") -> Any:
        answer = await self.http.send(method, target.encode())
        if answer.status != 200:
            raise ConnectionError(f"{target} answers {answer.status}")
        return json.loads(answer.body or b"null")

    async def start(self) -> None:
        """Returns once an inference has succeeded."""
        try:
            has_own_shm = self._spawn().has_own_shm
            async with asyncio.timeout(_LOADING_TAKES):
                while not await self._is_up(has_own_shm):
                    await asyncio.sleep(0.1 if has_own_shm else 0.005)
            listed = await self._get("/v2/repository/index", b"POST")
            configs = {
                m["name"]: await self._get(f"/v2/models/{quote(m['name'])}/config")
                for m in listed
                if m.get("state") == "READY"
            }
        except TimeoutError:
            raise LoadError(f"Triton has not loaded the model in {_LOADING_TAKES // 60} minutes") from None
        except OSError as error:
            raise LoadError(printable(f"Triton cannot be started: {error}")) from None
        self.schemas = {name: Schema(config) for name, config in configs.items()}
        ensembles = [name for name, config in configs.items() if config.get("platform") == "ensemble"]
        leading = [self._deployment.name] if self._deployment.name in configs else ensembles or list(configs)
        self.main = leading[0] if len(leading) == 1 else None
        self.warnings += [_SHARED_SHM] * (not has_own_shm)
        if problem := await self.probe():
            raise LoadError(problem)

    async def _is_up(self, has_own_shm: bool) -> bool:
        for path in () if has_own_shm else self._regions():
            with suppress(OSError):
                path.chmod(0o600)
        if not self.is_running:
            raise LoadError(self._reason())
        with suppress(OSError):
            await self._get("/v2/health/ready")
            return True
        return False

    def _regions(self) -> list[Path]:
        return list(Path("/dev/shm").glob(f"*{self._folder.name}*"))

    def _is_stateful(self, name: str) -> bool:
        schema = self.schemas.get(name)
        return schema is not None and (schema.is_stateful or any(map(self._is_stateful, schema.steps)))

    async def probe(self) -> str | None:
        """What is wrong, unless a model answers made-up inputs. Its own inferences are left out of the counts."""
        problem, before = None if self.schemas else "the repository has no model", await self._counts()
        for name in [self.main] if self.main else self.schemas:
            if self._is_stateful(name):  # made-up inputs could not be answered, or would leave a trace
                continue
            if self._revision.example:
                if found := await self._infer(name, None):
                    return f"a test inference on --example failed: {found}"
                return await self._leave_out(before)
            varies = any(
                -1 in slot.shape[bool(self.schemas[name].max_batch_size) :]
                for slot in self.schemas[name].inputs.values()
            )
            for size in _SIZES_TO_TRY if varies else (1,):
                for value in (0, 1):
                    if (found := await self._infer(name, (size, value))) is None:
                        return await self._leave_out(before)
                    problem = problem or f"a test inference on {name} failed: {found}\n{_NEEDS_AN_EXAMPLE}"
        return problem

    async def _leave_out(self, before: tuple[int, int]) -> str | None:
        now = await self._counts()
        self._counted = self._counted[0] + now[0] - before[0], self._counted[1] + now[1] - before[1]
        return None

    def _example(self, schema: Schema) -> dict[str, arrays.Array]:
        name, content = self._revision.example or ("", b"")
        (path := self._folder / f"example{Path(name).suffix}").write_bytes(content)
        found = arrays.read([(None, path)], schema.tensors, schema.optional)
        return {name: array[:1] if schema.max_batch_size else array for name, array in found.items()}

    async def _infer(self, name: str, made_up: tuple[int, int] | None) -> str | None:
        """`made_up` is a size for those that vary, and a value."""
        schema, inputs, data = self.schemas[name], list[dict[str, Any]](), b""
        try:
            given = arrays.made_up(schema.tensors, *made_up) if made_up else self._example(schema)
        except InputError as error:
            return error.detail or error.title
        for tensor, array in given.items():
            inputs.append({"name": tensor, "datatype": schema.inputs[tensor].datatype, "shape": array.shape})
            inputs[-1]["parameters"] = {"binary_data_size": len(raw := arrays.raw(array))}
            data += raw
        head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        target, header = (
            f"/v2/models/{quote(name)}/infer".encode(),
            b"Inference-Header-Content-Length: %d\r\n" % len(head),
        )
        try:
            async with asyncio.timeout(_AN_INFERENCE_TAKES):
                answer = await self.http.send(b"POST", target, header, head + data)
            reply = json.JSONDecoder().raw_decode(answer.body.decode(errors="replace"))[0]
        except (OSError, ValueError) as error:
            return str(error) or "it gave no answer"
        if answer.status != 200:
            return str(reply.get("error"))
        for output in reply["outputs"]:  # under the wrong numpy, Triton answers with empty tensors
            got, needed = (
                output.get("parameters", {}).get("binary_data_size", 0),
                math.prod(output["shape"]) * width_of(output["datatype"]),
            )
            if got < needed:
                return f'output "{output["name"]}" has {got} bytes for shape {output["shape"]}'
        return None if reply["outputs"] else "it gave no outputs"

    async def _counts(self) -> tuple[int, int]:
        with suppress(OSError):
            async with asyncio.timeout(2):
                models = (await self._get("/v2/models/stats"))["model_stats"]
            return sum(model["inference_count"] for model in models), sum(model["execution_count"] for model in models)
        return self._counted

    async def news(self) -> tuple[int, int]:
        """Inferences and batches since it was last asked."""
        now = await self._counts()
        before, self._counted = self._counted, now
        return max(0, now[0] - before[0]), max(0, now[1] - before[1])

    async def stop(self) -> None:
        self.http.close()
        await self.rpc.close()
        if self._process:
            with suppress(ProcessLookupError):
                if self._deployment.engine and self._deployment.engine.kind == "pyxis":  # srun must pass it on
                    self._process.terminate()
                    await asyncio.sleep(2)
                os.killpg(self._process.pid, signal.SIGKILL)  # it has nothing to save
        await self._clear_up()
        for path in self._regions():
            path.unlink(missing_ok=True)
