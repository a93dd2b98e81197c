"""The OpenAI Embeddings API."""

from base64 import b64encode
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field, field_validator

from kvboost.chat.protocols.fields import Body, unsupported
from kvboost.server.bodies import new_router
from kvboost.server.routes.common import CallerDep, ServiceDep
from kvboost.server.settings import MAX_EMBEDDING_INPUTS, served_name
from kvboost.server.wire import APIError, json_list_response

router = new_router()


class EmbeddingRequest(Body):
    model: str | None = None  # any name selects the embedding model
    input: Annotated[list[str], Field(min_length=1, max_length=MAX_EMBEDDING_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # -1 is the model's limit

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            # Clients send the ids of OpenAI's vocabulary, which would give meaningless vectors.
            raise unsupported(
                "input as token ids (in LangChain, set check_embedding_ctx_length=False)"
            )
        return [value] if isinstance(value, str) else value


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, caller: CallerDep, service: ServiceDep) -> Response:
    if not (embedder := service.embedder):
        raise APIError("this server has no --embedding-model", 404, "model_not_found")
    if body.dimensions not in (None, embedder.dimensions):
        raise APIError(f"dimensions must be {embedder.dimensions}, which this model gives")
    limit = (
        embedder.max_tokens if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    )
    vectors, tokens = await service.embed(body.input, limit, caller)

    def encoded(vector: Any) -> Any:
        is_base64 = body.encoding_format == "base64"
        return b64encode(vector.astype("<f4").tobytes()).decode() if is_base64 else vector.tolist()

    data = (
        {"object": "embedding", "index": number, "embedding": encoded(vector)}
        for number, vector in enumerate(vectors)
    )
    head = {
        "object": "list",
        "model": served_name(service.settings.embedding_model or ""),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    return await service.workers.run(caller, lambda: json_list_response(head, "data", data))
