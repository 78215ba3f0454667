"""OpenAI's /v1/embeddings, in front of a model in Triton that turns `text` into an `embedding`."""

import base64
import time
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec
import numpy

from computeai_hpc.serving.gateway.http.errors import HttpError, encode_response
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.serving.gateway.triton.kserve import KServe
from computeai_hpc.serving.gateway.triton.schema import Schema, split_reply
from computeai_hpc.serving.gateway.triton.server import Triton
from computeai_hpc.storage.file_formats.arrays import Array

_MOST_TEXTS = 2048  # That is OpenAI's own limit.
_UNBATCHED_TEXTS = 32
_NOT_TOKENS = "expected text as input, since tokens differ by model. In LangChain, set check_embedding_ctx_length=False"


class _EmbeddingRequest(msgspec.Struct):
    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


def _read_request(body: bytes) -> _EmbeddingRequest:
    try:
        return msgspec.json.decode(body, type=_EmbeddingRequest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(400, f'expected JSON with "model" and "input": {error}') from None


def _list_texts(asked: _EmbeddingRequest) -> list[str]:
    given = [asked.input] if isinstance(asked.input, str) else asked.input
    texts = [text for text in given if isinstance(text, str)]
    if len(texts) < len(given):
        raise HttpError(400, _NOT_TOKENS)
    if not 1 <= len(texts) <= _MOST_TEXTS:
        raise HttpError(400, f"expected 1 to {_MOST_TEXTS} texts as input, got {len(texts)}")
    if "" in texts:
        raise HttpError(400, f"expected text, got an empty input at index {texts.index('')}")
    return texts


def _embeds_text(schema: Schema) -> bool:
    if list(schema.inputs) != ["text"] or "embedding" not in schema.outputs:
        return False
    text = schema.inputs["text"]
    return text.datatype == "BYTES" and text.shape in ([-1], [-1, 1]) and len(schema.outputs["embedding"].shape) == 2


def _shorten(vectors: Array, dimensions: int) -> Array:
    """Keep the first values of each vector. A vector that had a length of 1 gets that length again."""
    if not 1 <= dimensions <= vectors.shape[1]:
        raise HttpError(400, f"expected dimensions from 1 to {vectors.shape[1]}, got {dimensions}")
    shortened = vectors[:, :dimensions]
    was_normalised = numpy.allclose(numpy.linalg.norm(vectors, axis=1), 1, atol=1e-2)
    if dimensions == vectors.shape[1] or not was_normalised:
        return shortened
    lengths = numpy.linalg.norm(shortened, axis=1, keepdims=True)
    return numpy.asarray(shortened / lengths.clip(min=1e-12))


def _encode_vector(vector: Array, encoding_format: str | None) -> Any:
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()


async def _infer(triton: Triton, model: str, texts: list[str], start: int) -> dict[str, Array]:
    """Return the outputs for one batch, whose first text has the index `start` in its request."""
    schema = triton.schemas[model]
    rows = numpy.array(texts, object).reshape(schema.inputs["text"].shape)
    head, data = schema.binary_request({"text": rows})
    header = b"Inference-Header-Content-Length: %d\r\n" % len(head)
    answer = await triton.http.send(b"POST", f"/v2/models/{quote(model)}/infer".encode(), header, head + data)
    reply, tensors = split_reply(answer.body)
    if answer.status == 200:
        return schema.binary_outputs(reply, tensors)
    if answer.status >= 500:
        triton.is_suspect = True
    place = f"counting from the input at index {start}, " if start else ""
    raise HttpError(answer.status, f"{place}{reply['error']}")


async def _embed(triton: Triton, model: str, texts: list[str]) -> tuple[Array, int]:
    """Return the texts' vectors and their count of tokens. Other callers get their turns between the batches."""
    size = triton.schemas[model].max_batch_size or _UNBATCHED_TEXTS
    vectors = []
    tokens = 0
    for start in range(0, len(texts), size):
        outputs = await _infer(triton, model, texts[start : start + size], start)
        vectors.append(outputs["embedding"])
        tokens += int(numpy.sum(outputs.get("tokens", 0)))
    return numpy.concatenate(vectors).astype("float32"), tokens


class EmbeddingGate(KServe):
    """The gate of a Triton deployment, which also has OpenAI's routes if its model embeds text."""

    async def answer(self, request: HttpRequest) -> list[bytes]:
        if not request.target.startswith(self.rules.openai_routes):
            return await super().answer(request)
        path = unquote(request.target.partition(b"?")[0]).rstrip("/")
        with self._use_backend() as triton:
            if triton.main is None or not _embeds_text(triton.schemas[triton.main]):
                raise HttpError(404, f"{self._name} does not embed text. Call /v2/models/{self._name}/infer")
            if (request.method, path) == (b"POST", "/v1/embeddings"):
                return [await self._answer_embeddings(triton, triton.main, request)]
            return [self._answer_listing(request.method, path)]

    def _answer_listing(self, method: bytes, path: str) -> bytes:
        deployment = self._deployment
        model = {"id": self._name, "object": "model", "created": int(deployment.time), "owned_by": deployment.owner}
        answers = {"/v1/models": {"object": "list", "data": [model]}, f"/v1/models/{self._name}": model}
        if method != b"GET" or path not in answers:
            raise HttpError(404, f"expected POST to /v1/embeddings, or GET of {' or '.join(answers)}")
        return encode_response(200, msgspec.json.encode(answers[path]))

    async def _answer_embeddings(self, triton: Triton, model: str, request: HttpRequest) -> bytes:
        began = time.perf_counter()
        asked = _read_request(b"".join(self._decompress_body(request)))
        if asked.model != self._name:
            raise HttpError(404, f'expected the model "{self._name}", got "{asked.model}"')
        vectors, tokens = await _embed(triton, model, _list_texts(asked))
        if asked.dimensions is not None:
            vectors = _shorten(vectors, asked.dimensions)
        data = [
            {"object": "embedding", "index": index, "embedding": _encode_vector(vector, asked.encoding_format)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        body = msgspec.json.encode({"object": "list", "data": data, "model": self._name, "usage": usage})
        self._count_success(request, began)
        return encode_response(200, body)
