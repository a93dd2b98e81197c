"""vLLM's routes for tokenizing and detokenizing."""

from typing import Annotated

from fastapi import Response
from pydantic import Field, StrictInt

from kvboost.chat.prompts import SLICE_CHARACTERS
from kvboost.chat.protocols.fields import Body
from kvboost.chat.protocols.openai import Message, OpenAIChat
from kvboost.server.bodies import new_router
from kvboost.server.routes.common import CacheBody, CallerDep, ServiceDep
from kvboost.server.settings import MAX_TOKENIZED_CHARACTERS
from kvboost.server.wire import APIError, json_response

router = new_router()


class TokenizeRequest(CacheBody, OpenAIChat):
    prompt: str | None = None
    messages: list[Message] = Field(default_factory=list)
    add_special_tokens: bool = True  # for `prompt`; a chat template writes its own
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Annotated[list[StrictInt], Field(max_length=MAX_TOKENIZED_CHARACTERS // 4)]


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, caller: CallerDep, service: ServiceDep) -> Response:
    if (body.prompt is not None) == ("messages" in body.model_fields_set):
        raise APIError('give either "prompt" or "messages"')

    def respond() -> Response:
        encoder, tokenizer, text = service.encoder, service.engine.tokenizer, body.prompt
        if text is None:
            chat = body.model_copy(update={"add_generation_prompt": True}).chat()
            text = encoder.render(chat, body.add_generation_prompt, caller.salt(body.cache_salt))
        if len(text) > MAX_TOKENIZED_CHARACTERS:
            raise APIError(f"give at most {MAX_TOKENIZED_CHARACTERS:,} characters to tokenize")
        adds_tokens = body.add_special_tokens and body.prompt is not None
        tokens = encoder.tokenize(text, adds_tokens, SLICE_CHARACTERS).tolist()
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": service.engine.context_length,
                "tokens": tokens,
                "token_strs": tokenizer.convert_ids_to_tokens(tokens)
                if body.return_token_strs
                else None,
            }
        )

    return await service.workers.run(caller, respond)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, caller: CallerDep, service: ServiceDep) -> Response:
    def respond() -> Response:
        tokenizer = service.engine.tokenizer
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < len(tokenizer):
            raise APIError(f"tokens must be from 0 to {len(tokenizer) - 1}")
        text = tokenizer.decode(body.tokens, clean_up_tokenization_spaces=False)
        return json_response({"prompt": text})

    return await service.workers.run(caller, respond)
